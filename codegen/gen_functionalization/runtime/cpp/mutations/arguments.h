// The arguments of a functional variant, from those of the mutation.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/ops/expand_copy.h>

#include "../core/writes.h"

namespace GENERATED::detail {
namespace {

Tensor first_tensor(const IValue& argument) {
  const std::vector<Tensor> tensors = tensors_in(argument);
  return tensors.empty() ? Tensor() : tensors[0];
}

Tensor first_target(const Frame& frame) {
  for (size_t position = 0; position < frame.count; ++position) {
    if (is_written(frame.op.schema().arguments()[position])) return first_tensor(frame[position]);
  }
  return Tensor();
}

// A derivative may save the old value of a target. If that is still the caller's
// memory, it would be overwritten when the input is written back.
Tensor safe_to_save(const Tensor& tensor) {
  const Tensor value = current(tensor);
  if (!is_functional(tensor)) return value;
  SharedStorage& storage = storage_of(wrapper_of(tensor));
  if (was_written(storage) || !possible_input(storage).defined()) return value;
  const SkipFunctionalize guard;
  return reapplies_views() || chain_of(wrapper_of(tensor)).empty() ? value.clone() : value;
}

bool records_history(const Frame& frame) {
  if (!c10::GradMode::is_enabled() || !under_transform()) return false;
  bool found = false;
  each_tensor(frame.arguments(), [&](const Tensor& tensor) {
    found = found || needs_gradient(is_functional(tensor) ? wrapper_of(tensor).value() : tensor);
  });
  return found;
}

bool shares_storage_with_target(const Frame& frame, const Tensor& tensor) {
  bool found = false;
  for (size_t position = 0; position < frame.count; ++position) {
    if (!is_written(frame.op.schema().arguments()[position])) continue;
    each_tensor(frame[position],
                [&](const Tensor& target) { found = found || share_storage(target, tensor); });
  }
  return found;
}

// Where `out` cannot hold the argument's dtype, the operator itself decides.
Tensor adapted_to(const Tensor& out, const Tensor& argument, const Source& source) {
  Tensor value = current(argument);
  const SkipFunctionalize guard;
  if (source.takes_dtype && value.dtype() != out.dtype() &&
      c10::canCast(value.scalar_type(), out.scalar_type()))
    value = at::_to_copy(value, at::dtype(out.dtype()));
  if (source.takes_shape && !has_sizes(value, out.sym_sizes()))
    value =
        at::expand_copy_symint(value, at::infer_size_symint(value.sym_sizes(), out.sym_sizes()));
  return value.is_same(current(argument)) ? argument
         : is_functional(argument)        ? wrapped(value)
                                          : value;
}

IValue argument_from(const Source& source, const Frame& frame, const c10::Argument& wanted) {
  if (source.takes_dtype || source.takes_shape)
    return adapted_to(frame[source.target].toTensor(), frame[source.argument].toTensor(), source);
  if (source.how == Source::value) return frame[source.argument];
  if (source.how == Source::preset) return wanted.default_value().value();
  if (source.how == Source::dtype_or_value && !frame[source.argument].isNone()) {
    return frame[source.argument];
  }
  const Tensor target = first_tensor(frame[source.target]);
  if (!target.defined()) return IValue();
  if (source.how == Source::device) return target.device();
  if (source.how == Source::layout) return target.layout();
  return target.scalar_type();
}

}  // namespace
}  // namespace GENERATED::detail

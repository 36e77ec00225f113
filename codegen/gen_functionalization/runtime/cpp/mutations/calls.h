// The kernels of mutations: call the functional variant, and write its results.
#pragma once

#include <ATen/ops/copy.h>
#include <ATen/ops/fill.h>

#include "../core/functional.h"
#include "../views/resizing.h"
#include "arguments.h"
#include "checks.h"

namespace GENERATED {
namespace detail {
namespace {

// A composite functional variant would show its views and mutations below the pass.
bool decomposes_above(const OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         op.hasKernelForDispatchKey(DispatchKey::Functionalize) && !under_compiler();
}

// A compiler counts even a copy onto itself as a mutation.
bool are_same_view(const Tensor& a, const Tensor& b) {
  return is_functional(a) && share_storage(a, b) && under_transform() &&
         chain_of(wrapper_of(a)) == chain_of(wrapper_of(b));
}

// What aten::copy gives, from operators that have derivatives and batching rules.
Tensor transformable_copy(const Tensor& target, Tensor source) {
  if (source.dtype() != target.dtype() || source.device() != target.device()) {
    source = converted(source, target);
  }
  // Of these, only `where` differentiates complex numbers.
  if (target.is_complex()) return source.where(target.new_ones({}, at::dtype(at::kBool)), target);
  if (!has_sizes(source, target.sym_sizes())) {
    source = reapplies_views() ? source.expand_symint(target.sym_sizes())
                               : at::expand_copy_symint(source, target.sym_sizes());
  }
  // The target stays in the graph, so that it gets eager's gradient of zero.
  if (target.dim() > 0 && !Geometry(target).is_broadcast()) return target.slice_scatter(source);
  return source.where(target.new_ones({}, at::dtype(at::kBool)), target);
}

// A fill that is given no value writes zeros. PyTorch differentiates its functional form only
// for a single real tensor.
bool zeroed_with_derivative(const Frame& frame, Stack& values) {
  if (!frame.fills || values.size() != 1 || !is_aten(frame.op.operator_name())) return false;
  const Tensors targets = tensors_in(values);
  if (std::none_of(targets.begin(), targets.end(), [&](const Tensor& target) {
        return is_transformed(target) && (values[0].isList() || target.is_complex());
      }))
    return false;
  const SkipFunctionalize guard;
  map_last(values, 1, [](const Tensor& target) { return at::fill(target, 0); });
  return true;
}

// The derivative of a functional form that scales by noise reads the noise that it was given,
// and not the noise that it drew.
bool scaled_with_derivative(Frame& frame, const OperatorHandle& op, Stack& values) {
  const auto& arguments = op.schema().arguments();
  if (arguments.size() < 5 || arguments[1].name() != "noise" || arguments[4].name() != "training" ||
      !is_aten(op.operator_name()) || op.schema().returns().size() != 2 || !values[4].toBool())
    return false;
  const Tensor source = values[0].toTensor();
  if (!is_transformed(source)) return false;
  redispatch(frame, op, values);
  const SkipFunctionalize guard;
  values[0] = source.mul(values[1].toTensor());
  return true;
}

// A tensor that the program captured is written to at once, as an input is at the end.
void write_outside(const Frame& frame, int position, const Tensor& target, const Tensor& value) {
  TORCH_CHECK(
      !under_compiler() || !is_written(frame.op.schema().arguments()[position]),
      frame.op.operator_name(),
      ": mutating a non-functional tensor with a functional tensor is not allowed. Pass the tensor "
      "in as an input of the traced function.");
  const c10::AutoGradMode guard(c10::GradMode::is_enabled() && !is_among(frame.unrecorded, target));
  if (!has_sizes(target, value.sym_sizes())) target.resize__symint(value.sym_sizes());
  target.copy_(value);
}

Tensor stored_in(const Tensor& out, const Tensor& result, Stored how) {
  if (how == Stored::clone) return result.clone();
  if (how == Stored::as_it_is || has_sizes(out, result.sym_sizes())) return result;
  if (how == Stored::contiguous) return laid_out_like_new(result);
  return out.sym_numel() == result.sym_numel()
             ? reshaped(result, out.sym_sizes(), reapplies_views())
             : result;
}

void write_one(const Frame& frame, int position, const Tensor& target, Tensor value, Dtype dtype,
               Shape shape, Stored stored) {
  if (!target.defined() || !value.defined()) return;
  const SkipFunctionalize guard;
  const bool is_out = frame.op.schema().arguments()[position].kwarg_only();
  if (is_out) check_device(frame, target, value);
  if (stored != Stored::as_it_is) value = stored_in(target, value, stored);
  const bool has_shape = !target.is_nested();
  if (has_shape && shape == Shape::fixed) check_shape(target, value);
  // Autocast widens some results whatever its dtype is.
  if (value.dtype() != target.dtype() && dtype == Dtype::same && is_autocasting())
    dtype = Dtype::cast;
  if (value.dtype() != target.dtype()) check_dtype(frame.op, target, value, dtype);
  if (!is_functional(target)) return write_outside(frame, position, target, value);

  const Tensor& old = wrapper_of(target).value();
  value = on_device_of(old, value);
  if (value.dtype() != target.dtype() || value.layout() != old.layout()) {
    value = at::_to_copy(value, at::dtype(target.dtype()).layout(old.layout()));
  }
  if (has_shape && shape == Shape::resized && !has_sizes(target, value.sym_sizes())) {
    if (!known_equal(target.sym_numel(), 0) && is_out) {
      TORCH_WARN("An output with one or more elements was resized since it had shape ",
                 target.sym_sizes(), ", which does not match the required output shape ",
                 value.sym_sizes(), ".");
    }
    const bool follows_inputs = frame.op.hasTag(at::Tag::pointwise) && stored != Stored::contiguous;
    resize_for(target, value,
               follows_inputs ? laid_out_like_inputs(frame, value) : Geometry(value));
  }
  assign(target, value);
}

// A custom kernel may read, through another argument, what it has just written. Its variant
// finds that overlap in the values, so they must have it.
void keep_overlaps(const Frame& frame, std::initializer_list<Source> sources, Stack& values) {
  const auto tensor_at = [&](size_t i) {
    const Source& source = sources.begin()[i];
    const bool is_given = source.how == Source::value && frame[source.argument].isTensor();
    const Tensor tensor = is_given ? frame[source.argument].toTensor() : Tensor();
    return tensor.defined() && is_functional(tensor) ? tensor : Tensor();
  };
  for (size_t i = 0; i < values.size(); ++i) {
    const Tensor target = tensor_at(i);
    if (!target.defined() ||
        !is_written(frame.op.schema().arguments()[sources.begin()[i].argument]))
      continue;
    for (size_t j = 0; j < values.size(); ++j) {
      const Tensor input = j == i ? Tensor() : tensor_at(j);
      if (!input.defined() || eager_storage_id(input) != eager_storage_id(target) ||
          !truly_overlap(input, target))
        continue;
      if (geometry_of(target).is_same(geometry_of(input))) {
        values[j] = values[i];
        continue;
      }
      const bool has_views = reapplies_views() && share_storage(target, input);
      if (has_views) values[i] = synced(target), values[j] = synced(input);
      TORCH_CHECK_NOT_IMPLEMENTED(
          has_views && share_storage(values[i].toTensor(), values[j].toTensor()),
          frame.op.operator_name(),
          " cannot be functionalized here, where it reads a part of the tensor that it writes to. "
          "Please clone() the argument that it reads.");
    }
  }
}

IValue fresh_result(const Frame& frame, const IValue& result) {
  if (frame.is_above_compiler) return result;
  const Tensor target = first_target(frame);
  const bool may_have_strayed = result.isList() && target.defined() && is_functional(target);
  const SkipFunctionalize guard;
  return map_tensors(result, [&](const Tensor& value) {
    return wrapped(may_have_strayed ? on_device_of(wrapper_of(target).value(), value) : value);
  });
}

}  // namespace
}  // namespace detail

void Call::compute(const char* functional, std::initializer_list<Source> sources) {
  using namespace detail;
  const OperatorHandle& op = operator_named(functional);
  const auto& wanted = op.schema().arguments();
  Stack& stack = frame_.results;
  stack.reserve(sources.size());
  for (const Source& source : sources) {
    const size_t position = std::min(stack.size(), wanted.size() - 1);
    stack.push_back(argument_from(source, frame_, wanted.at(position)));
  }
  std::optional<WithoutAutocast> guard;
  const bool is_custom = !frame_.is_outermost && !is_aten(op.operator_name());
  // Inside a custom kernel autocast is on, as in eager.
  if (is_autocasting() &&
      (!is_custom || op.hasKernelForAnyDispatchKey(c10::autocast_dispatch_keyset))) {
    if (const Tensor target = first_target(frame_); has_autocast(target)) guard.emplace(target);
  }
  if (decomposes_above(op)) {
    call_boxed(op, stack);
    return map_last(stack, stack.size(), current);
  }
  const bool saves = records_history(frame_);
  const auto& returns = frame_.op.schema().returns();
  const bool minds_layout =
      (!returns.empty() && !returns[0].alias_info()) || is_tagged_for_strides(op);
  map_last(stack, stack.size(), [&](const Tensor& tensor) {
    Tensor value = saves && shares_storage_with_target(frame_, tensor) ? safe_to_save(tensor)
                                                                       : current(tensor);
    if (!is_custom) return minds_layout ? operand_for(op, geometry_of(tensor), value) : value;
    // Nothing says how a custom kernel treats strides, so it gets eager's.
    const Geometry geometry = geometry_of(tensor);
    const SkipFunctionalize skip;
    return restrided(value, geometry);
  });
  if (is_custom && frame_.may_read_target) keep_overlaps(frame_, sources, stack);
  if (zeroed_with_derivative(frame_, stack) || scaled_with_derivative(frame_, op, stack)) return;
  redispatch(frame_, op, stack);
}

void Call::compute_copy(int target, int source) {
  using namespace detail;
  const Tensor& self = frame_[target].toTensor();
  const Tensor old = current(self), value = current(frame_[source].toTensor());
  const SkipFunctionalize guard;
  if (are_same_view(self, frame_[source].toTensor())) {
    frame_.results = {IValue()};  // the end of `y[i] += x`
  } else if (!is_functional(self) && has_sizes(value, self.sym_sizes())) {
    frame_.results = {value};
  } else if ((is_transformed(old) || is_transformed(value)) && is_strided(old) &&
             is_strided(value)) {
    frame_.results = {transformable_copy(old, value)};
  } else {
    const bool non_blocking = frame_.count > 2 && frame_[2].isBool() && frame_[2].toBool();
    frame_.results = {at::copy(old, value, non_blocking)};
  }
}

void Call::write(int target, int result, Dtype dtype, Shape shape, Stored stored) {
  using namespace detail;
  const IValue &targets = frame_[target], &values = frame_.results.at(~result);
  const auto write_pair = [&](const IValue& tensor, const IValue& value) {
    if (tensor.isTensor() && value.isTensor()) {
      write_one(frame_, target, tensor.toTensor(), value.toTensor(), dtype, shape, stored);
    }
  };
  // An operator that returns an optional argument makes a new tensor where none is given.
  if (targets.isNone()) {
    frame_.at(target) = fresh_result(frame_, values);
    return;
  }
  if (!targets.isList() || !values.isList()) return write_pair(targets, values);
  const auto tensors = targets.toListRef(), items = values.toListRef();
  TORCH_CHECK(tensors.size() == items.size(), frame_.op.operator_name(), " expected ", items.size(),
              " tensors to write to, but got ", tensors.size());
  for (size_t i = 0; i < items.size(); ++i) write_pair(tensors[i], items[i]);
}

void Call::finish(Positions returns) {
  using namespace detail;
  c10::SmallVector<IValue, 3> values;
  for (const int position : returns) {
    values.push_back(position >= 0 ? frame_[position]
                                   : fresh_result(frame_, frame_.results.at(~position)));
  }
  frame_.give(values);
}

bool Call::is_true(int flag) const { return frame_[flag].toBool(); }

bool Call::any_given(Positions tensors) const {
  return std::any_of(tensors.begin(), tensors.end(), [&](int position) {
    return detail::first_tensor(frame_[position]).defined();
  });
}

}  // namespace GENERATED

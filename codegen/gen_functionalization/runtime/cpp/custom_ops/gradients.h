// Autograd kernels for variants, and for custom operators that have none.
// A gradient is right, or the backward pass raises.
#pragma once

#include <ATen/Context.h>

#include "../compat/autograd.h"
#include "../core/values.h"
#include "variants.h"

namespace GENERATED::detail {
namespace {

NodePtr backward_node(const OperatorHandle& op, const Tensors& inputs, Backward::Formula formula) {
  return backward_node(c10::toString(op.operator_name()), autograd::collect_next_edges(inputs),
                       std::move(formula));
}

bool is_differentiable(const Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

bool any_requires_grad(const Tensors& tensors) {
  return c10::GradMode::is_enabled() &&
         std::any_of(tensors.begin(), tensors.end(),
                     [](const Tensor& t) { return t.requires_grad(); });
}

void redispatch_after_autograd(const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
  op.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
}

Tensors returned_tensors(const OperatorHandle& op, const Stack& stack) {
  return tensors_in(torch::jit::last(stack, op.schema().returns().size()));
}

Tensor zeros_with(const Geometry& geometry, const Tensor& like) {
  const auto options = like.options().dtype(geometry.dtype);
  if (may_repeat(geometry) || geometry.is_contiguous())
    return like.new_zeros_symint(geometry.sizes, options);
  return like.new_empty_strided_symint(geometry.sizes, geometry.strides, options).zero_();
}

// The arguments of a call, kept for its backward pass.
class SavedCall {
 public:
  // Of a tensor in which the operator is linear, only the geometry matters.
  enum class Keep { value, copy, geometry };

  SavedCall(c10::ArrayRef<IValue> arguments, c10::function_ref<Keep(size_t)> keep) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments_.push_back(map_tensors(arguments[i], [&](const Tensor& tensor) {
        if (keep(i) == Keep::geometry) {
          values_.emplace_back();
        } else {
          values_.emplace_back(keep(i) == Keep::copy ? clone_with_strides(tensor) : tensor, false);
        }
        geometries_.emplace_back(tensor);
        return Geometry().as_meta();
      }));
    }
  }

  Stack arguments(const Tensor& like) const {
    Stack arguments = arguments_;
    size_t index = 0;
    map_last(arguments, arguments.size(), [&](const Tensor& /*placeholder*/) {
      const Tensor value = values_[index].unpack();
      const Geometry& geometry = geometries_[index++];
      return value.defined() ? value : zeros_with(geometry, like);
    });
    return arguments;
  }

 private:
  Stack arguments_;
  std::vector<autograd::SavedVariable> values_;
  std::vector<Geometry> geometries_;
};

const Tensor& first_defined(const Tensors& tensors) {
  return *std::find_if(tensors.begin(), tensors.end(), [](const Tensor& t) { return t.defined(); });
}

constexpr const char* kIsRandom =
    " draws random numbers, so its functional variant cannot be differentiated. Declare a "
    "functional form that has a derivative.";

// The state of a device's default generator, if it has one that can be read.
class RandomState {
 public:
  explicit RandomState(c10::Device device) : device_(device), state_(read()) {}

  bool is_unchanged() const {
    const Tensor now = read();
    const Unobserved guard;
    return !state_.defined() || state_.equal(now);
  }

 private:
  Tensor read() const {
    if (!device_.is_cpu() && !(device_.is_cuda() && at::hasCUDA())) return Tensor();
    const Unobserved guard;
    return at::globalContext().defaultGenerator(device_).get_state();
  }

  c10::Device device_;
  Tensor state_;
};

// Computes the variant again, above autograd, so that the source's derivative applies.
Tensors recomputed_gradients(const Variant& variant, Stack arguments,
                             const std::vector<bool>& is_needed, const Tensors& gradients) {
  const bool creates_graph = c10::GradMode::is_enabled();
  const c10::AutoGradMode guard(true);
  Tensors inputs;
  size_t index = 0;
  map_last(arguments, arguments.size(), [&](const Tensor& tensor) {
    if (!is_needed[index++]) return tensor;
    inputs.push_back(tensor.requires_grad() ? tensor.alias()
                                            : tensor.detach().set_requires_grad(true));
    return inputs.back();
  });
  const auto source = find_operator(variant.source);
  TORCH_CHECK_NOT_IMPLEMENTED(!source || !source->hasTag(at::Tag::nondeterministic_seeded),
                              variant.source, kIsRandom);
  const RandomState before(first_defined(gradients).device());
  const Tensors again = tensors_in(variant_results(variant, std::move(arguments), false));
  TORCH_CHECK_NOT_IMPLEMENTED(before.is_unchanged(), variant.source, kIsRandom);

  Tensors outputs, their_gradients;
  index = 0;
  for (const Tensor& output : again) {
    if (!is_differentiable(output)) continue;
    const Tensor& gradient = gradients.at(index++);
    if (!gradient.defined() || !output.requires_grad()) continue;
    outputs.push_back(output);
    their_gradients.push_back(gradient);
  }
  Tensors results(is_needed.size());
  if (outputs.empty()) return results;
  const Tensors found = autograd::grad(outputs, inputs, their_gradients, true, creates_graph, true);
  index = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    if (is_needed[i]) results[i] = found[index++];
  }
  return results;
}

// A compiler cannot look into the source's kernel. Its backward graph gets an operator that
// recomputes on the real tensors: (gradients, is_given, is_needed, *arguments) -> gradients.
// Its lists leave out the gradients that are not given, or not needed.
c10::OperatorName gradients_name(const Variant& variant) {
  c10::OperatorName name = name_in(variant.schema);
  name.name += "_gradients";
  return name;
}

template <class Flags>
Tensors with_gaps(const IValue& tensors, const Flags& is_there) {
  Tensors all;
  size_t index = 0;
  for (const bool flag : is_there)
    all.push_back(flag ? tensors.toListRef()[index++].toTensor() : Tensor());
  return all;
}

Tensors deferred_gradients(const Variant& variant, Stack stack, const std::vector<bool>& is_needed,
                           Tensors gradients) {
  const auto op = c10::Dispatcher::singleton().findSchema(gradients_name(variant));
  if (!op) return recomputed_gradients(variant, std::move(stack), is_needed, gradients);
  const auto is_given =
      c10::fmap(gradients, [](const Tensor& it) -> int64_t { return it.defined(); });
  std::erase_if(gradients, [](const Tensor& it) { return !it.defined(); });
  stack.insert(stack.begin(),
               {gradients, is_given, std::vector<int64_t>(is_needed.begin(), is_needed.end())});
  const c10::NoGradGuard guard;
  op->callBoxed(stack);
  return with_gaps(stack[0], is_needed);
}

void gradients_kernel(const Variant& variant, const OperatorHandle& op, Stack& stack,
                      bool on_meta) {
  const Stack given = torch::jit::pop(stack, op.schema().arguments().size());
  const Stack arguments(given.begin() + 3, given.end());
  const auto flags = given[2].toIntVector();
  const std::vector<bool> is_needed(flags.begin(), flags.end());
  const Tensors inputs = tensors_in(arguments);
  Tensors found(inputs.size()), results;
  if (!on_meta) {
    const LocalKeys keys = local_keys();
    const ForceKeys with_autograd(
        keys.included | c10::default_included_set,
        keys.excluded - c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    const c10::NoGradGuard guard;
    found = recomputed_gradients(variant, arguments, is_needed,
                                 with_gaps(given[0], given[1].toIntVector()));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_needed[i]) continue;
    results.push_back(inputs[i].new_zeros_symint(inputs[i].sym_sizes()));
    if (found[i].defined()) results.back().copy_(found[i]);
  }
  stack.emplace_back(results);
}

void variant_autograd(const Variant& variant, const OperatorHandle& op, DispatchKeySet keys,
                      Stack& stack) {
  const Tensors inputs = tensors_in(arguments_of(op, stack));
  // The saved copies of arguments that overlap would lie apart.
  bool overlaps = false;
  for (size_t i = 0; i < op.schema().arguments().size() && variant.role == Variant::functional; ++i)
    overlaps = overlaps ||
               (variant.arguments.has(i) && overlapping(arguments_of(op, stack), i).size() > 1);
  if (std::any_of(inputs.begin(), inputs.end(), has_tangent) ||
      (overlaps && any_requires_grad(inputs) && !has_functional_mode()))
    return run_variant(variant, op, stack, false);

  NodePtr node;
  if (any_requires_grad(inputs)) {
    using Keep = SavedCall::Keep;
    const auto saved = std::make_shared<SavedCall>(arguments_of(op, stack), [&](size_t position) {
      if (variant.role == Variant::scatter) return position < 2 ? Keep::geometry : Keep::value;
      if (!variant.arguments.has(position)) return Keep::value;
      // The mutated tensor may be an input, which is written back before the backward pass.
      return variant.role == Variant::copy ? Keep::geometry : Keep::copy;
    });
    std::vector<bool> is_needed;
    for (const Tensor& input : inputs) is_needed.push_back(input.requires_grad());
    node = backward_node(op, inputs, [&variant, saved, is_needed](const Tensors& gradients) {
      Stack arguments = saved->arguments(first_defined(gradients));
      return has_functional_mode() && variant.role == Variant::functional
                 ? deferred_gradients(variant, std::move(arguments), is_needed, gradients)
                 : recomputed_gradients(variant, std::move(arguments), is_needed, gradients);
    });
  }
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    redispatch_after_autograd(op, keys, stack);
  }
  if (!node) return;
  for (const Tensor& output : returned_tensors(op, stack)) {
    if (is_differentiable(output)) autograd::set_history(output, node);
  }
}

}  // namespace
}  // namespace GENERATED::detail

// Tells autograd of the writes of custom operators. Under a compiler and on
// lazy devices it runs above the pass, and sees nothing of the variants.
#pragma once

#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "gradients.h"
#include "wrapper.h"

namespace GENERATED::detail {
namespace {

// An operator, so that a compiler can trace the backward pass and only running it raises.
constexpr const char* kNoDerivative =
    "gen_functionalization::no_derivative_of(Tensor gradient, SymInt[] size, ScalarType dtype, str "
    "name) -> Tensor";

void no_derivative(const OperatorHandle& /*op*/, DispatchKeySet keys, Stack& stack) {
  const Stack given = torch::jit::pop(stack, 4);
  TORCH_CHECK_NOT_IMPLEMENTED(keys.has_backend(c10::BackendComponent::MetaBit),
                              "the derivative for '", given[3].toStringRef(),
                              "' is not implemented. Register an Autograd kernel for it, or call "
                              "it under torch.no_grad().");
  stack.emplace_back(
      given[0].toTensor().new_empty_symint(given[1].toSymIntVector(), given[2].toScalarType()));
}

c10::intrusive_ptr<autograd::Node> raising_node(const OperatorHandle& op, const Tensors& inputs) {
  std::vector<std::optional<Geometry>> needed;
  for (const Tensor& input : inputs) {
    needed.push_back(input.requires_grad() ? std::optional(Geometry(input)) : std::nullopt);
  }
  return backward_node(
      op, inputs, [needed, name = c10::toString(op.operator_name())](const Tensors& gradients) {
        Tensors results;
        for (const auto& geometry : needed) {
          results.emplace_back();
          if (!geometry) continue;
          Stack stack{first_defined(gradients).detach(), c10::SymIntArrayRef(geometry->sizes),
                      geometry->dtype, name};
          call_boxed(operator_named(kNoDerivative), stack);
          results.back() = stack[0].toTensor();
        }
        return results;
      });
}

Tensors mutated_tensors(const Tracked& tracked, c10::ArrayRef<IValue> arguments) {
  Tensors tensors;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_left_alone = tracked.conditional.has(i) && !arguments[tracked.flag].toBool();
    if (tracked.arguments.has(i) && !is_left_alone)
      each_tensor(arguments[i], [&](const Tensor& t) { tensors.push_back(t); });
  }
  return tensors;
}

Tensor owner_of(const Tensor& tensor) { return tensor.is_view() ? Tensor(tensor._base()) : tensor; }

void replace_history(const Tensor& tensor, c10::intrusive_ptr<autograd::Node> node) {
  const uint32_t number = node->add_input_metadata(tensor);
  autograd::impl::rebase_history(tensor, {std::move(node), number});
}

constexpr const char* kNoForwardMode =
    " has no forward-mode derivative. Register an Autograd kernel for it.";

// The tensors whose writes the last kernel made with PyTorch's operators.
thread_local std::vector<const c10::TensorImpl*> seen_by_autograd;

// A kernel that is written with PyTorch's operators records its own history, which
// is kept. What an opaque kernel wrote gets a history that raises.
void mutation_autograd(const Tracked& tracked, const OperatorHandle& op, DispatchKeySet keys,
                       Stack& stack) {
  const Tensors inputs = tensors_in(arguments_of(op, stack));
  const bool has_tangents = std::any_of(inputs.begin(), inputs.end(), has_tangent);
  if (!has_tangents && !any_requires_grad(inputs))
    return redispatch_below_autograd(op, keys, stack);

  struct Before {
    Tensor tensor;
    Tensor owner;
    c10::intrusive_ptr<autograd::Node> history;
    Tensor tangent;
    int64_t tangent_version;
  };
  std::vector<Before> written;
  for (const Tensor& tensor : mutated_tensors(tracked, arguments_of(op, stack))) {
    if (!is_differentiable(tensor) || tensor.is_inference()) continue;
    const Tensor owner = owner_of(tensor), tangent = owner._fw_grad(0);
    written.push_back(
        {tensor, owner, owner.grad_fn(), tangent, tangent.defined() ? tangent._version() : 0});
  }
  const auto node = any_requires_grad(inputs) ? raising_node(op, inputs) : nullptr;
  seen_by_autograd.clear();
  redispatch_below_autograd(op, keys, stack);

  for (const Before& before : written) {
    if (std::count(seen_by_autograd.begin(), seen_by_autograd.end(),
                   before.tensor.unsafeGetTensorImpl()))
      continue;
    const Tensor& tangent = before.owner._fw_grad(0);
    TORCH_CHECK_NOT_IMPLEMENTED(
        !has_tangents || !tangent.is_same(before.tangent) ||
            (tangent.defined() && tangent._version() != before.tangent_version),
        op.operator_name(), kNoForwardMode);
    const bool is_parameter = before.owner.requires_grad() && !before.history;
    if (node && !is_parameter && before.owner.grad_fn() == before.history)
      replace_history(before.owner, node);
  }
  for (const Tensor& output : returned_tensors(op, stack)) {
    const auto is_output = [&](const Before& before) { return before.tensor.is_same(output); };
    if (!is_differentiable(output) || std::any_of(written.begin(), written.end(), is_output))
      continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangents || has_tangent(output), op.operator_name(),
                                kNoForwardMode);
    if (node && !output.requires_grad()) replace_history(output, node);
  }
}

// Counts a write that the kernel did not count itself.
void mutation_version(const Tracked& tracked, const OperatorHandle& op, DispatchKeySet keys,
                      Stack& stack) {
  std::vector<std::pair<Tensor, int64_t>> versions;
  for (const Tensor& tensor : mutated_tensors(tracked, arguments_of(op, stack))) {
    if (!tensor.is_inference()) versions.emplace_back(tensor, tensor._version());
  }
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
  seen_by_autograd.clear();
  for (const auto& [tensor, version] : versions) {
    if (tensor._version() == version) {
      autograd::impl::bump_version(tensor);
    } else if (!is_functional(tensor) && !tensor.key_set().has(DispatchKey::Python)) {
      seen_by_autograd.push_back(tensor.unsafeGetTensorImpl());
    }
  }
}

}  // namespace
}  // namespace GENERATED::detail

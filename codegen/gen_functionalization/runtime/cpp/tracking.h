// Tells autograd of the writes and aliases of custom operators. Under a compiler
// and on lazy devices it runs above the pass, and sees nothing of the variants.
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
    if (tracked.arguments.has(i))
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

// One output of one call of a view, to be taken again of another base.
class ViewAgain final : public autograd::ViewFunc {
 public:
  ViewAgain(const Tracked& tracked, c10::ArrayRef<IValue> arguments, size_t output)
      : name_(tracked.name),
        arguments_(arguments.vec()),
        base_(base_of(tracked.arguments)),
        output_(output) {
    arguments_[base_] = IValue();
  }

  Tensor operator()(const Tensor& base) const override {
    Stack arguments = arguments_;
    arguments[base_] = base;
    return tensors_in(views_of(operator_named(name_), std::move(arguments), base_)).at(output_);
  }

  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<SymInt>> /*symbols*/,
                                          std::optional<Tensors> /*tensors*/) const override {
    return std::make_unique<ViewAgain>(*this);
  }

 private:
  const char* name_;
  Stack arguments_;
  int base_;
  size_t output_;
};

// The gradient of any view: each element adds to the one that it shows.
Tensor view_gradient(const ViewAgain& view_of, const Geometry& base, const Tensor& gradient,
                     bool is_one_to_one) {
  const Tensor result = zeros_with(base, gradient);
  if (is_one_to_one) {
    view_of(result).add_(gradient);
    return result;
  }
  Geometry of_numbers = base;
  of_numbers.dtype = at::kLong;
  const Tensor numbers =
      at::arange(c10::Scalar(base.numel()), at::dtype(at::kLong).device(gradient.device()));
  const Tensor shown =
      view_of(zeros_with(of_numbers, numbers).copy_(numbers.view_symint(base.sizes)));
  return result.flatten().index_add(0, shown.flatten(), gradient.flatten()).view_symint(base.sizes);
}

// Whether the operator gave a view, where it may copy as reshape does.
bool is_true_view(const Tensor& output, const Tensor& base) {
  return share_storage(output, base) || !share_storage(base, base) || base.is_contiguous();
}

void view_autograd(const Tracked& tracked, const OperatorHandle& op, DispatchKeySet keys,
                   Stack& stack) {
  const Stack arguments = arguments_of(op, stack).vec();
  const Tensor& base = arguments[base_of(tracked.arguments)].toTensor();
  const bool in_place = tracked.role == Tracked::view_in_place;
  const bool needs_history = any_requires_grad({base});
  const Geometry geometry = needs_history ? Geometry(base) : Geometry();
  if (in_place) autograd::check_inplace(base, needs_history);
  // An in-place view changes the shape that the history of its base expects.
  const auto edges = needs_history ? autograd::collect_next_edges(base) : autograd::edge_list();
  {
    const at::AutoDispatchBelowAutograd guard;
    redispatch_below_autograd(op, keys, stack);
  }
  const Tensors outputs = in_place ? Tensors{base} : returned_tensors(op, stack);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = outputs[i];
    if (!is_differentiable(output)) continue;
    // A view gets its tangent from that of its base.
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent(base) || (!in_place && has_tangent(output)),
                                "forward-mode AD is not implemented for this call of ",
                                op.operator_name());
    if (!needs_history) continue;
    const bool is_one_to_one = is_true_view(output, base) && !may_repeat(Geometry(output));
    const auto node = backward_node(
        op, {},
        [view_of = ViewAgain(tracked, arguments, i), geometry,
         is_one_to_one](const Tensors& gradients) {
          return Tensors{view_gradient(view_of, geometry, gradients[0], is_one_to_one)};
        });
    node->set_next_edges(autograd::edge_list(edges));
    autograd::set_history(output, node);
  }
}

void view_aliasing(const Tracked& tracked, const OperatorHandle& op, DispatchKeySet keys,
                   Stack& stack) {
  const Stack arguments = arguments_of(op, stack).vec();
  const Tensor& base = arguments[base_of(tracked.arguments)].toTensor();
  const size_t count = op.schema().returns().size();
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
    map_last(stack, count,
             [&](const Tensor& output) { return output.is_same(base) ? base.alias() : output; });
  }
  using autograd::CreationMeta;
  const CreationMeta creation = c10::InferenceMode::is_enabled() ? CreationMeta::INFERENCE_MODE
                                : c10::GradMode::is_enabled()    ? CreationMeta::DEFAULT
                                                                 : CreationMeta::NO_GRAD_MODE;
  size_t number = 0;
  map_last(stack, count, [&](const Tensor& output) {
    const size_t index = number++;
    if (output.is_view() || !is_true_view(output, base)) return output;
    const bool strides_suffice = base.unsafeGetTensorImpl()->support_as_strided() &&
                                 !base.key_set().has(DispatchKey::Python) && !is_functional(base) &&
                                 Geometry(base).reads_like(Geometry(output));
    if (strides_suffice)
      return autograd::as_view(base, output, true, true, nullptr, nullptr, creation);
    const auto no_way_back = [name = tracked.name](const Tensor& /*view*/) -> Tensor {
      TORCH_CHECK_NOT_IMPLEMENTED(false, "the base of ", name,
                                  " cannot be rebuilt from the view alone");
    };
    return autograd::as_view(base, output, true, true,
                             std::make_unique<ViewAgain>(tracked, arguments, index), no_way_back,
                             creation);
  });
}

}  // namespace
}  // namespace GENERATED::detail

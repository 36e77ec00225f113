// Tells autograd of the writes of custom operators, where the pass needs that: on lazy
// devices and under a compiler it runs above the pass, and sees nothing of the variants.
// Any other call, and an operator with an Autograd kernel, is left as it is without us.
#pragma once

#include "definitions.h"
#include "dry_run.h"

namespace GENERATED {
namespace detail {
namespace {

const Tracked* all_tracked = nullptr;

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

NodePtr raising_node(const OperatorHandle& op, const Tensors& inputs) {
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

constexpr const char* kNoForwardMode =
    " has no forward-mode derivative. Register an Autograd kernel for it.";

bool is_functionalized(const OperatorHandle& op, const Tracked& tracked, DispatchKeySet keys) {
  if (CallOfThePass::is_running) return true;
  return !tracked.arguments.empty() && (keys.has(DispatchKey::Functionalize) ||
                                        (has_functional_mode() && !is_auto_functionalized(op)));
}

// A compiler's own way with a mutation drops the gradient that eager records, and Inductor writes
// to the wrong place where a target starts at a symbolic offset. Run on the compiler's own
// tensors, the kernel calls the variant and copies its results in.
bool copied_for_compiler(const Tracked& tracked, const OperatorHandle& op, Stack& stack) {
  if (!has_functional_mode() || tracked.arguments.empty()) return false;
  const Tensors targets = mutated_tensors(tracked, arguments_of(op, stack));
  bool any_symbolic = false;
  for (auto target = targets.begin(); target != targets.end(); ++target) {
    const auto is_alias = [&](const Tensor& other) { return share_storage(*target, other); };
    if (!is_strided(*target) || std::any_of(targets.begin(), target, is_alias)) return false;
    any_symbolic =
        any_symbolic || (target->is_view() && target->sym_storage_offset().is_symbolic());
  }
  const Recorded recorded = any_requires_grad(tensors_in(arguments_of(op, stack)))
                                ? dry_run(op, arguments_of(op, stack), targets)
                                : Recorded();
  if (!any_symbolic && !recorded.any) return false;
  for (const Kernel* kernel = all_kernels; kernel; kernel = kernel->next) {
    if (name_in(kernel->schema) != op.operator_name() || !has_schema(op, kernel->schema)) continue;
    Frame frame{op, stack, kernel};
    frame.is_above_compiler = true;
    frame.unrecorded = recorded.any ? c10::ArrayRef(recorded.unrecorded) : targets;
    Call call(frame);
    kernel->run(call);
    return true;
  }
  return false;
}

// A written tensor, as it was before the call.
struct Target {
  explicit Target(const Tensor& written) : tensor(written) {}

  Tensor tensor;
  int64_t version = tensor._version();
  Tensor owner = tensor.is_view() ? Tensor(tensor._base()) : tensor;
  NodePtr history = owner.grad_fn();
  Tensor tangent = owner._fw_grad(0);
  int64_t tangent_version = tangent.defined() ? tangent._version() : 0;

  bool has_new_tangent() const {
    const Tensor& now = owner._fw_grad(0);
    return !now.is_same(tangent) || (now.defined() && now._version() != tangent_version);
  }
};

// A kernel that is written with PyTorch's operators records its own history, which
// is kept. What an opaque kernel wrote gets a history that raises.
bool track_mutation(const Tracked& tracked, const OperatorHandle& op, DispatchKeySet keys,
                    Stack& stack) {
  const bool is_certain = is_functionalized(op, tracked, keys);
  if (!is_certain && copied_for_compiler(tracked, op, stack)) return true;
  // Within torch.func.grad, only the call itself shows whether functionalize is around that.
  if (!is_certain && (tracked.arguments.empty() || !keys.has(DispatchKey::FuncTorchGradWrapper)))
    return false;
  const Tensors inputs = tensors_in(arguments_of(op, stack));
  const bool has_tangents = std::any_of(inputs.begin(), inputs.end(), has_tangent);
  std::vector<Target> targets;
  for (const Tensor& tensor : mutated_tensors(tracked, arguments_of(op, stack))) {
    if (!tensor.is_inference()) targets.emplace_back(tensor);
  }
  const NodePtr node = any_requires_grad(inputs) ? raising_node(op, inputs) : nullptr;
  const size_t earlier_runs = custom_kernel_runs;
  redispatch_after_autograd(op, keys, stack);
  if (!is_certain && custom_kernel_runs == earlier_runs) return true;

  for (const Target& target : targets) {
    const Tensor& tensor = target.tensor;
    if (tensor._version() == target.version) {
      bump_version(tensor);
    } else if (!is_functional(tensor) && !tensor.key_set().has(DispatchKey::Python) &&
               !op.hasKernelForDispatchKey(DispatchKey::ADInplaceOrView)) {
      continue;  // PyTorch's operators counted the write, so autograd has seen it
    }
    if (!is_differentiable(tensor)) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangents || target.has_new_tangent(), op.operator_name(),
                                kNoForwardMode);
    const bool is_parameter = target.owner.requires_grad() && !target.history;
    if (node && !is_parameter && target.owner.grad_fn() == target.history)
      replace_history(target.owner, node);
  }
  for (const Tensor& output : returned_tensors(op, stack)) {
    const auto is_output = [&](const Target& target) { return target.tensor.is_same(output); };
    if (!is_differentiable(output) || std::any_of(targets.begin(), targets.end(), is_output))
      continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangents || has_tangent(output), op.operator_name(),
                                kNoForwardMode);
    if (node && !output.requires_grad()) replace_history(output, node);
  }
  return true;
}

// Set in a library that has custom views.
decltype(track_mutation)* track_view = nullptr;

const Installer tracking_installer([](const Names& left_out) {
  using Track = std::function<bool(const OperatorHandle&, DispatchKeySet, Stack&)>;
  auto& by_operator = *new std::unordered_map<OperatorHandle, Track>;
  for (const Tracked* tracked = all_tracked; tracked; tracked = tracked->next) {
    const c10::OperatorName name = name_in(tracked->name);
    if (!left_out.count(name)) {
      by_operator.emplace(handle_of(name), [tracked](auto&&... call) {
        return (tracked->role == Tracked::mutation ? track_mutation : track_view)(*tracked,
                                                                                  call...);
      });
    }
  }
  const auto track = [&by_operator](const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
    const auto found = by_operator.find(op);
    return found != by_operator.end() && found->second(op, keys, stack);
  };
  for (const DispatchKey key : c10::getRuntimeDispatchKeySet(DispatchKey::Autograd))
    extend_fallback(key, track);
  if (define(kNoDerivative, {at::Tag::pt2_compliant_tag})) {
    keep(register_kernel(name_in(kNoDerivative), DispatchKey::CompositeExplicitAutograd,
                         boxed_kernel([](auto&... arguments) { no_derivative(arguments...); })));
  }
});

}  // namespace
}  // namespace detail

Tracked::Tracked(Role role, const char* name, Positions arguments, Positions conditional, int flag)
    : role(role),
      name(name),
      arguments(arguments),
      conditional(conditional),
      flag(flag),
      next(std::exchange(detail::all_tracked, this)) {}

}  // namespace GENERATED

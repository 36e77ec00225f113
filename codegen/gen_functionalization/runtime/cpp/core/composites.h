// Kernels that add nothing of their own: they call the operator on current
// values, or run its composite kernel above the pass.
#pragma once

#include "functional.h"

namespace GENERATED {
namespace detail {
namespace {

void call_on_values(Frame& frame, bool wraps_results) {
  map_last(frame.stack, frame.count, current);
  {
    const SkipFunctionalize guard;
    frame.op.callBoxed(frame.stack);
  }
  if (wraps_results) map_last(frame.stack, frame.op.schema().returns().size(), wrapped);
}

// The key of the kernel that the values would reach below the pass.
DispatchKey backend_of(c10::ArrayRef<IValue> arguments) {
  DispatchKeySet keys;
  each_tensor(arguments, [&](const Tensor& tensor) { keys = keys | tensor.key_set(); });
  return (keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect))
      .highestPriorityTypeId();
}

bool has_own_kernel(const OperatorHandle& op, DispatchKey backend) {
  if (backend == DispatchKey::Undefined) return false;
  // Meta kernels, which PyTorch registers for many composites, say nothing of a backend.
  if (backend == DispatchKey::Meta) return false;
  const DispatchKey autograd = c10::getAutogradKeyFromBackend(c10::toBackendComponent(backend));
  return op.hasKernelForDispatchKey(backend) ||
         (under_transform() && op.hasKernelForDispatchKey(autograd)) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
}

// Autocast has chosen this operator's precision. A transform would let it choose
// again for each operator inside.
bool would_be_cast_inside(const OperatorHandle& op, DispatchKey backend) {
  return under_transform() && is_inside_autocast_block() &&
         op.hasKernelForAnyDispatchKey(
             c10::getAutocastRelatedKeySetFromBackend(c10::toBackendComponent(backend)));
}

// Composites choose cheaper, non-differentiable paths for tensors that need no
// gradient. Under a transform it is the values that need one, not the wrappers.
class ShowsNeedForGradients {
 public:
  explicit ShowsNeedForGradients(c10::ArrayRef<IValue> arguments) {
    if (!under_transform() || !c10::GradMode::is_enabled()) return;
    each_tensor(arguments, [&](const Tensor& tensor) {
      if (is_functional(tensor) && !tensor.requires_grad() && !tensor.is_inference() &&
          storage_of(wrapper_of(tensor)).base().requires_grad() &&
          (tensor.is_floating_point() || tensor.is_complex())) {
        tensor.set_requires_grad(true);
        marked_.push_back(tensor);
      }
    });
  }

  ~ShowsNeedForGradients() {
    for (const Tensor& tensor : marked_) tensor.set_requires_grad(false);
  }

 private:
  std::vector<Tensor> marked_;
};

// A wrapper has no memory. The exception has no type of its own.
bool is_about_missing_memory(const c10::Error& error) {
  const std::string_view text = error.what_without_backtrace();
  return text.find("data is not allocated yet") != text.npos ||
         text.find("Cannot access data pointer") != text.npos;
}

// For a wrapper, some out= composites return a new tensor and leave `out` alone.
void fill_forgotten_outputs(Frame& frame, const Stack& given) {
  const auto& schema = frame.op.schema();
  if (!schema.hasAnyAliasInfo()) return;
  IValue* returned = frame.stack.data() + frame.stack.size() - schema.returns().size();
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    const auto position = returned_argument(schema, schema.returns()[i]);
    if (!position || !is_written(schema.returns()[i]) || !returned[i].isTensor()) continue;
    const Tensor &out = given[*position].toTensor(), &result = returned[i].toTensor();
    if (result.is_same(out)) continue;
    out.resize__symint(result.sym_sizes());
    returned[i] = out.copy_(result);
  }
}

// A tangent is kept with the value, where the composite that unpacks it does not look.
void fill_forgotten_tangent(Frame& frame, const Stack& given) {
  const auto& returns = frame.op.schema().returns();
  if (returns.size() != 2 || returns[1].name() != "tangent" || !is_aten(frame.op.operator_name()) ||
      frame.stack.back().toTensor().defined())
    return;
  const Tensor value = current(given[0].toTensor());
  if (!has_tangent(value)) return;
  const Tensor tangent = wrapped(value._fw_grad(0));
  storage_of(wrapper_of(tangent)).freeze();  // a write to it would be lost
  frame.stack.back() = tangent;
}

// Some composites read a small argument, such as lengths, through its data
// pointer. Such a call is made again with values for all that it does not alias.
void run_composite(Frame& frame, DispatchKey key) {
  const Stack given = frame.arguments().vec();
  // A composite may hold the sizes of an argument, which lie in its present value.
  std::vector<Tensor> values;
  each_tensor(frame.arguments(), [&](const Tensor& tensor) {
    if (!is_functional(tensor)) return;
    Wrapper& wrapper = wrapper_of(tensor);
    values.push_back(wrapper.value());
    // `.data` gives a wrapper of PyTorch's class, which reports the strides of its value.
    if (is_pytorchs(wrapper) && (!chain_of(wrapper).empty() || notes_of(storage_of(wrapper)))) {
      if (const Geometry geometry = geometry_of(tensor); !geometry.describes(tensor))
        present(wrapper, geometry);
    }
  });
  const size_t start = frame.stack.size() - frame.count;
  try {
    const ShowsNeedForGradients guard(given);
    frame.op.callBoxedForDispatchKey(key, frame.stack);
    fill_forgotten_tangent(frame, given);
    return fill_forgotten_outputs(frame, given);
  } catch (const c10::Error& error) {
    if (!is_about_missing_memory(error)) throw;
  }
  frame.stack.resize(start);
  const auto& schema = frame.op.schema();
  if (!schema.hasAnyAliasInfo()) {
    frame.stack.insert(frame.stack.end(), given.begin(), given.end());
    return call_on_values(frame, /*wraps_results=*/true);
  }
  for (size_t i = 0; i < given.size(); ++i) {
    const bool is_aliased = schema.arguments()[i].alias_info() != nullptr;
    frame.stack.push_back(is_aliased ? given[i] : map_tensors(given[i], current));
  }
  frame.op.callBoxedForDispatchKey(key, frame.stack);
}

}  // namespace
}  // namespace detail

void Call::pass_through() {
  using namespace detail;
  const OperatorHandle& op = frame_.op;
  if (has_all_in_place_views && is_aten(op.operator_name()) && !op.schema().hasAnyAliasInfo())
    return functional_kernel(frame_);
  call_on_values(frame_, /*wraps_results=*/true);
}

void Call::decompose() {
  using namespace detail;
  const OperatorHandle& op = frame_.op;
  const DispatchKey backend = backend_of(frame_.arguments());
  const bool is_nested = c10::toFunctionalityKey(backend) == DispatchKey::NestedTensor;
  const DispatchKey key =
      is_nested && op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutogradNestedTensor)
          ? DispatchKey::CompositeImplicitAutogradNestedTensor
          : DispatchKey::CompositeImplicitAutograd;
  const bool can_decompose = op.hasKernelForDispatchKey(key);
  if (!op.schema().hasAnyAliasInfo()) {
    // The compiler has decomposed what it wants to, and means to keep the rest.
    if (!can_decompose || under_compiler() || has_own_kernel(op, backend) ||
        would_be_cast_inside(op, backend))
      return pass_through();
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      can_decompose, op.operator_name(),
      " was declared with a CompositeImplicitAutograd kernel, but has "
      "none. Register one, or take that key out of its entry and generate the kernels again.");
  run_composite(frame_, key);
}

void Call::refuse(const char* message) { TORCH_CHECK_NOT_IMPLEMENTED(false, message); }

}  // namespace GENERATED

// Who is running the pass, and how a kernel calls what lies below it.
#pragma once

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <mutex>
#include <unordered_map>

#include "boxed.h"
#include "kernel.h"

namespace GENERATED {

struct Frame {
  const c10::OperatorHandle& op;
  torch::jit::Stack& stack;
  const Kernel* kernel;
  bool is_outermost = false;  // an aten operator, with no transform below the pass
  size_t count = op.schema().arguments().size();
  torch::jit::Stack results = {};

  c10::ArrayRef<c10::IValue> arguments() const { return torch::jit::last(stack, count); }
  const c10::IValue& operator[](size_t position) const { return arguments()[position]; }

  c10::IValue& at(size_t position) { return stack[stack.size() - count + position]; }

  void give(c10::ArrayRef<c10::IValue> returns) {
    torch::jit::drop(stack, count);
    stack.insert(stack.end(), returns.begin(), returns.end());
  }

  void give(torch::jit::Stack&& returns) {
    torch::jit::drop(stack, count);
    for (c10::IValue& value : returns) stack.push_back(std::move(value));
  }
};

namespace detail {
namespace {

using BelowThePass = at::AutoDispatchSkipFunctionalize;

bool reapplies_views() {
  return at::functionalization::impl::getFunctionalizationReapplyViewsTLS();
}

// torch.func.functionalize, with autograd and other transforms below the pass.
bool under_transform() {
  return c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode);
}

// torch.compile and torch.export, which call the kernels from FunctionalTensorMode.
bool under_compiler() {
  return c10::impl::tls_is_dispatch_key_included(DispatchKey::Functionalize) && reapplies_views() &&
         !under_transform();
}

// For the runtime's own bookkeeping, which no transform or tracer should see.
struct Unobserved {
  c10::impl::ForceDispatchKeyGuard guard{
      DispatchKeySet(DispatchKey::BackendSelect),
      DispatchKeySet(DispatchKeySet::FULL) -
          DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::Fake)};
};

// Registrations last as long as the process: tensors may outlive static objects.
void keep(c10::RegistrationHandleRAII handle) {
  static std::mutex mutex;
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  const std::lock_guard lock(mutex);
  handles.push_back(std::move(handle));
}

void define_variant_named(const c10::OperatorName& name);

// `name` is a string literal. The handle outlives any definition of the operator.
const OperatorHandle& operator_named(const char* name) {
  thread_local std::unordered_map<const char*, OperatorHandle> known;
  auto found = known.find(name);
  if (found == known.end()) {
    auto& dispatcher = c10::Dispatcher::singleton();
    keep(dispatcher.registerName(name_in(name)));
    found = known.emplace(name, *dispatcher.findOp(name_in(name))).first;
  }
  const OperatorHandle& op = found->second;
  if (!op.hasSchema()) define_variant_named(op.operator_name());
  TORCH_CHECK(op.hasSchema(), "functionalization needs the operator ", name,
              ", which is not defined. Load the library that defines it.");
  return op;
}

// Replaces the arguments on `stack` with the results.
void call_boxed(const OperatorHandle& op, Stack& stack) {
  TORCH_CHECK(op.schema().arguments().size() == stack.size(),
              "the functionalization kernels were "
              "generated for another schema than ",
              op.schema(), ". Generate them again.");
  op.callBoxed(stack);
}

bool is_functional(const Tensor& tensor) {
  return tensor.key_set().has(DispatchKey::Functionalize);
}

// A factory that runs while torch.func.functionalize returns gives a wrapped tensor.
Tensor unwrapped(const Tensor& fresh) {
  return at::functionalization::impl::from_functional_tensor(fresh, false);
}

Tensor wrapped(const Tensor& value) {
  return at::functionalization::impl::to_functional_tensor(value);
}

bool is_known_to_python(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

// Whether the value could meet a derivative or batching rule below the pass.
bool is_transformed(const Tensor& value) {
  return value.key_set().has_any(
             DispatchKeySet({DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper})) ||
         (under_transform() && (value.requires_grad() || value._fw_grad(0).defined()));
}

}  // namespace
}  // namespace detail
}  // namespace GENERATED

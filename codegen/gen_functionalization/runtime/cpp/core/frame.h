// Who is running the pass, and the call that a kernel works on.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include <mutex>
#include <unordered_map>

#include "../compat/stacks.h"
#include "../compat/tensors.h"
#include "../kernel.h"
#include "boxed.h"

namespace GENERATED {

struct Frame {
  const c10::OperatorHandle& op;
  torch::jit::Stack& stack;
  const Kernel* kernel;
  bool is_outermost = false;  // an aten operator, with no transform below the pass
  size_t count = op.schema().arguments().size();
  torch::jit::Stack results = {};
  bool fills = false;            // the targets' old elements play no part
  bool may_read_target = false;  // through another argument, and eager does not check that

  // Run on a compiler's own tensors. Autograd must then not see the writes to `unrecorded`.
  bool is_above_compiler = false;
  c10::ArrayRef<at::Tensor> unrecorded = {};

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

using SkipFunctionalize = at::AutoDispatchSkipFunctionalize;

// torch.func.functionalize, with autograd and other transforms below the pass.
inline bool under_transform() { return is_included(DispatchKey::FuncTorchDynamicLayerFrontMode); }

// torch.compile and torch.export, which call the kernels from FunctionalTensorMode.
inline bool under_compiler() {
  const DispatchKeySet keys = local_keys().included;
  return keys.has(DispatchKey::Functionalize) &&
         !keys.has(DispatchKey::FuncTorchDynamicLayerFrontMode) && reapplies_views();
}

// For the runtime's own bookkeeping, which no transform or tracer should see.
struct Unobserved {
  ForceKeys guard{DispatchKeySet(DispatchKey::BackendSelect),
                  DispatchKeySet(DispatchKeySet::FULL) - kBackendKeys};
};

// Registrations last as long as the process: tensors may outlive static objects.
void keep(c10::RegistrationHandleRAII handle) {
  static std::mutex mutex;
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  const std::lock_guard lock(mutex);
  handles.push_back(std::move(handle));
}

// The handle outlives any definition of the operator, and may come before it.
OperatorHandle handle_of(const c10::OperatorName& name) {
  keep(c10::Dispatcher::singleton().registerName(name));
  return *c10::Dispatcher::singleton().findOp(name);
}

// Set in a library that has variants.
void (*define_if_variant)(const c10::OperatorName& name) = nullptr;

// `name` is a string literal. Its address finds it in a table that needs no lock.
const OperatorHandle& operator_named(const char* name) {
  struct Known {
    const char* name;
    OperatorHandle op;
    const Known* next;
  };
  static std::array<std::atomic<const Known*>, 1021> buckets{};
  auto& bucket = buckets[reinterpret_cast<uintptr_t>(name) % buckets.size()];
  const Known* known = bucket.load(std::memory_order_acquire);
  while (known && known->name != name) known = known->next;
  if (!known) {
    auto* added = new Known{name, handle_of(name_in(name)), bucket};
    while (!bucket.compare_exchange_weak(added->next, added)) continue;
    known = added;
  }
  const OperatorHandle& op = known->op;
  if (!op.hasSchema() && define_if_variant) define_if_variant(op.operator_name());
  TORCH_CHECK(op.hasSchema(), "functionalization needs the operator ", name,
              ", which is not defined. Load the library that defines it.");
  return op;
}

// Marks the calls that the pass makes, as opposed to the program's own.
struct CallOfThePass {
  static inline thread_local bool is_running = false;
  const bool was_running = std::exchange(is_running, true);
  ~CallOfThePass() { is_running = was_running; }
};

// Replaces the arguments on `stack` with the results.
void call_boxed(const OperatorHandle& op, Stack& stack) {
  TORCH_CHECK(op.schema().arguments().size() == stack.size(),
              "the functionalization kernels were "
              "generated for another schema than ",
              op.schema(), ". Generate them again.");
  const CallOfThePass mark;
  op.callBoxed(stack);
}

bool is_wrapped_by_transform(const Tensor& value) {
  return value.key_set().has_any(
      DispatchKeySet({DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper}));
}

// Whether the value could meet a derivative or batching rule below the pass.
bool is_transformed(const Tensor& value) {
  return is_wrapped_by_transform(value) || (under_transform() && has_derivatives(value));
}

}  // namespace
}  // namespace detail
}  // namespace GENERATED

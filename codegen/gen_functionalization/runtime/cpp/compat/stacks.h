// What PyTorch's compiler, transforms, autocast and loader are doing, and how to step in.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "fields.h"

// Declared here because their headers include all of ATen.
namespace at::autocast {
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
TORCH_API void set_autocast_dtype(at::DeviceType device_type, at::ScalarType dtype);
}  // namespace at::autocast

// Its header needs one that PyTorch does not ship.
namespace at::functorch {
TORCH_API const std::shared_ptr<bool>& getLifeHandleForLevel(int64_t level);
}

extern "C" TORCH_API uint64_t aoti_torch_abi_version();

namespace GENERATED::detail {
namespace {

// The release of the PyTorch in this process, counted as GEN_FUNCTIONALIZATION_TORCH is.
inline int running_release() {
  const uint64_t version = aoti_torch_abi_version();
  return static_cast<int>((version >> 56) * 100 + ((version >> 48) & 0xff));
}

// The keys of the backends themselves, which no transform, mode or tracer has.
#if GEN_FUNCTIONALIZATION_TORCH >= 213
constexpr DispatchKeySet kBackendKeys(DispatchKeySet::FULL_AFTER, DispatchKey::Fake);
#else
constexpr DispatchKeySet kBackendKeys(DispatchKeySet::FULL_AFTER, DispatchKey::Python);
#endif

// Also true within an operator that autocast has already handled.
inline bool is_inside_autocast_block() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting() > 0;
}

class WithoutTorchFunction {
 public:
  WithoutTorchFunction() { State::set_disabled_state(at::impl::ALL_DISABLED); }
  WithoutTorchFunction(const WithoutTorchFunction&) = delete;
  ~WithoutTorchFunction() { State::set_disabled_state(before_); }

 private:
  using State = at::impl::PythonTorchFunctionTLS;
  at::impl::TorchFunctionDisabledState before_ = State::get_disabled_state();
};

// Whether a compiler's FunctionalTensorMode has yet to see the call.
inline bool has_functional_mode() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  return Modes::get_mode(c10::impl::TorchDispatchModeKey::FUNCTIONAL).has_value();
}

// Whether make_fx is recording a graph.
inline bool has_proxy_mode() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  return Modes::get_mode(c10::impl::TorchDispatchModeKey::PROXY).has_value();
}

// True until the outermost transform that is running now returns.
inline std::shared_ptr<bool> life_of_transform() { return at::functorch::getLifeHandleForLevel(1); }

// PyTorch may run a link outside any kernel, and the link's calls then reach our kernels as the
// program's do. A key that nothing else uses tells them apart, in every library.
struct Replaying {
  static constexpr DispatchKey key = DispatchKey::TESTING_ONLY_GenericMode;
  static bool is_running() { return local_keys().excluded.has(key); }
  ExcludeKeys guard{key};
};

template <class Tag = at::Tag>
bool is_tagged_as_mutation(const OperatorHandle& op) {
  if constexpr (requires { Tag::inplace; }) {
    if (op.hasTag(Tag::inplace)) return true;
  }
  if constexpr (requires { Tag::out; }) return op.hasTag(Tag::out);
  return false;
}

// Whether a compiler wraps this custom operator in `auto_functionalized`, without the pass.
inline bool is_auto_functionalized(const OperatorHandle& op) {
  // The Python module hides its kernel from a compiler.
  if (op.hasKernelForDispatchKey(DispatchKey::Functionalize) &&
      !origin_of(op, DispatchKey::Functionalize).starts_with(kPythonOrigin))
    return false;
  const auto& returns = op.schema().returns();
  return is_tagged_as_mutation(op) ||
         std::all_of(returns.begin(), returns.end(), [](const c10::Argument& item) {
           const auto kind = item.type()->kind();
           return !item.alias_info() &&
                  (kind == c10::TypeKind::TensorType || kind == c10::TypeKind::NoneType);
         });
}

// Puts `serve(op, stack)` in front of the operator's kernel for `key`, which still gets
// the calls for which it returns false.
template <class Serve>
c10::RegistrationHandleRAII extend_kernel(const OperatorHandle& op, DispatchKey key, Serve serve) {
  const auto* earlier = new c10::SafeKernelFunction(op.getComputedKernelForDispatchKey(key));
  const auto kernel = [earlier, serve](const OperatorHandle& op, DispatchKeySet keys,
                                       Stack& stack) {
    if (!serve(op, stack)) earlier->callBoxed(op, keys, &stack);
  };
  return register_kernel(op.operator_name(), key, boxed_kernel(kernel));
}

// Puts `serve(op, keys, stack)` in front of the dispatcher's fallback for `key`, which
// still gets the calls for which it returns false. A registered kernel comes before both,
// whenever it is registered, and PyTorch goes on treating the operator as one without.
template <class Serve>
void extend_fallback(DispatchKey key, Serve serve) {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto& slot =
      fields::backendFallbackKernels_(dispatcher)[c10::getDispatchTableIndexForDispatchKey(key)];
  if (!slot.kernel.isValid() || slot.kernel.isFallthrough()) return;
  const auto* earlier = new c10::KernelFunction(std::move(slot.kernel));
  slot.kernel = c10::KernelFunction();  // the dispatcher takes no second fallback
  const auto kernel = [earlier, serve](const OperatorHandle& op, DispatchKeySet keys,
                                       Stack& stack) {
    if (!serve(op, keys, stack)) earlier->callBoxed(op, keys, &stack);
  };
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(key, boxed_kernel(kernel), kOrigin));
}

}  // namespace
}  // namespace GENERATED::detail

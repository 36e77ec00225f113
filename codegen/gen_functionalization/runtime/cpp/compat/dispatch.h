// The dispatcher's thread-local keys and registrations, and the ways in and out of the pass.
#pragma once

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <string_view>

#include "release.h"

#pragma GCC visibility push(hidden)
namespace GENERATED::detail {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;
using c10::SymInt;
using torch::jit::Stack;
using AnyList = c10::impl::GenericList;

using ForceKeys = c10::impl::ForceDispatchKeyGuard;
using ExcludeKeys = c10::impl::ExcludeDispatchKeyGuard;
using IncludeKeys = c10::impl::IncludeDispatchKeyGuard;

struct LocalKeys {
  DispatchKeySet included;
  DispatchKeySet excluded;
};

inline LocalKeys local_keys() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return {keys.included_, keys.excluded_};
}

inline bool is_included(DispatchKey key) { return local_keys().included.has(key); }

using ReapplyViews = at::functionalization::impl::FunctionalizationReapplyViewsGuard;

inline bool reapplies_views() {
  return at::functionalization::impl::getFunctionalizationReapplyViewsTLS();
}

inline bool is_functional(const Tensor& tensor) {
  return tensor.key_set().has(DispatchKey::Functionalize);
}

inline Tensor wrapped(const Tensor& value) {
  return at::functionalization::impl::to_functional_tensor(value);
}

inline Tensor unwrapped(const Tensor& tensor) {
  return at::functionalization::impl::from_functional_tensor(tensor, /*assert_functional=*/false);
}

inline Tensor final_value(const Tensor& tensor) {
  at::functionalization::impl::sync(tensor);
  return unwrapped(tensor);
}

// Makes a kernel of anything callable as (op, keys, stack).
template <class Function>
c10::KernelFunction boxed_kernel(Function function) {
  struct Functor final : c10::OperatorKernel {
    explicit Functor(Function function) : function(std::move(function)) {}
    void operator()(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
      function(op, keys, *stack);
    }
    Function function;
  };
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Functor>(std::move(function)));
}

template <class Signature>
using TypedCall = c10::impl::BoxedKernelWrapper<Signature>;

// The debug string of every registration.
inline constexpr const char* kOrigin = "registered at gen-functionalization/cpp:0";
inline constexpr const char* kPythonOrigin = "registered at gen-functionalization/python";

// The debug string of the kernel that is registered for `key`.
inline std::string origin_of(const OperatorHandle& op, DispatchKey key) {
  const std::string state = op.dumpState();
  const std::string label = c10::str("\n", key, c10::isAliasDispatchKey(key) ? "[alias]: " : ": ");
  const size_t start = state.find(label) + label.size();
  return state.substr(start, state.find(" :: ", start) - start);
}

// Whether `key` has a kernel that neither a generated library nor PyTorch's pass put there.
inline bool has_authors_kernel(const OperatorHandle& op, DispatchKey key) {
  if (!op.hasKernelForDispatchKey(key)) return false;
  const std::string origin = origin_of(op, key);
  const auto has = [&](const char* text) { return origin.find(text) != origin.npos; };
  const bool is_pytorchs = has("aten/src/ATen/RegisterFunctionalization") ||
                           has("aten/src/ATen/FunctionalizeFallbackKernel.cpp");
  return !is_pytorchs && !origin.starts_with(kOrigin) && !origin.starts_with(kPythonOrigin);
}

// Replacing a kernel is the purpose here, so the dispatcher's warning is dropped.
inline c10::RegistrationHandleRAII register_kernel(c10::OperatorName name, DispatchKey key,
                                                   c10::KernelFunction kernel) {
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  return c10::Dispatcher::singleton().registerImpl(std::move(name), key, std::move(kernel),
                                                   std::nullopt, nullptr, kOrigin);
}

}  // namespace GENERATED::detail
#pragma GCC visibility pop

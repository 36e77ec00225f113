// Finding eager's geometry of a view by running it on meta tensors.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>

#include "wrapper.h"

namespace GENERATED::detail {
namespace {

// A custom kernel may be written in Python, where a tracer's torch function mode would
// see it, and may call operators that take symbolic sizes only through Python.
class UnobservedKernel {
 public:
  explicit UnobservedKernel(bool is_custom) {
    TorchFunction::set_disabled_state(at::impl::ALL_DISABLED);
    if (is_custom && has_python_dispatcher_) {
      c10::impl::tls_set_dispatch_key_included(DispatchKey::PythonDispatcher, true);
      c10::impl::tls_set_dispatch_key_excluded(DispatchKey::PythonDispatcher, false);
    }
  }
  UnobservedKernel(const UnobservedKernel&) = delete;
  ~UnobservedKernel() { TorchFunction::set_disabled_state(before_); }

 private:
  using TorchFunction = at::impl::PythonTorchFunctionTLS;
  at::impl::TorchFunctionDisabledState before_ = TorchFunction::get_disabled_state();
  bool has_python_dispatcher_ =
      c10::impl::tls_is_dispatch_key_included(DispatchKey::PythonDispatcher);
  Unobserved guard_;
};

// Runs the view on meta tensors with eager's geometry. The last item is the base.
std::vector<Tensor> ghost_outputs(const View& view, Arguments given) {
  Stack stack = given.vec();
  map_last(stack, stack.size(), [](const Tensor& tensor) { return geometry_of(tensor).ghost(); });
  const Tensor base = stack[view.base].toTensor();
  const OperatorHandle& op = operator_named(view.view);
  const UnobservedKernel guard(/*is_custom=*/!is_aten(op.operator_name()));
  call_boxed(op, stack);
  std::vector<Tensor> outputs = view.copy_only ? std::vector{base} : tensors_in(stack);
  outputs.push_back(base);
  return outputs;
}

// The same, or nothing where the view cannot run there. Without `is_strict`, that
// includes a layout that eager refuses: the base's is then only an estimate.
std::vector<Tensor> ghost_outputs_if_any(const View& view, Arguments given, bool is_strict) {
  if (!operator_named(view.view).hasComputedKernelForDispatchKey(DispatchKey::Meta)) return {};
  try {
    return ghost_outputs(view, given);
  } catch (const std::exception&) {
    if (is_strict) throw;
    return {};
  }
}

}  // namespace
}  // namespace GENERATED::detail

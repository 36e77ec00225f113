// Finding eager's geometry of a view by running it on meta tensors.
#pragma once

#include "../core/aliases.h"

namespace GENERATED::detail {
namespace {

// A custom kernel may be written in Python, where a tracer's torch function mode would see it.
// Some operators take symbolic sizes only through Python, and would otherwise fix their values.
class UnobservedKernel {
 public:
  explicit UnobservedKernel(bool needs_python) {
    if (!needs_python || !has_python_dispatcher_) return;
    const LocalKeys keys = local_keys();
    python_.emplace(keys.included.add(DispatchKey::PythonDispatcher),
                    keys.excluded.remove(DispatchKey::PythonDispatcher));
  }

 private:
  bool has_python_dispatcher_ = is_included(DispatchKey::PythonDispatcher);
  WithoutTorchFunction torch_function_;
  Unobserved guard_;
  std::optional<ForceKeys> python_;
};

bool is_symbolic(const IValue& value) {
  if (!value.isList()) return value.isSymInt() && value.toSymInt().is_symbolic();
  const auto items = value.toListRef();
  return std::any_of(items.begin(), items.end(),
                     [](const IValue& item) { return !item.isInt() && is_symbolic(item); });
}

// Runs the view on meta tensors with eager's geometry. The last item is the base.
std::vector<Tensor> meta_outputs(const View& view, Arguments given) {
  Stack stack = given.vec();
  map_last(stack, stack.size(), [](const Tensor& tensor) { return geometry_of(tensor).as_meta(); });
  const Tensor base = stack[view.base].toTensor();
  const OperatorHandle& op = operator_named(view.view);
  const UnobservedKernel guard(!is_aten(op.operator_name()) || risks_fixing_sizes(base) ||
                               std::any_of(given.begin(), given.end(), is_symbolic));
  call_boxed(op, stack);
  std::vector<Tensor> outputs = view.copy_only ? std::vector{base} : tensors_in(stack);
  outputs.push_back(base);
  return outputs;
}

// The same, or nothing where the view cannot run there. Without `is_strict`, that
// includes a layout that eager refuses: the base's is then only an estimate.
std::vector<Tensor> meta_outputs_if_any(const View& view, Arguments given, bool is_strict) {
  if (!operator_named(view.view).hasComputedKernelForDispatchKey(DispatchKey::Meta)) return {};
  try {
    return meta_outputs(view, given);
  } catch (const std::exception&) {
    if (is_strict) throw;
    return {};
  }
}

}  // namespace
}  // namespace GENERATED::detail

// The copying form of any view: the view, then a contiguous clone.
#pragma once

#include "boxed.h"

#pragma GCC visibility push(hidden)
namespace GENERATED::detail {

inline Tensor fresh_copy(const Tensor& tensor) {
  return is_strided(tensor) ? tensor.clone(c10::MemoryFormat::Contiguous) : tensor.clone();
}

// Calls a view, and returns its outputs. One that works in place gets an alias.
inline Stack views_of(const OperatorHandle& view, Stack arguments, int base) {
  if (!is_written(view.schema().arguments().at(base))) {
    view.callBoxed(arguments);
    return arguments;
  }
  const Tensor alias = arguments[base].toTensor().alias();
  arguments[base] = alias;
  view.callBoxed(arguments);
  return {alias};
}

// With `reshapes`, the copy comes first, so that the base may have any strides.
inline Stack copies_of(std::string_view name, Stack arguments, int base, bool reshapes = false) {
  const auto view = find_operator(name);
  TORCH_CHECK(view, "the view ", name, " is not defined. Load the library that defines it.");
  if (reshapes) arguments[base] = fresh_copy(arguments[base].toTensor());
  // Autograd refuses an in-place view of a leaf.
  Tensor& tensor = arguments[base].toTensor();
  if (tensor.requires_grad() && view->schema().is_mutable()) tensor = tensor.clone();
  Stack outputs = views_of(*view, std::move(arguments), base);
  if (!reshapes) map_last(outputs, outputs.size(), fresh_copy);
  return outputs;
}

}  // namespace GENERATED::detail
#pragma GCC visibility pop

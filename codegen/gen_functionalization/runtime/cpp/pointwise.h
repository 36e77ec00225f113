// Functional operators go to PyTorch's fallback, except those whose result takes
// its layout from their inputs. A value may have other strides than eager's
// tensor, and later views of the result must be judged by eager's.
#pragma once

#include <ATen/ExpandUtils.h>

#include "below.h"
#include "writes.h"

namespace GENERATED::detail {
namespace {

bool inherits_layout(const OperatorHandle& op) {
  const auto& schema = op.schema();
  if (schema.hasAnyAliasInfo() || schema.returns().size() != 1) return false;
  const bool is_like =
      schema.argumentIndexWithName("memory_format") && schema.argumentIndexWithName("self");
  return (op.hasTag(at::Tag::pointwise) || is_like) &&
         !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

bool chooses_a_format(const Frame& frame) {
  const auto position = frame.op.schema().argumentIndexWithName("memory_format");
  return position && !frame[*position].isNone() &&
         frame[*position].toMemoryFormat() != c10::MemoryFormat::Preserve;
}

// Eager orders the dimensions of the result as those of its first input, of which
// a vector says nothing. Where that input is broadcast, the result is left as it is.
void present_like_inputs(const Frame& frame, const Tensor& result) {
  if (!is_strided(result) || chooses_a_format(frame)) return;
  for (const Tensor& input : tensors_in(frame.arguments())) {
    if (input.dim() == 0) continue;
    const Geometry geometry = geometry_of(input);
    if (!geometry.concrete()) return;
    const bool is_whole = known_equal(geometry.sizes, result.sym_sizes());
    const auto unit_dimensions = std::count(geometry.sizes.begin(), geometry.sizes.end(), 1);
    if (!is_whole && unit_dimensions + 1 >= input.dim()) continue;
    if (!is_whole || geometry.is_broadcast()) return;
    const auto strides = at::infer_dense_strides(C10_AS_INTARRAYREF_SLOW(geometry.sizes),
                                                 C10_AS_INTARRAYREF_SLOW(geometry.strides));
    const Geometry own(result);
    const Geometry wanted = own.moved(own.sizes, c10::fromIntArrayRefSlow(strides), 0);
    if (!wanted.has_strides_of(result)) present(wrapper_of(result), wanted);
    return;
  }
}

void pointwise_kernel(Frame& frame) {
  bool any_disguised = false;
  Stack stack = frame.arguments().vec();
  map_last(stack, stack.size(), [&](const Tensor& tensor) {
    Tensor value = current(tensor);
    any_disguised = any_disguised || (is_functional(tensor) && is_strided(value) &&
                                      !known_equal(tensor.sym_strides(), value.sym_strides()));
    return value;
  });
  call_below(frame, frame.op, stack);
  map_last(stack, 1, wrapped);
  if (any_disguised && stack[0].isTensor()) present_like_inputs(frame, stack[0].toTensor());
  frame.give(std::move(stack));
}

}  // namespace
}  // namespace GENERATED::detail

// The kernel of aten's functional operators. A value may have other strides than eager's
// tensor, and later views of the result must be judged by eager's.
#pragma once

#include <ATen/ExpandUtils.h>

#include "redispatch.h"
#include "writes.h"

namespace GENERATED::detail {
namespace {

bool inherits_layout(const OperatorHandle& op) {
  const auto& schema = op.schema();
  return schema.returns().size() == 1 &&
         (op.hasTag(at::Tag::pointwise) ||
          (schema.argumentIndexWithName("memory_format") && schema.argumentIndexWithName("self")));
}

bool chooses_a_format(const Frame& frame) {
  const auto position = frame.op.schema().argumentIndexWithName("memory_format");
  return position && !frame[*position].isNone() &&
         frame[*position].toMemoryFormat() != c10::MemoryFormat::Preserve;
}

// Eager orders the dimensions of the result as those of its first input, of which
// a vector says nothing. Where that input is broadcast, the result is left as it is.
Geometry laid_out_like_inputs(const Frame& frame, const Tensor& result) {
  const Geometry own(result);
  if (!own.concrete() || chooses_a_format(frame)) return own;
  for (size_t position = 0; position < frame.count; ++position) {
    if (!frame[position].isTensor() || is_written(frame.op.schema().arguments()[position]))
      continue;
    const Geometry input = geometry_of(frame[position].toTensor());
    if (!input.concrete()) break;
    const bool is_whole = known_equal(input.sizes, own.sizes);
    const size_t unit_dimensions = std::count(input.sizes.begin(), input.sizes.end(), 1);
    if (!is_whole && unit_dimensions + 1 >= input.sizes.size()) continue;
    if (!is_whole || input.is_broadcast()) break;
    const auto strides = at::infer_dense_strides(C10_AS_INTARRAYREF_SLOW(input.sizes),
                                                 C10_AS_INTARRAYREF_SLOW(input.strides));
    return own.moved(own.sizes, c10::fromIntArrayRefSlow(strides), 0);
  }
  return own;
}

// A tracer of real tensors records such sizes as constants, which later runs need not have.
void note_varying_sizes(const Frame& frame, Arguments results) {
  bool vary = frame.op.hasTag(at::Tag::dynamic_output_shape);
  // An index selects by data only if it is a mask.
  if (vary && frame.count > 1 && frame[1].isList()) {
    vary = false;
    each_tensor(frame[1], [&](const Tensor& index) { vary = vary || index.element_size() == 1; });
  }
  each_tensor(frame.arguments(), [&](const Tensor& tensor) { vary = vary || sizes_vary(tensor); });
  each_tensor(results, [&](const Tensor& result) {
    if (!vary || !is_functional(result) || result.dim() == 0 ||
        has_symbolic_geometry(unwrapped(result)))
      return;
    if (Notes* notes = notes_of(storage_of(wrapper_of(result)), /*create=*/true))
      notes->sizes_vary = true;
  });
}

void functional_kernel(Frame& frame) {
  bool has_other_strides = false;
  Stack stack = frame.arguments().vec();
  map_last(stack, stack.size(), [&](const Tensor& tensor) {
    Tensor value = current(tensor);
    if (!is_functional(tensor) || !is_strided(value) ||
        known_equal(tensor.sym_strides(), value.sym_strides()))
      return value;
    has_other_strides = true;
    // Convolutions, poolings and their like give their result the format of their input.
    return inherits_layout(frame.op) ? value : in_format_of(geometry_of(tensor), value);
  });
  redispatch(frame, frame.op, stack);
  map_last(stack, stack.size(), wrapped);
  if (has_other_strides && inherits_layout(frame.op) && stack[0].isTensor()) {
    const Tensor& result = stack[0].toTensor();
    const Geometry geometry = laid_out_like_inputs(frame, result);
    if (geometry.strided && !geometry.has_strides_of(result)) present(wrapper_of(result), geometry);
  }
  if (is_included(DispatchKey::Python) && under_transform()) note_varying_sizes(frame, stack);
  frame.give(std::move(stack));
}

}  // namespace
}  // namespace GENERATED::detail

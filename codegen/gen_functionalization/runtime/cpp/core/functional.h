// The kernel of aten's functional operators. A value may have other strides than eager's
// tensor, and later views of the result must be judged by eager's.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>

#include "redispatch.h"
#include "writes.h"

namespace GENERATED::detail {
namespace {

// Pointwise operators with a mask, or a number in front, give a contiguous result.
bool inherits_layout(const OperatorHandle& op) {
  const auto& schema = op.schema();
  if (!op.hasTag(at::Tag::pointwise))
    return schema.argumentIndexWithName("memory_format") && schema.argumentIndexWithName("self");
  return !schema.argumentIndexWithName("mask") &&
         schema.arguments()[0].type()->kind() == c10::TypeKind::TensorType;
}

bool chooses_a_format(const Frame& frame) {
  const auto position = frame.op.schema().argumentIndexWithName("memory_format");
  return position && !frame[*position].isNone() &&
         frame[*position].toMemoryFormat() != c10::MemoryFormat::Preserve;
}

// Eager's result orders its dimensions as an iterator over the inputs does.
Geometry laid_out_like_inputs(const Frame& frame, const Tensor& result) {
  const Geometry own(result);
  if (!own.concrete() || own.sizes.size() < 2 || chooses_a_format(frame)) return own;
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).add_owned_output(Tensor());
  bool has_input = false;
  for (size_t position = 0; position < frame.count; ++position) {
    if (!frame[position].isTensor() || !frame[position].toTensor().defined() ||
        is_written(frame.op.schema().arguments()[position]))
      continue;
    const Geometry input = geometry_of(frame[position].toTensor());
    if (!input.concrete()) return own;
    if (!at::is_expandable_to(input.sizes, own.sizes)) continue;
    config.add_owned_input(meta_tensor(input.sizes, input.strides, 0, at::kByte));
    has_input = true;
  }
  if (!has_input) return own;
  const Unobserved guard;
  const Tensor like = config.build().output();
  return known_equal(like.sym_sizes(), own.sizes) ? own.moved(own.sizes, like.sym_strides(), 0)
                                                  : own;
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

// Such as zeros_like. Python calls it with autograd off, so a value that was brought up to
// date for it would lose its history.
bool reads_no_element(const OperatorHandle& op) {
  const auto& arguments = op.schema().arguments();
  return arguments.size() > 5 && arguments.back().name() == "memory_format" &&
         arguments[arguments.size() - 2].name() == "pin_memory";
}

void functional_kernel(Frame& frame) {
  const bool may_be_stale = reads_no_element(frame.op) && under_transform();
  bool has_other_strides = false;
  Stack stack = frame.arguments().vec();
  map_last(stack, stack.size(), [&](const Tensor& tensor) {
    const bool is_pattern = may_be_stale && is_functional(tensor) && frame[0].isTensor() &&
                            tensor.is_same(frame[0].toTensor());
    Tensor value = is_pattern ? wrapper_of(tensor).value() : current(tensor);
    if (!is_functional(tensor) || !is_strided(value) ||
        known_equal(tensor.sym_strides(), value.sym_strides()))
      return value;
    has_other_strides = true;
    // Convolutions, poolings and their like give their result the format of their input.
    return inherits_layout(frame.op) ? value : in_format_of(geometry_of(tensor), value);
  });
  redispatch(frame, frame.op, stack);
  map_last(stack, stack.size(), wrapped);
  if (has_other_strides && inherits_layout(frame.op)) {
    each_tensor(Arguments(stack), [&](const Tensor& result) {
      const Geometry geometry = laid_out_like_inputs(frame, result);
      if (geometry.strided && !geometry.has_strides_of(result))
        present(wrapper_of(result), geometry);
    });
  }
  if (is_included(DispatchKey::Python) && under_transform()) note_varying_sizes(frame, stack);
  frame.give(std::move(stack));
}

}  // namespace
}  // namespace GENERATED::detail

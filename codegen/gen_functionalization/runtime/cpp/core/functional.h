// The kernel of aten's functional operators: call it on the current values, and wrap the results.
#pragma once

#include "items.h"
#include "layouts.h"
#include "redispatch.h"
#include "writes.h"

namespace GENERATED::detail {
namespace {

// A tracer of real tensors records such sizes as constants, which later runs need not have.
bool gives_varying_sizes(const Frame& frame) {
  bool vary = frame.op.hasTag(at::Tag::dynamic_output_shape);
  // An index selects by data only if it is a mask.
  if (vary && frame.count > 1 && frame[1].isList()) {
    vary = false;
    each_tensor(frame[1], [&](const Tensor& index) { vary = vary || index.element_size() == 1; });
  }
  each_tensor(frame.arguments(), [&](const Tensor& tensor) { vary = vary || sizes_vary(tensor); });
  return vary;
}

// Such as zeros_like. Python calls it with autograd off, so a value that was brought up to
// date for it would lose its history.
bool reads_no_element(const OperatorHandle& op) {
  const auto& arguments = op.schema().arguments();
  return arguments.size() > 5 && arguments.back().name() == "memory_format" &&
         arguments[arguments.size() - 2].name() == "pin_memory";
}

// What later kernels must know of results that a dispatch mode has seen.
void note_traced_results(const Frame& frame, Arguments results) {
  const bool vary = gives_varying_sizes(frame);
  bool may_be_tracked = false;
  each_tensor(frame.arguments(), [&](const Tensor& tensor) {
    may_be_tracked = may_be_tracked || tensor.is_floating_point() || tensor.is_complex();
  });
  may_be_tracked = may_be_tracked && c10::GradMode::is_enabled() && !reads_no_element(frame.op);
  each_tensor(results, [&](const Tensor& result) {
    Notes* notes = notes_of(storage_of(wrapper_of(result)), /*create=*/true);
    notes->is_result = true;
    notes->is_traced_with_grad = may_be_tracked;
    notes->sizes_vary = vary && result.dim() > 0 && !has_symbolic_geometry(unwrapped(result));
  });
  if (frame.count == 1 && results.size() == 1 && frame.op.hasTag(at::Tag::data_dependent_output))
    note_item(frame[0].toTensor(), results[0]);
}

// Most calls have only whole tensors that are as their kernels left them. Their values can take
// their places on the caller's stack, since nothing is asked of the wrappers afterwards.
bool needs_only_unwrapping(const Frame& frame) {
  if (frame.stack.size() != frame.count || !frame.is_outermost) return false;
  bool is_simple = true;
  each_tensor(frame.arguments(), [&](const Tensor& tensor) {
    if (!is_functional(tensor)) return;
    Wrapper& wrapper = wrapper_of(tensor);
    const Notes* notes = notes_of(storage_of(wrapper));
    is_simple =
        is_simple && chain_of(wrapper).empty() && !is_stale(wrapper) && !(notes && notes->root);
  });
  return is_simple;
}

void functional_kernel(Frame& frame) {
  const bool is_traced = is_included(DispatchKey::Python) && under_transform();
  if (!is_traced && needs_only_unwrapping(frame)) {
    map_last(frame.stack, frame.count, [](const Tensor& tensor) {
      return is_functional(tensor) ? wrapper_of(tensor).value() : tensor;
    });
    redispatch(frame, frame.op, frame.stack);
    return map_last(frame.stack, frame.stack.size(), wrapped);
  }
  const bool may_be_stale = reads_no_element(frame.op) && under_transform();
  bool has_other_strides = false;
  Stack stack = frame.arguments().vec();
  map_last(stack, stack.size(), [&](const Tensor& tensor) {
    if (!is_functional(tensor)) return tensor;
    const bool is_pattern =
        may_be_stale && frame[0].isTensor() && tensor.is_same(frame[0].toTensor());
    Tensor value = is_pattern ? wrapper_of(tensor).value() : current(tensor);
    if (!is_strided(value) || known_equal(tensor.sym_strides(), value.sym_strides())) return value;
    has_other_strides = true;
    return operand_for(frame.op, geometry_of(tensor), value);
  });
  const Stack operands = has_other_strides ? stack : Stack();
  redispatch(frame, frame.op, stack);
  map_last(stack, stack.size(), wrapped);
  if (has_other_strides) present_eager_layouts(frame, operands, stack);
  if (is_traced) note_traced_results(frame, stack);
  frame.give(std::move(stack));
}

}  // namespace
}  // namespace GENERATED::detail

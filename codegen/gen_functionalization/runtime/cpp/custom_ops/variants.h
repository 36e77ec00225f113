// What the derived variants compute, on any device, from the operator itself.
#pragma once

#include "../core/copies.h"
#include "../core/frame.h"
#include "../core/overlap.h"

namespace GENERATED::detail {
namespace {

// An operator may depend on the strides of what it is given.
Tensor clone_with_strides(const Tensor& tensor) {
  const Geometry geometry(tensor);
  if (!geometry.strided || geometry.is_dense() || may_repeat(geometry)) return tensor.clone();
  return tensor.new_empty_strided_symint(geometry.sizes, geometry.strides).copy_(tensor);
}

// The positions of the tensors that overlap the argument at `position`, and its own.
std::vector<size_t> overlapping(Arguments arguments, size_t position) {
  std::vector<size_t> found{position};
  for (size_t i = 0; i < arguments.size() && arguments[position].isTensor(); ++i) {
    if (i == position || !arguments[i].isTensor()) continue;
    const Tensor &target = arguments[position].toTensor(), &other = arguments[i].toTensor();
    if (!target.defined() || !(target.is_same(other) || share_storage(target, other))) continue;
    const Geometry a(target), b(other);
    if (target.is_same(other) ||
        (a.concrete() && b.concrete() && a.reads_like(b) && share_elements(a, b)))
      found.push_back(i);
  }
  return found;
}

// The operator may read what it has written through another argument, so the copies overlap
// as the arguments do.
void clone_written(const Variant& variant, Stack& arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!variant.arguments.has(i)) continue;
    auto group = overlapping(arguments, i);
    std::erase_if(group, [&](size_t other) { return other != i && variant.arguments.has(other); });
    const auto is_same = [&](size_t other) {
      return other == i || arguments[other].is(arguments[i]);
    };
    if (std::all_of(group.begin(), group.end(), is_same)) {
      const IValue copy = map_tensors(arguments[i], clone_with_strides);
      for (const size_t position : group) arguments[position] = copy;
      continue;
    }
    int64_t first = std::numeric_limits<int64_t>::max(), end = 0;
    for (const size_t position : group) {
      const Geometry geometry(arguments[position].toTensor());
      first = std::min(first, first_of(geometry));
      end = std::max(end, end_of(geometry));
    }
    const Tensor memory = arguments[i].toTensor().new_empty(end - first);
    for (const size_t position : group) {
      const Tensor tensor = arguments[position].toTensor();
      const Tensor copy =
          memory.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset() - first);
      arguments[position] = copy;
      Tensor to = copy, from = tensor;
      for (int64_t d = tensor.dim(); d-- > 0;) {
        if (tensor.stride(d) == 0) to = to.select(d, 0), from = from.select(d, 0);
      }
      to.copy_(from);
    }
  }
}

// The pass gives the caller the argument itself in place of such a return.
void check_returns_itself(const OperatorHandle& source, const IValue& returned,
                          const IValue& argument, Arguments all) {
  if (!returned.isTensor() || !argument.isTensor()) return;
  const Tensor &result = returned.toTensor(), &target = argument.toTensor();
  if (result.is_same(target) || !result.defined() || !is_strided(result)) return;
  const auto is_alias = [&](const Tensor& tensor) { return result.is_alias_of(tensor); };
  const Tensors tensors = tensors_in(all);
  const bool is_elsewhere = is_alias(target)
                                ? !Geometry(target).describes(result)
                                : std::any_of(tensors.begin(), tensors.end(), is_alias);
  TORCH_CHECK_NOT_IMPLEMENTED(
      result.sym_sizes() == target.sym_sizes() && !is_elsewhere, source.operator_name(),
      " returns another view than the argument that it mutates. Split it into a mutation and a "
      "view, or give it a `decomposition` rule and use the Python module.");
}

// The operator's returns, then the mutated arguments that it does not return.
Stack functional_results(const Variant& variant, Stack arguments, bool on_meta) {
  const OperatorHandle& source = operator_named(variant.source);
  const auto& schema = source.schema();
  clone_written(variant, arguments);
  std::vector<std::optional<size_t>> returned;
  for (const auto& item : schema.returns()) {
    if (variant.returns.empty()) {
      returned.push_back(returned_argument(schema, item));
    } else {
      const int position = variant.returns[returned.size()];
      returned.push_back(position < 0 ? std::nullopt : std::optional<size_t>(position));
    }
  }
  const auto is_given = [&](std::optional<size_t> position) {
    return position && !arguments[*position].isNone();
  };

  // Without a Meta kernel, the clones already have the right shapes.
  const bool all_are_arguments = std::all_of(returned.begin(), returned.end(), is_given);
  Stack results = arguments;
  if (on_meta && all_are_arguments && !source.hasKernelForDispatchKey(DispatchKey::Meta)) {
    results.resize(returned.size());
  } else {
    call_boxed(source, results);
  }
  for (size_t i = 0; i < returned.size(); ++i) {
    if (!is_given(returned[i])) continue;
    if (!on_meta) check_returns_itself(source, results[i], arguments[*returned[i]], arguments);
    results[i] = arguments[*returned[i]];
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_returned = std::find(returned.begin(), returned.end(), i) != returned.end();
    if (variant.arguments.has(i) && !is_returned) results.push_back(arguments[i]);
  }
  return results;
}

// `arguments` are the base, the changed view, the view's others, and perhaps an output's number.
Stack scatter_result(const Variant& variant, Stack arguments, bool on_meta) {
  const Tensor result = clone_with_strides(arguments[0].toTensor());
  if (on_meta) return {result};
  const OperatorHandle& source = operator_named(variant.source);
  const size_t count = source.schema().arguments().size();
  const int64_t output = arguments.size() > count + 1 ? arguments.back().toInt() : 0;
  const int base = variant.arguments[0];
  Stack view_arguments(arguments.begin() + 2, arguments.begin() + 1 + count);
  view_arguments.insert(view_arguments.begin() + base, result);

  const std::vector<Tensor> views = tensors_in(views_of(source, std::move(view_arguments), base));
  TORCH_CHECK_INDEX(output >= 0 && output < static_cast<int64_t>(views.size()), variant.source,
                    " has no output number ", output);
  const Tensor &view = views[output], &changed = arguments[1].toTensor();
  TORCH_CHECK(view.sym_sizes() == changed.sym_sizes(), "expected src to have the size of the view ",
              variant.source, ", ", view.sym_sizes(), ", but got ", changed.sym_sizes());
  TORCH_CHECK(!may_repeat(Geometry(view)), "cannot scatter into ", variant.source,
              ", whose elements "
              "overlap here. Give it the rule `inverse: elements`, or write to a clone.");
  // Autograd refuses a write to one of several outputs.
  const Geometry place(view);
  const bool is_recorded =
      view.requires_grad() && view.is_view() && place.reads_like(Geometry(result));
  const Tensor target =
      is_recorded ? result.as_strided_symint(place.sizes, place.strides, place.offset) : view;
  target.copy_(changed);
  return {result};
}

Stack variant_results(const Variant& variant, Stack arguments, bool on_meta) {
  const CallOfThePass mark;
  if (variant.role == Variant::functional)
    return functional_results(variant, std::move(arguments), on_meta);
  if (variant.role == Variant::scatter)
    return scatter_result(variant, std::move(arguments), on_meta);
  return copies_of(variant.source, std::move(arguments), variant.arguments[0]);
}

void run_variant(const Variant& variant, const OperatorHandle& op, Stack& stack, bool on_meta) {
  Stack arguments = torch::jit::pop(stack, op.schema().arguments().size());
  for (IValue& result : variant_results(variant, std::move(arguments), on_meta)) {
    stack.push_back(std::move(result));
  }
}

}  // namespace
}  // namespace GENERATED::detail

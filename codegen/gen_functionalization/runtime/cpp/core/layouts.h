// A value may have other strides than eager's tensor: it is a copy of a view, or the result of
// a write. Most kernels take any strides, so only the few that do not are given eager's. But
// strides decide the layout of a result, and with it whether a later reshape copies. So the
// result's wrapper reports the layout that eager's would have.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <c10/util/hash.h>

#include <unordered_set>

#include "aliases.h"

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

inline bool is_tagged_for_strides(const OperatorHandle& op) {
  return op.hasTag(at::Tag::needs_exact_strides) || op.hasTag(at::Tag::needs_fixed_stride_order);
}

// Vectorized kernels ask that the last dimension is dense, and that each row starts aligned.
bool has_aligned_rows(const Geometry& geometry) {
  constexpr int64_t alignment = 8;
  for (size_t d = 0; d < geometry.sizes.size(); ++d) {
    const int64_t stride = geometry.strides[d].expect_int();
    const bool fits = d + 1 == geometry.sizes.size() ? stride == 1 : stride % alignment == 0;
    if (!fits && geometry.sizes[d] != 1) return false;
  }
  return true;
}

// Contiguous, but for the padding after each row.
Geometry with_aligned_rows(Geometry geometry) {
  SymInt stride = 1;
  for (size_t d = geometry.sizes.size(); d-- > 0;) {
    geometry.strides[d] = stride;
    stride = (stride * geometry.sizes[d] + 15) / 16 * 16;
  }
  return geometry;
}

// The value of an argument whose strides in eager are those of `geometry`.
Tensor operand_for(const OperatorHandle& op, const Geometry& geometry, const Tensor& value) {
  const SkipFunctionalize guard;
  if (is_tagged_for_strides(op)) return restrided(value, geometry);
  // A private kernel relies on the composite that calls it for the layout, as attention's do.
  const bool is_private =
      op.operator_name().name.starts_with("aten::_") && !op.hasTag(at::Tag::core);
  if (is_private && !under_compiler() && geometry.concrete() && !has_symbolic_geometry(value) &&
      has_aligned_rows(geometry) && !has_aligned_rows(Geometry(value)))
    return restrided(value, may_repeat(geometry) ? with_aligned_rows(geometry) : geometry);
  // Convolutions, poolings and their like give their result the format of their input.
  return inherits_layout(op) ? value : in_format_of(geometry, value);
}

// Products, reductions and factories lay out their results alike for any strides.
bool ignores_layout(const OperatorHandle& op) {
  const auto has = [&](const char* name) { return op.schema().argumentIndexWithName(name); };
  return has("mat2") || has("batch2") || has("keepdim") || has("device") ||
         (has("weight") && op.hasTag(at::Tag::core));
}

// All that the layout of a result may depend on, or nothing if a size is symbolic.
std::optional<size_t> hash_of_layouts(const Frame& frame, Arguments results) {
  size_t hash = std::hash<OperatorHandle>()(frame.op);
  bool is_concrete = true;
  const auto add = [&](const Tensor& tensor) {
    const Geometry geometry = geometry_of(tensor);
    if (!(is_concrete = is_concrete && geometry.concrete())) return;
    hash = c10::get_hash(hash, geometry.is_dense());
    for (size_t d = 0; d < geometry.sizes.size(); ++d) {
      const SymInt& own = geometry.strides[d];
      const auto rank = std::count_if(geometry.strides.begin(), geometry.strides.end(),
                                      [&](const SymInt& other) { return other < own; });
      hash = c10::get_hash(hash, rank, own == 0, geometry.sizes[d] <= 1);
    }
  };
  each_tensor(frame.arguments(), add);
  each_tensor(results, add);
  return is_concrete ? std::optional(hash) : std::nullopt;
}

// The results on meta tensors, or none where the operator cannot run there.
Tensors meta_results(const OperatorHandle& op, Stack stack) {
  map_last(stack, stack.size(), [](const Tensor& tensor) { return geometry_of(tensor).as_meta(); });
  const WithoutTorchFunction torch_function;
  const Unobserved guard;
  try {
    op.callBoxed(stack);
  } catch (const std::exception&) {
    return {};
  }
  return tensors_in(stack);
}

// `operands` are what the kernel was given in place of the frame's arguments. A meta kernel may
// differ from the device's, so it is believed only where it tells the two apart.
void present_eager_layouts(const Frame& frame, const Stack& operands, Arguments returned) {
  const Tensors results = tensors_in(returned);
  const auto present_strides = [](const Tensor& result, const Geometry& geometry) {
    if (geometry.strided && !geometry.has_strides_of(result)) present(wrapper_of(result), geometry);
  };
  if (inherits_layout(frame.op)) {
    for (const Tensor& result : results)
      present_strides(result, laid_out_like_inputs(frame, result));
    return;
  }
  const auto is_vector = [](const Tensor& result) { return result.dim() < 2; };
  if (!under_transform() || std::all_of(results.begin(), results.end(), is_vector) ||
      ignores_layout(frame.op))
    return;
  thread_local std::unordered_set<size_t> unaffected;
  const auto hash = hash_of_layouts(frame, returned);
  if (!hash || unaffected.count(*hash)) return;
  const Tensors eagers = meta_results(frame.op, frame.arguments().vec());
  const Tensors ours = meta_results(frame.op, operands);
  bool is_affected = false;
  for (size_t i = 0; i < std::min({eagers.size(), ours.size(), results.size()}); ++i) {
    const Geometry eager(eagers[i]);
    if (!eager.strided || eager.has_strides_of(ours[i]) || !has_sizes(results[i], eager.sizes))
      continue;
    is_affected = true;
    present_strides(results[i], Geometry(results[i]).moved(eager.sizes, eager.strides, 0));
  }
  if (!is_affected) unaffected.insert(*hash);
}

}  // namespace
}  // namespace GENERATED::detail

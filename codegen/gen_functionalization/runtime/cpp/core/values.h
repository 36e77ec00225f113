// Pure operations on the values below the pass. With `reapply` they may return
// views; without it they call only copying operators.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_to_copy.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/detach_copy.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/view_copy.h>
#include <c10/core/GradMode.h>

#include "../compat/autograd.h"
#include "frame.h"
#include "overlap.h"

namespace GENERATED::detail {
namespace {

// Lazy and XLA values are always contiguous.
inline bool can_have_strides(const Tensor& value) {
  return is_strided(value) && !value.key_set().has_backend(c10::BackendComponent::LazyBit) &&
         !value.key_set().has_backend(c10::BackendComponent::XLABit);
}

Tensor contiguous_copy(const Tensor& value) { return value.clone(c10::MemoryFormat::Contiguous); }

Tensor laid_out_like_new(const Tensor& value) {
  const bool is_like_new = known_contiguous(value) && known_equal(value.sym_storage_offset(), 0) &&
                           !value.is_conj() && !value.is_neg();
  return is_like_new ? value : contiguous_copy(value);
}

// What a change of element size asks of its input, also of dimensions of size one.
Tensor reinterpretable(const Tensor& value) {
  const Geometry geometry(value);
  const bool has_unit_dimension =
      std::any_of(geometry.sizes.begin(), geometry.sizes.end(),
                  [](const SymInt& size) { return known_equal(size, 1); });
  return geometry.is_like_new() && !has_unit_dimension ? value : contiguous_copy(value);
}

// An operator that is not a view gets a dense copy of a value with a conj or neg bit.
inline bool has_bits(const Tensor& value) { return value.is_conj() || value.is_neg(); }

Tensor without_bits(const Tensor& value) { return has_bits(value) ? value.clone() : value; }

Tensor converted(const Tensor& value, const Tensor& like) {
  return at::_to_copy(value, like.options().pinned_memory(std::nullopt));
}

// A backend's CPU fallback leaves lists of results on the CPU.
Tensor on_device_of(const Tensor& home, Tensor value) {
  if (value.key_set().has(DispatchKey::Python) || !value.is_cpu() || home.is_cpu()) return value;
  return at::_to_copy(value, value.options().device(home.device()));
}

Tensor reshaped(const Tensor& value, c10::SymIntArrayRef sizes, bool reapply) {
  if (known_equal(value.sym_sizes(), sizes)) return value;
  if (!reapply) return at::view_copy_symint(value, sizes);
  return (can_view_as(value, sizes) ? value : contiguous_copy(value)).view_symint(sizes);
}

// PyTorch's scatters and most of its copying views cannot be differentiated for complex numbers.
bool is_recorded_complex(const Tensor& value) {
  return value.is_complex() && has_derivatives(value);
}

// The same elements, with the strides of `geometry` where a tensor can have them.
Tensor restrided(const Tensor& value, const Geometry& geometry) {
  if (!geometry.strided || !can_have_strides(value) || geometry.has_strides_of(value) ||
      may_repeat(geometry)) {
    return value;
  }
  if (geometry.is_contiguous()) return contiguous_copy(value);
  if (is_recorded_complex(value)) return value;
  return value.new_empty_strided_symint(geometry.sizes, geometry.strides).slice_scatter(value);
}

// The same order of dimensions, with no gaps.
Geometry packed(const Geometry& geometry) {
  const auto strides = at::infer_dense_strides(C10_AS_INTARRAYREF_SLOW(geometry.sizes),
                                               C10_AS_INTARRAYREF_SLOW(geometry.strides));
  return geometry.moved(geometry.sizes, c10::fromIntArrayRefSlow(strides), 0);
}

// The value as channels-last if and only if `geometry` is. A compiler chooses formats itself.
Tensor in_format_of(const Geometry& geometry, const Tensor& value) {
  const bool can_differ = (value.dim() == 4 || value.dim() == 5) && geometry.concrete() &&
                          can_have_strides(value) && !has_symbolic_geometry(value) &&
                          !under_compiler();
  if (!can_differ) return value;
  const auto format = geometry.as_meta().suggest_memory_format();
  if (format == value.suggest_memory_format()) return value;
  const SkipFunctionalize guard;
  // vmap refuses a memory format.
  return is_wrapped_by_transform(value) ? restrided(value, packed(geometry)) : value.clone(format);
}

// A factory that runs while torch.func.functionalize returns gives a wrapped tensor.
Tensor counting(const SymInt& count, c10::Device device) {
  return unwrapped(at::arange(c10::Scalar(count), at::dtype(at::kLong).device(device)));
}

// Rearranges elements. Where `sizes_vary` between runs of a graph, it names no size.
struct Shaper {
  bool reapply;
  bool sizes_vary;

  Tensor flat(const Tensor& value) const {
    if (!sizes_vary) return reshaped(value, value.sym_numel(), reapply);
    if (value.dim() == 1) return value;
    return reapply ? laid_out_like_new(value).view(-1) : at::view_copy(value, -1);
  }

  Tensor shaped_like(const Tensor& like, const Tensor& value) const {
    if (!sizes_vary) return reshaped(value, like.sym_sizes(), reapply);
    return like.dim() == 1 ? flat(value)
                           : like.masked_scatter(like.new_ones({}, at::dtype(at::kBool)), value);
  }

  // The number of each element.
  Tensor positions_in(const Tensor& value) const {
    if (!sizes_vary) return shaped_like(value, counting(value.sym_numel(), value.device()));
    const Tensor ones = at::full_like(value, 1, at::dtype(at::kLong));
    return shaped_like(ones, flat(ones).cumsum(0).sub(1));
  }

  // Stores `value` in `source` at `positions`. Where positions repeat, one of the
  // elements that changed is taken, and it alone gets the gradient.
  Tensor stored_at(const Tensor& source, const Tensor& positions, const Tensor& value,
                   bool positions_repeat) const {
    if (!sizes_vary && known_equal(value.sym_numel(), 0)) return source;
    const Tensor index = flat(positions), items = flat(value), row = flat(source);
    if (!positions_repeat) return shaped_like(source, row.index_put({index}, items));
    constexpr int64_t precedence = int64_t{1} << 48;
    const Tensor old = row.index_select(0, index), order = positions_in(index);
    const Tensor changed = old.ne(items).logical_and(old.eq(old).logical_or(items.eq(items)));
    const Tensor rank = order.add(precedence).where(changed, order);
    const Tensor nobody = sizes_vary ? at::full_like(row, -1, at::dtype(at::kLong))
                                     : rank.new_full_symint(row.sym_sizes(), -1);
    const Tensor winner = nobody.scatter_reduce(0, index, rank, "amax");
    const Tensor winners = items.index_select(0, winner.clamp_min(0).remainder(precedence));
    return shaped_like(source, winners.where(winner.ge(0), row));
  }
};

}  // namespace
}  // namespace GENERATED::detail

// Pure operations on the values below the pass. With `reapply` they may return
// views; without it they call only copying operators.
#pragma once

#include <ATen/ops/_to_copy.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/detach_copy.h>
#include <ATen/ops/view_copy.h>
#include <c10/core/GradMode.h>

#include "frame.h"
#include "overlap.h"

namespace GENERATED::detail {
namespace {

// Lazy and XLA values are always contiguous.
bool can_have_strides(const Tensor& value) {
  return is_strided(value) && !value.key_set().has_backend(c10::BackendComponent::LazyBit) &&
         !value.key_set().has_backend(c10::BackendComponent::XLABit);
}

Tensor contiguous_copy(const Tensor& value) { return value.clone(c10::MemoryFormat::Contiguous); }

Tensor plain(const Tensor& value) {
  const bool is_plain = known_contiguous(value) && known_equal(value.sym_storage_offset(), 0) &&
                        !value.is_conj() && !value.is_neg();
  return is_plain ? value : contiguous_copy(value);
}

// What a change of element size asks of its input, also of dimensions of size one.
Tensor reinterpretable(const Tensor& value) {
  const Geometry geometry(value);
  const bool has_unit_dimension =
      std::any_of(geometry.sizes.begin(), geometry.sizes.end(),
                  [](const SymInt& size) { return known_equal(size, 1); });
  return geometry.is_plain() && !has_unit_dimension ? value : contiguous_copy(value);
}

// An operator that is not a view gets a dense copy of a value with a conj or neg bit.
bool has_bits(const Tensor& value) { return value.is_conj() || value.is_neg(); }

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

// The same elements, with the strides of `geometry` where a tensor can have them.
Tensor restrided(const Tensor& value, const Geometry& geometry) {
  if (!geometry.strided || !can_have_strides(value) || geometry.has_strides_of(value) ||
      may_repeat(geometry)) {
    return value;
  }
  if (geometry.is_contiguous()) return contiguous_copy(value);
  return value.new_empty_strided_symint(geometry.sizes, geometry.strides).slice_scatter(value);
}

// The value as channels-last if and only if `geometry` is. A compiler chooses formats itself.
Tensor in_format_of(const Geometry& geometry, const Tensor& value) {
  const bool can_differ = (value.dim() == 4 || value.dim() == 5) && geometry.concrete() &&
                          can_have_strides(value) && !has_symbolic_geometry(value) &&
                          !under_compiler();
  if (!can_differ) return value;
  const auto format = geometry.as_meta().suggest_memory_format();
  const SkipFunctionalize guard;
  return format == value.suggest_memory_format() ? value : value.clone(format);
}

// A factory that runs while torch.func.functionalize returns gives a wrapped tensor.
Tensor counting(const SymInt& count, c10::Device device) {
  return unwrapped(at::arange(c10::Scalar(count), at::dtype(at::kLong).device(device)));
}

// Unlike detach, detach_copy records a derivative that raises.
struct WithoutDerivatives {
  c10::NoGradGuard backward;
  c10::AutoFwGradMode forward{false};
};

Tensor detached(const Tensor& value, bool reapply) {
  if (reapply) return value.detach();
  const WithoutDerivatives guard;
  return at::detach_copy(value);
}

// In eager, a write that autograd does not see leaves the tensor's history as it
// was. So gradients go to `old`, although the values are those of `value`.
Tensor with_history_of(const Tensor& old, const Tensor& value, bool reapply) {
  if (!old.requires_grad() || old.is_leaf()) return value;
  const c10::AutoGradMode guard(true);
  return detached(value, reapply).sub(detached(old, reapply).sub(old).nan_to_num());
}

// Stores `value` in `source` at the flat `positions`. Where positions repeat, one
// of the elements that changed is taken, and it alone gets the gradient.
Tensor stored_at(const Tensor& source, const Tensor& positions, const Tensor& value,
                 bool positions_repeat, bool reapply) {
  const SymInt count = value.sym_numel(), room = source.sym_numel();
  if (known_equal(count, 0)) return source;
  const Tensor index = reshaped(positions, count, reapply);
  const Tensor items = reshaped(value, count, reapply);
  Tensor flat = reshaped(source, room, reapply);
  if (!positions_repeat) {
    flat = flat.index_put({index}, items);
  } else {
    const Tensor old = flat.index_select(0, index);
    const Tensor changed = old.ne(items).logical_and(old.eq(old).logical_or(items.eq(items)));
    const Tensor order = counting(count, index.device());
    const Tensor rank = order.add(count).where(changed, order);
    const Tensor winner = rank.new_full_symint(room, -1).scatter_reduce(0, index, rank, "amax");
    flat = items.index_select(0, winner.remainder(count)).where(winner.ge(0), flat);
  }
  return reshaped(flat, source.sym_sizes(), reapply);
}

}  // namespace
}  // namespace GENERATED::detail

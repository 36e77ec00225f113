// The steps that address storage, rather than the elements of their base.
#pragma once

#include <ATen/ops/_conj_physical.h>
#include <ATen/ops/as_strided_copy.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/slice_copy.h>

#include "../core/steps.h"

namespace GENERATED::detail {
namespace {

// XLA's as_strided and as_strided_scatter can address the wrong elements, so there they
// are named by index.
Tensor indices_of(const Geometry& geometry, const std::optional<SymInt>& offset) {
  const SymInt first = offset.value_or(0);
  return at::as_strided_copy_symint(at::arange(first + geometry.span(), at::kLong), geometry.sizes,
                                    geometry.strides, first);
}

Tensor written_into(const Tensor& storage, const Tensor& value, const Geometry& geometry,
                    std::optional<SymInt> offset) {
  if (!storage.is_xla())
    return storage.as_strided_scatter_symint(value, geometry.sizes, geometry.strides, offset);
  const Tensor row = at::view_copy(storage, {-1}).index_put({indices_of(geometry, offset)}, value);
  return at::view_copy(row, storage.sizes());
}

// The storage of a tensor with `geometry`, from position `first` on, as one row.
Tensor laid_into(const Tensor& row, const Tensor& value, const Geometry& geometry,
                 const SymInt& first) {
  if (geometry.is_empty()) return row;
  return written_into(row, value, geometry, geometry.offset - first);
}

Tensor read_from(const Tensor& storage, const Geometry& geometry, std::optional<SymInt> offset,
                 bool reapply) {
  if (storage.is_xla() && !geometry.is_empty())
    return at::view_copy(storage, {-1}).index({indices_of(geometry, offset)});
  return reapply ? storage.as_strided_symint(geometry.sizes, geometry.strides, offset)
                 : at::as_strided_copy_symint(storage, geometry.sizes, geometry.strides, offset);
}

Tensor as_row(const Tensor& value, const Geometry& geometry) {
  return laid_into(value.new_zeros_symint(geometry.span()), value, geometry, geometry.offset);
}

// Where `view` starts in the storage of `value`, which has the strides of `base`.
// A traced graph should not depend on the offset of its input, which has no guard.
std::optional<SymInt> offset_in(const Tensor& value, const Geometry& base, const Geometry& view) {
  if (view.is_empty() || known_equal(view.offset, base.offset)) return std::nullopt;
  return value.sym_storage_offset() + view.offset - base.offset;
}

// The inverse of any view without repeats, from its geometry alone. The derivative
// of as_strided_scatter is wrong for its base, so this is not for transformed values.
Tensor scattered_by_strides(const Step& step, const Tensor& base, const Tensor& view) {
  const Geometry &before = step.before, &after = step.after;
  if (after.is_empty()) return base;
  // On fake tensors, as_strided_scatter is right only for a base that fills its storage.
  const bool may_be_fake = base.key_set().has(DispatchKey::Python);
  if (before.has_strides_of(base) && !has_bits(base) &&
      (!may_be_fake || (before.is_dense() && known_equal(base.sym_storage_offset(), 0)))) {
    return written_into(base, view, after, offset_in(base, before, after));
  }
  const Tensor row = laid_into(as_row(base, before), view, after, before.offset);
  return read_from(row, before, 0, step.reapply);
}

// A view that addresses the storage of its base, as as_strided does.
class StorageStep final : public Step {
 public:
  // Set where the base is wider than the input, which alone is written back.
  std::optional<Geometry> writable;
  Tensor take(const Tensor& base) override {
    const bool is_addressable = reapply || !has_bits(base);
    if (!is_addressable || !before.describes(base)) check_within(before, "read");
    const Tensor seen = hides_gradient && base.requires_grad() ? detached(base, reapply) : base;
    if (is_addressable && before.has_strides_of(seen))
      return read_from(seen, after, offset_in(seen, before, after), reapply);
    return read_from(as_row(seen, before), after,
                     after.is_empty() ? 0 : after.offset - before.offset, reapply);
  }

  Tensor put(const Tensor& base, const Tensor& view) override {
    return scattered_by_strides(*this, base, view);
  }

  void check_writable() const override { check_within(writable.value_or(before), "write to"); }

  bool repeats() const override { return may_repeat(after); }

  bool needs_positions(const Tensor& base, const Tensor& view) const override {
    return repeats() || is_transformed(base) || is_transformed(view);
  }

 private:
  void check_within(const Geometry& known, const char* action) const {
    TORCH_CHECK_NOT_IMPLEMENTED(
        known.symbolic() || after.symbolic() || covers(known, after), "functionalization cannot ",
        action,
        " an aten::as_strided or aten::resize_ view that reaches outside "
        "the tensor that it was given. Pass in the tensor that owns the whole storage.");
  }
};

// Whether the first `bytes` of the storage of a caller's tensor can be read.
bool has_storage_for(const Tensor& input, const Geometry& geometry, int64_t bytes) {
  if (!input.defined() || !can_have_strides(input) || has_bits(input) || !geometry.concrete())
    return false;
  const c10::Storage& storage = storage_if_any(input);
  return storage && geometry.describes(input) && storage.sym_nbytes() >= bytes;
}

// The storage of its base as one row that reaches beyond it. The base's other views
// know nothing of the further elements, so those are kept here. They start as those
// around `input`, or as zeros where resize_ adds them.
class RowStep final : public Step {
 public:
  RowStep(const Geometry& base, const SymInt& end, Tensor input, bool grows)
      : input_(std::move(input)), grows_(grows) {
    before = base;
    after = base.moved(end.max(base.offset + base.span()), SymInt(1), 0);
    can_replay = false;
  }

  Tensor take(const Tensor& base) override {
    if (!row_.defined()) row_ = first_row(base);
    return may_repeat(before) && base.is_same(input_) ? row_ : laid_into(row_, base, before, 0);
  }

  Tensor put(const Tensor& base, const Tensor& view) override {
    row_ = laid_out_like_new(view);
    return before.is_empty() ? base : read_from(row_, before, before.offset, reapply);
  }

  bool only_selects() const override { return false; }
  bool adds_elements() const override { return grows_; }

  std::shared_ptr<void> claim;  // on the elements around the input

 private:
  Tensor first_row(const Tensor& base) const {
    if (!input_.defined()) return base.new_zeros_symint(after.sizes);
    const SymInt length = after.sizes[0],
                 there = length.min(storage_if_any(input_).sym_nbytes() / input_.element_size());
    const Tensor row = read_from(input_, after.moved(there, SymInt(1), 0), 0, reapply);
    return there == length ? row : at::constant_pad_nd_symint(row, {0, length - there});
  }

  Tensor input_;
  bool grows_;
  Tensor row_;
};

// Between the values that a tensor shows and those in its storage.
Tensor flipped(const Tensor& value, const Geometry& geometry) {
  const Tensor signed_value = geometry.neg ? value.neg() : value;
  return geometry.conj ? at::_conj_physical(signed_value) : signed_value;
}

Tensor as_dtype(const Tensor& value, c10::ScalarType dtype, bool reapply) {
  if (value.scalar_type() == dtype) return value;
  return reapply ? value.view(dtype) : at::view_copy(value, dtype);
}

// The storage of a dense base as one row, read with another dtype or other bits.
class RecastStep final : public Step {
 public:
  RecastStep(const Geometry& base, const Geometry& like) {
    const auto [first, end] = bytes_of(base);
    const auto itemsize = static_cast<int64_t>(c10::elementSize(like.dtype));
    const int64_t offset = (first + itemsize - 1) / itemsize;
    before = base;
    after = like.moved(SymInt(std::max<int64_t>(end / itemsize - offset, 0)), SymInt(1), offset);
  }

  Tensor take(const Tensor& base) override {
    TORCH_CHECK_NOT_IMPLEMENTED(
        before.dtype == after.dtype || !base.requires_grad(),
        "functionalization cannot differentiate aten::as_strided where it leaves a view of "
        "another dtype. Call it on the base, and change the dtype afterwards.");
    const auto [first, end] = shared_range();
    return flipped(as_dtype(at::slice_copy(stored_row(base), 0, first, end), after.dtype, reapply),
                   after);
  }

  Tensor put(const Tensor& base, const Tensor& view) override {
    const auto [first, end] = shared_range();
    const Tensor part = as_dtype(contiguous_copy(flipped(view, after)), before.dtype, reapply);
    const Tensor row = stored_row(base).slice_scatter(part, 0, first, end);
    return read_from(flipped(row, before), before, 0, reapply);
  }

  bool only_selects() const override { return false; }

 private:
  Tensor stored_row(const Tensor& base) const { return flipped(as_row(base, before), before); }

  // The part of the base's row that whole elements of the view lie in.
  std::pair<int64_t, int64_t> shared_range() const {
    const auto [first, end] = bytes_of(after);
    const auto itemsize = static_cast<int64_t>(c10::elementSize(before.dtype));
    return {first / itemsize - first_of(before), end / itemsize - first_of(before)};
  }
};

}  // namespace
}  // namespace GENERATED::detail

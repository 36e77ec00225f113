// The links of a chain of views. Each can take its view of a base, and put a
// changed view back.
#pragma once

#include <ATen/WrapDimUtils.h>
#include <ATen/ops/as_strided_copy.h>
#include <ATen/ops/permute_copy.h>
#include <ATen/ops/select_copy.h>
#include <ATen/ops/slice_copy.h>

#include "values.h"

namespace GENERATED::detail {
namespace {

using at::functionalization::ViewMeta;
using Link = std::shared_ptr<ViewMeta>;
using Chain = std::vector<Link>;
using WeakImpl = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// Chains may also hold PyTorch's links and those of other generated libraries.
class Step : public ViewMeta {
 public:
  // AOTAutograd caches no graph whose views it would have to replay from links
  // that it cannot pickle. It replays none that claim symbolic inputs.
  Step() : ViewMeta(/*has_symbolic_inputs=*/true) {}

  // Eager's geometry of the base and of the view. Unless the step is `located`,
  // `after` is only that of the value.
  Geometry before;
  Geometry after;
  bool located = true;

  bool reapply = reapplies_views();
  bool can_replay = true;  // on real tensors, after tracing
  bool keeps_layout = false;
  std::optional<WeakImpl> root;  // on the first step: the tensor that it was taken of

  Tensor forward(const Tensor& base) final {
    const c10::AutoGradMode guard(grad_mode_.value_or(c10::GradMode::is_enabled()));
    const Tensor view = take(base);
    return keeps_layout ? restrided(view, after) : view;
  }

  Tensor reverse(const Tensor& base, const Tensor& view) final {
    check_writable();
    if (!needs_positions(base, view)) return put(base, view);
    return stored_at(base, take(positions_in(base)), view, repeats(), reapply);
  }

  Tensor positions_in(const Tensor& base) const {
    return reshaped(counting(base.sym_numel(), base.device()), base.sym_sizes(), reapply);
  }

  virtual Tensor take(const Tensor& base) = 0;
  virtual Tensor put(const Tensor& base, const Tensor& view) = 0;
  virtual void check_writable() const {}

  // Whether the view may hold an element of its base more than once.
  virtual bool repeats() const { return false; }

  // Whether `put` would be wrong, so that a write must say which elements it reached.
  virtual bool needs_positions(const Tensor& /*base*/, const Tensor& /*view*/) const {
    return repeats();
  }

  // Whether it only chooses among the elements of its base.
  virtual bool only_selects() const { return before.strided && before.reads_like(after); }

  virtual bool hides_gradient() const { return false; }

 private:
  // A view is replayed whenever it is next used, perhaps under no_grad.
  std::optional<bool> grad_mode_ =
      under_transform() ? std::optional(c10::GradMode::is_enabled()) : std::nullopt;
};

Step* as_step(const Link& link) { return dynamic_cast<Step*>(link.get()); }

// One output of a view operator.
class OperatorStep final : public Step {
 public:
  // `arguments` has None in place of the base, which a step must not keep alive.
  OperatorStep(const View& view, Stack arguments) : view_(view), arguments_(std::move(arguments)) {}

  SymInt start = 0;  // of a slice_piece

  // Calls the view, or its copying form, with the base laid out as it needs.
  static Stack outputs(const View& view, Stack arguments, const Geometry& geometry, bool reapply) {
    const bool copies = !reapply || view.copy_only;
    Tensor& base = arguments[view.base].toTensor();
    if (!geometry.describes(base)) base = laid_out(view, base, geometry, copies);
    call_boxed(operator_named(copies ? view.copy : view.view), arguments);
    return arguments;
  }

  Tensor take(const Tensor& base) override {
    if (view_.inverse == Inverse::select_piece) {
      return reapply ? base.select(dim(), out_index) : at::select_copy(base, dim(), out_index);
    }
    if (view_.inverse == Inverse::slice_piece && !start.is_symbolic() && !end().is_symbolic()) {
      return reapply ? base.slice_symint(dim(), start, end())
                     : at::slice_copy_symint(base, dim(), start, end());
    }
    Stack arguments = arguments_;
    arguments[view_.base] = before.dtype == after.dtype ? base : without_bits(base);
    const Stack all = outputs(view_, std::move(arguments), before, reapply);
    return on_device_of(base, tensors_in(all).at(out_index));
  }

  Tensor put(const Tensor& base, const Tensor& view) override {
    switch (view_.inverse) {
      case Inverse::scatter:
        return scattered(base, view);
      case Inverse::view:
        return call_with_others(reapply ? view_.inverse_operator : view_.inverse_copy,
                                {before.dtype == after.dtype ? view : for_other_dtype(view)});
      case Inverse::detach:
        return with_history_of(base, view, reapply);
      case Inverse::reshape:
      case Inverse::elements:
        return reshaped(view, base.sym_sizes(), reapply);
      case Inverse::unpermute:
        return unpermuted(view);
      case Inverse::reinterpret:
        return reinterpreted(view, base.scalar_type());
      case Inverse::select_piece:
        return base.select_scatter(view, dim(), out_index);
      case Inverse::slice_piece:
        return base.slice_scatter_symint(view, dim(), start, end());
      default:
        return view;
    }
  }

  void check_writable() const override {
    TORCH_CHECK_NOT_IMPLEMENTED(
        view_.inverse != Inverse::none, "functionalization cannot write through ", view_.view,
        ", which has no inverse. Write to a clone, and build a new tensor from it.");
  }

  bool hides_gradient() const override { return view_.inverse == Inverse::detach; }

  bool repeats() const override {
    if (!view_.may_overlap) return false;
    // A scatter refuses overlap itself, so it is kept unless the overlap is certain.
    if (view_.inverse == Inverse::scatter && !(located && after.concrete())) return false;
    return !located || may_repeat(after);
  }

  bool needs_positions(const Tensor& /*base*/, const Tensor& /*view*/) const override {
    if (view_.inverse != Inverse::elements) return repeats();
    const bool is_reshape = located && before.is_contiguous() && after.is_contiguous() &&
                            known_equal(before.numel(), after.numel());
    return !is_reshape;
  }

 private:
  static Tensor laid_out(const View& view, const Tensor& base, const Geometry& geometry,
                         bool copies) {
    if (view.layout == Layout::strides) return restrided(base, geometry);
    if (view.layout == Layout::any || !is_strided(base)) return base;
    if (view.inverse != Inverse::reshape) return reinterpretable(base);
    const bool fits = copies || geometry.has_strides_of(base) || known_contiguous(base);
    return fits ? base : contiguous_copy(base);
  }

  int64_t dim() const { return arguments_[view_.dim].toInt(); }

  SymInt end() const {
    return start + after.sizes[at::maybe_wrap_dim(dim(), static_cast<int64_t>(after.sizes.size()))];
  }

  Tensor for_other_dtype(const Tensor& view) const {
    const bool widens = c10::elementSize(before.dtype) > c10::elementSize(after.dtype);
    const bool has_last_stride = view.dim() == 0 || known_equal(view.sym_stride(-1), 1);
    const bool narrows = c10::elementSize(before.dtype) < c10::elementSize(after.dtype);
    return widens || (narrows && !has_last_stride && view_.inverse == Inverse::reinterpret)
               ? reinterpretable(view)
               : without_bits(view);
  }

  Tensor call_with_others(const char* name, Stack stack, bool with_output = false) const {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (static_cast<int>(i) != view_.base) stack.push_back(arguments_[i]);
    }
    if (with_output) stack.emplace_back(out_index);
    call_boxed(operator_named(name), stack);
    return std::move(stack[0]).toTensor();
  }

  Tensor scattered(const Tensor& base, const Tensor& view) const {
    const Tensor laid = before.describes(base) ? base : laid_out(view_, base, before, false);
    return call_with_others(view_.inverse_operator, {laid, view}, is_multi_output);
  }

  Tensor unpermuted(const Tensor& view) const {
    const auto order = arguments_[1 - view_.base].toDimVector();
    c10::DimVector back(order.size());
    for (size_t d = 0; d < order.size(); ++d) {
      back[at::maybe_wrap_dim(order[d], view.dim())] = static_cast<int64_t>(d);
    }
    return reapply ? view.permute(back) : at::permute_copy(view, back);
  }

  Tensor reinterpreted(const Tensor& view, c10::ScalarType dtype) const {
    if (view.scalar_type() == dtype) return view;
    const Tensor bytes = for_other_dtype(view);
    return reapply ? bytes.view(dtype) : at::view_copy(bytes, dtype);
  }

  const View& view_;
  Stack arguments_;
};

// The storage of a tensor with `geometry`, from position `first` on, as one row.
Tensor laid_into(const Tensor& row, const Tensor& value, const Geometry& geometry,
                 const SymInt& first) {
  if (geometry.is_empty()) return row;
  return row.as_strided_scatter_symint(value, geometry.sizes, geometry.strides,
                                       geometry.offset - first);
}

Tensor read_from(const Tensor& storage, const Geometry& geometry, std::optional<SymInt> offset,
                 bool reapply) {
  return reapply ? storage.as_strided_symint(geometry.sizes, geometry.strides, offset)
                 : at::as_strided_copy_symint(storage, geometry.sizes, geometry.strides, offset);
}

// A view that addresses the storage of its base, as as_strided does.
class StorageStep final : public Step {
 public:
  Tensor take(const Tensor& base) override {
    if (!before.describes(base)) check_covered("read");
    if (before.has_strides_of(base)) return read_from(base, after, offset_in(base), reapply);
    return read_from(as_row(base), after, shift(), reapply);
  }

  Tensor put(const Tensor& base, const Tensor& view) override {
    if (after.is_empty()) return base;
    if (before.has_strides_of(base)) {
      return base.as_strided_scatter_symint(view, after.sizes, after.strides, offset_in(base));
    }
    return read_from(laid_into(as_row(base), view, after, before.offset), before, 0, reapply);
  }

  void check_writable() const override { check_covered("write to"); }

  bool repeats() const override { return may_repeat(after); }

  // The derivative of as_strided_scatter is wrong for its base.
  bool needs_positions(const Tensor& base, const Tensor& view) const override {
    return repeats() || is_transformed(base) || is_transformed(view);
  }

 private:
  SymInt shift() const { return after.is_empty() ? 0 : after.offset - before.offset; }

  // A traced graph must not depend on the offset of its input, which has no guard.
  std::optional<SymInt> offset_in(const Tensor& base) const {
    if (known_equal(shift(), 0)) return std::nullopt;
    return base.sym_storage_offset() + shift();
  }

  Tensor as_row(const Tensor& base) const {
    return laid_into(base.new_zeros_symint(before.span()), base, before, before.offset);
  }

  void check_covered(const char* action) const {
    TORCH_CHECK_NOT_IMPLEMENTED(
        before.symbolic() || after.symbolic() || covers(before, after), "functionalization cannot ",
        action,
        " an aten::as_strided view that reaches outside "
        "the tensor that it was given. Pass in the tensor that owns the whole storage.");
  }
};

// The storage of its base as one row, grown by resize_. The base's other views
// know nothing of the new elements, so those are kept here.
class GrowthStep final : public Step {
 public:
  Tensor take(const Tensor& base) override {
    if (!row_.defined()) row_ = base.new_zeros_symint(after.sizes);
    return laid_into(row_, base, before, 0);
  }

  Tensor put(const Tensor& base, const Tensor& view) override {
    row_ = plain(view);
    return before.is_empty() ? base : read_from(row_, before, before.offset, reapply);
  }

  bool only_selects() const override { return false; }

 private:
  Tensor row_;
};

}  // namespace
}  // namespace GENERATED::detail

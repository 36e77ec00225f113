// The step of an ordinary view operator, with each kind of inverse.
#pragma once

#include <ATen/WrapDimUtils.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/permute_copy.h>
#include <ATen/ops/select_copy.h>
#include <ATen/ops/squeeze_copy.h>
#include <ATen/ops/unsqueeze_copy.h>

#include "../core/items.h"
#include "bounds.h"
#include "storage_steps.h"

namespace GENERATED::detail {
namespace {

bool are_same_numbers(const IValue& a, const IValue& b) {
  if (a.isList() && b.isList()) {
    const auto in_a = a.toListRef(), in_b = b.toListRef();
    return std::equal(in_a.begin(), in_a.end(), in_b.begin(), in_b.end(), are_same_numbers);
  }
  return (a.isNone() && b.isNone()) || (a.isInt() && b.isInt() && a.toInt() == b.toInt());
}

// One output of a view operator.
class OperatorStep final : public Step {
 public:
  OperatorStep(const View& view, Arguments arguments)
      : view_(view), arguments_(arguments.begin(), arguments.end()) {
    arguments_[view.base] = IValue();  // a step must not keep its base alive
    hides_gradient =
        view.inverse == Inverse::detach || (view.inverse == Inverse::reinterpret && is_of_aten());
  }

  SymInt start = 0;  // of a slice_piece
  bool is_last_piece = false;
  bool by_strides = false;  // taken with as_strided, where the operator could only give a copy

  auto& arguments() { return arguments_; }

  // The view or its copying form.
  const OperatorHandle& called() const {
    if (!reapply || view_.copy_only) return operator_named(view_.copy);
    return operator_named(calls_declared_ ? view_.declared : view_.view);
  }

  // For a base that `geometry` does not describe.
  static void lay_out(const View& view, Tensor& base, const Geometry& geometry, bool reapply) {
    // A compiled function replays a step on real tensors, which have eager's layout.
    if (view.needs == Needs::any || (geometry.symbolic() && !has_symbolic_geometry(base))) return;
    base = laid_out(view, base, geometry, /*copies=*/!reapply || view.copy_only);
  }

  // Whether a call of `view` on the same base would give this very output.
  bool is_call_of(const View& view, c10::ArrayRef<IValue> arguments) const {
    if (&view != &view_ || is_multi_output || !can_replay) return false;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (static_cast<int>(i) != view.base && !are_same_numbers(arguments[i], arguments_[i]))
        return false;
    }
    return has_current_modes();
  }

  Tensor take(const Tensor& base) override {
    if (becomes_complex(base, after)) return as_complex(base);
    if (!reapply && is_recorded_complex(base) && is_of_aten() && !hides_gradient) {
      if (only_flips()) return flipped(base);
      if (only_selects() && view_.inverse != Inverse::reshape)
        return shaper().flat(base).index({take(shaper().positions_in(base))});
    }
    if (view_.inverse == Inverse::select_piece) {
      return reapply ? base.select(dim(), out_index) : at::select_copy(base, dim(), out_index);
    }
    if (view_.inverse == Inverse::slice_piece && !start.is_symbolic() &&
        !end().value_or(0).is_symbolic()) {
      return reapply ? base.slice_symint(dim(), start, end())
                     : at::slice_copy_symint(base, dim(), start, end());
    }
    // The base may be a tensor of positions, which must keep its dtype.
    if (view_.inverse == Inverse::reinterpret && before.dtype == after.dtype)
      return hides_gradient && has_derivatives(base) ? detached(base, reapply) : base;
    if (view_.inverse == Inverse::detach) return detached(base, reapply);
    if (by_strides && before.has_strides_of(base)) {
      std::optional<SymInt> offset;
      if (!known_equal(before.offset, after.offset))
        offset = base.sym_storage_offset() + after.offset - before.offset;
      return base.as_strided_symint(after.sizes, after.strides, offset);
    }
    std::for_each(arguments_.begin(), arguments_.end(), assert_if_fixed);
    Stack arguments(arguments_.begin(), arguments_.end());
    Tensor seen = before.dtype == after.dtype ? base : without_bits(base);
    if (!before.describes(seen)) lay_out(view_, seen, before, reapply);
    arguments[view_.base] = std::move(seen);
    call_boxed(called(), arguments);
    return on_device_of(base, tensors_in(arguments).at(out_index));
  }

  Tensor put(const Tensor& base, const Tensor& view) override {
    switch (view_.inverse) {
      case Inverse::scatter:
        return scattered(base, view);
      case Inverse::view:
        if (becomes_complex(view, before)) return as_complex(view);
        if (!reapply && is_recorded_complex(view) && is_of_aten() && only_flips())
          return flipped(view);
        return call_with_others(reapply ? view_.inverse_operator : view_.inverse_copy,
                                {before.dtype == after.dtype ? view : for_other_dtype(view)});
      case Inverse::elements:
        if (!keeps_order()) return scattered_by_strides(*this, base, view);
        return shaper().shaped_like(base, view);
      case Inverse::reshape:
        if (is_squeezing()) return squeezed_back(view);
        return needs_base() ? shaper().shaped_like(base, view)
                            : reshaped(view, before.sizes, reapply);
      case Inverse::unpermute:
        return unpermuted(view);
      case Inverse::reinterpret:
        return reinterpreted(view, base.scalar_type());
      case Inverse::select_piece:
        return with_selected(base, view, dim(), out_index);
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

  bool repeats() const override {
    if (!view_.may_overlap) return false;
    // A scatter refuses overlap itself, so it is kept unless the overlap is certain.
    if (view_.inverse == Inverse::scatter && !(located && after.concrete())) return false;
    return !located || may_repeat(after);
  }

  bool needs_positions(const Tensor& base, const Tensor& view) const override {
    if (view_.inverse == Inverse::scatter || view_.inverse == Inverse::select_piece ||
        view_.inverse == Inverse::slice_piece)
      return repeats() ||
             (is_of_aten() && (is_recorded_complex(base) || is_recorded_complex(view)));
    if (view_.inverse != Inverse::elements) return repeats();
    if (keeps_order()) return false;
    return repeats() || sizes_vary || may_repeat(before) || is_transformed(base) ||
           is_transformed(view);
  }

  bool needs_base() const override {
    if (hides_gradient || view_.may_overlap) return true;
    if (view_.inverse == Inverse::reshape) return sizes_vary || !before.concrete();
    return view_.inverse != Inverse::view && view_.inverse != Inverse::unpermute &&
           view_.inverse != Inverse::identity;
  }

 private:
  bool is_of_aten() const {
    return view_.needs != Needs::strides && std::string_view(view_.view).starts_with("aten::");
  }

  // view_as_complex_copy has no derivative.
  bool becomes_complex(const Tensor& value, const Geometry& result) const {
    return !reapply && view_.inverse == Inverse::view && c10::isComplexType(result.dtype) &&
           !value.is_complex() && has_derivatives(value) && is_of_aten();
  }

  static Tensor as_complex(const Tensor& pairs) {
    return at::complex(at::select_copy(pairs, -1, 0), at::select_copy(pairs, -1, 1));
  }

  bool only_flips() const { return before.dtype == after.dtype && !before.reads_like(after); }

  Tensor flipped(const Tensor& value) const {
    return before.conj != after.conj ? at::_conj_physical(value) : value.neg();
  }

  // A reshape that works on any strides adds or drops dimensions of size one.
  bool is_squeezing() const { return view_.needs == Needs::any && before.strided && is_of_aten(); }

  // Its argument, if any, says which. The sizes alone would not, and may vary.
  Tensor squeezed_back(Tensor view) const {
    const auto rank = static_cast<int64_t>(before.sizes.size());
    const IValue dims = arguments_.size() > 1 ? arguments_[1] : IValue();
    if (view.dim() > rank)
      return reapply ? view.squeeze(dims.toInt()) : at::squeeze_copy(view, dims.toInt());
    const auto named = dims.isList()  ? dims.toDimVector()
                       : dims.isInt() ? c10::DimVector{dims.toInt()}
                                      : c10::DimVector();
    const size_t dropped = rank - view.dim();
    for (int64_t d = 0; d < rank && view.dim() < rank; ++d) {
      const bool is_named =
          dims.isNone() || std::any_of(named.begin(), named.end(),
                                       [&](int64_t dim) { return dim == d || dim == d - rank; });
      if (is_named && (named.size() == dropped || TORCH_GUARD_OR_FALSE(before.sizes[d].sym_eq(1))))
        view = reapply ? view.unsqueeze(d) : at::unsqueeze_copy(view, d);
    }
    return view;
  }

  // Whether the view shows all of its base's elements, in the same order.
  bool keeps_order() const {
    if (!located || !known_equal(before.numel(), after.numel())) return false;
    if (before.is_contiguous() && after.is_contiguous()) return true;
    const auto addressing = [](const Geometry& geometry) {
      std::vector<SymInt> numbers;
      for (size_t d = 0; d < geometry.sizes.size(); ++d) {
        if (!known_equal(geometry.sizes[d], 1))
          numbers.insert(numbers.end(), {geometry.sizes[d], geometry.strides[d]});
      }
      return numbers;
    };
    return known_equal(addressing(before), addressing(after));
  }

  static Tensor laid_out(const View& view, const Tensor& base, const Geometry& geometry,
                         bool copies) {
    if (view.needs == Needs::strides) return restrided(base, geometry);
    if (!is_strided(base)) return base;
    if (view.inverse != Inverse::reshape) {
      return geometry.is_empty() ? base.new_empty_strided_symint(geometry.sizes, geometry.strides)
                                 : reinterpretable(base);
    }
    const bool fits = copies || geometry.has_strides_of(base) || known_contiguous(base);
    return fits ? base : contiguous_copy(base);
  }

  int64_t dim() const { return arguments_[view_.dim].toInt(); }

  std::optional<SymInt> end() const {
    if (sizes_vary && is_last_piece) return std::nullopt;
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
    const OperatorHandle& op = operator_named(name);
    const Tensors values = tensors_in(stack);
    if (!sizes_vary && std::any_of(values.begin(), values.end(), is_transformed))
      normalize_bounds(op, stack, /*also_constants=*/true);
    call_boxed(op, stack);
    return std::move(stack[0]).toTensor();
  }

  Tensor scattered(const Tensor& base, const Tensor& view) const {
    if (is_select(operator_named(view_.view)))
      return with_selected(base, view, arguments_[1].toInt(), arguments_[2].toSymInt());
    const bool fits = view_.needs == Needs::any || before.describes(base);
    const Tensor laid = fits ? base : laid_out(view_, base, before, false);
    return call_with_others(view_.inverse_operator, {laid, view}, is_multi_output);
  }

  // Under vmap, the derivative of select_scatter counts the view once for each index.
  Tensor with_selected(const Tensor& base, const Tensor& view, int64_t dim, SymInt index) const {
    if (!is_wrapped_by_transform(base) && !is_wrapped_by_transform(view))
      return base.select_scatter_symint(view, dim, std::move(index));
    dim = at::maybe_wrap_dim(dim, base.dim());
    index = from_the_start(index, base.sym_size(dim));
    const Tensor piece = reapply ? view.unsqueeze(dim) : at::unsqueeze_copy(view, dim);
    return base.slice_scatter_symint(piece, dim, index, index + 1);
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
    return as_dtype(for_other_dtype(view), dtype, reapply);
  }

  const View& view_;
  c10::SmallVector<IValue, 3> arguments_;
  bool calls_declared_ = view_.declared && under_compiler();
};

const auto* const is_commonest = commonest_step = &typeid(OperatorStep);

}  // namespace
}  // namespace GENERATED::detail

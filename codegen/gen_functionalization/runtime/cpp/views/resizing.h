// Giving a tensor other sizes, within its storage or beyond it.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/resize.h>

#include "chains.h"

namespace GENERATED::detail {
namespace {

bool has_no_aliases(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  return chain_of(wrapper).empty() &&
         (storage_if_any(tensor).use_count() == 1 || known_equal(wrapper.value().sym_numel(), 0));
}

// The new elements belong to one chain of views, so no other chain can have them too.
void note_growth(Wrapper& wrapper) {
  Notes* notes = notes_of(storage_of(wrapper), /*create=*/true);
  TORCH_CHECK_NOT_IMPLEMENTED(
      !notes || !std::exchange(notes->has_grown, true) || has_grown(chain_of(wrapper)),
      "functionalization cannot let aten::resize_ grow a storage that has already grown through "
      "another view. Resize only one of them, or clone() one first.");
}

// Points the tensor at other elements of its storage, which grows if it must.
void move_within_storage(const Tensor& tensor, const Geometry& geometry) {
  // Of the storage around an input, only what the input itself comes to hold is written back.
  const bool may_be_input = is_pytorchs(wrapper_of(tensor));
  remember_if_input(tensor);
  NewView new_view = storage_view(tensor, geometry, /*may_grow=*/may_be_input);
  Step& step = *new_view.step;

  const SymInt end = geometry.offset + geometry.span(),
               old_end = step.before.offset + step.before.span();
  const bool fits = step.can_replay ? covers(step.before, geometry) : end <= old_end;
  if (!fits) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !step.hides_gradient || !needs_gradient(root_value(wrapper_of(tensor))),
        "functionalization cannot let aten::resize_ grow a detached alias of a tensor that "
        "requires grad. Resize a clone().");
    note_growth(wrapper_of(tensor));
    const Tensor input = possible_input(storage_of(wrapper_of(tensor)));
    const Geometry own = input.defined() ? Geometry(input) : Geometry();
    const bool has_more = input.defined() && has_surroundings(input, own);
    const bool can_read = has_more && geometry.concrete() && step.located &&
                          geometry.reads_like(own) && (reapplies_views() || !has_bits(input));
    // A view at the end of the storage grows into new memory.
    const auto rest_of_storage = [&] {
      const SymInt length =
          storage_if_any(input).sym_nbytes() / input.element_size() - geometry.offset;
      return own.moved(length.max(0), SymInt(1), geometry.offset);
    };
    const bool reaches_more = has_more && !(can_read && covers(own, rest_of_storage()));
    TORCH_CHECK_NOT_IMPLEMENTED(
        can_read || !reaches_more,
        "functionalization cannot let aten::resize_ reach outside the tensor that it was given, "
        "through this view of it. Pass in the tensor that owns the whole storage, or a clone().");
    auto growth =
        std::make_shared<RowStep>(step.before, end, can_read ? input : Tensor(), /*grows=*/true);
    growth->located = step.located;
    if (reaches_more) {
      const int64_t first = std::min(first_of(geometry), first_of(step.before));
      growth->claim =
          claim_outside(tensor, geometry.moved(end - first, SymInt(1), first), may_be_input);
      if (!may_be_input) static_cast<StorageStep&>(step).writable = step.before;
    }
    step.before = growth->after;
    new_view.lead.push_back(std::move(growth));
  }
  new_view.value = step.forward(base_value(tensor, new_view));
  turn_into_view(tensor, new_view);
}

void resize_to(const Tensor& tensor, c10::SymIntArrayRef sizes,
               std::optional<c10::MemoryFormat> format) {
  if (!format && has_sizes(tensor, sizes)) return;
  const SkipFunctionalize guard;
  const Geometry before = geometry_of(tensor);
  TORCH_CHECK_NOT_IMPLEMENTED(before.strided,
                              "functionalization cannot resize a tensor that is not strided.");
  const Tensor meta = [&] {
    const Unobserved unobserved;
    return at::empty_symint(sizes, at::device(at::kMeta), format);
  }();
  Wrapper& wrapper = wrapper_of(tensor);
  // The caller may hold aliases of an input.
  const bool is_input =
      under_transform() && !before.is_empty() && possible_input(storage_of(wrapper)).defined();
  if (has_no_aliases(tensor) && !is_input && before.is_like_new() &&
      meta.sym_numel() > before.numel()) {
    start_afresh(wrapper, at::resize_symint(laid_out_like_new(synced(tensor)), sizes, format));
    mark_metadata_changed(wrapper);
  } else {
    move_within_storage(tensor, before.moved(sizes, meta.sym_strides(), before.offset));
  }
}

// Resizes an out= tensor for `value`, which is about to replace all its elements.
// It gets the order of dimensions that eager's `result` has.
void resize_for(const Tensor& tensor, const Tensor& value, const Geometry& result) {
  Wrapper& wrapper = wrapper_of(tensor);
  if (!is_strided(value) || (under_compiler() && chain_of(wrapper).empty())) {
    wrapper.replace_(value, /*from_lazy_regenerate=*/true);
    present(wrapper, Geometry(value));
  } else if (has_no_aliases(tensor) &&
             (value.sym_numel() >= tensor.sym_numel() || geometry_of(tensor).is_like_new())) {
    start_afresh(wrapper, value);
    present(wrapper, result);
  } else {
    const Geometry before = geometry_of(tensor);
    if (!result.is_dense()) return resize_to(tensor, result.sizes, std::nullopt);
    move_within_storage(tensor, before.moved(result.sizes, result.strides, before.offset));
  }
}

}  // namespace
}  // namespace GENERATED::detail

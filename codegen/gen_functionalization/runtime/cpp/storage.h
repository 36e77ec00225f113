// The kernels of operators that act on storage itself.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/resize.h>

#include "views.h"

namespace GENERATED {
namespace detail {
namespace {

bool has_no_aliases(Wrapper& wrapper) {
  return chain_of(wrapper).empty() &&
         (wrapper.unsafe_storage().use_count() == 1 || known_equal(wrapper.value().sym_numel(), 0));
}

bool has_sizes(const Tensor& tensor, c10::SymIntArrayRef sizes) {
  const auto own = tensor.sym_sizes();
  return std::equal(own.begin(), own.end(), sizes.begin(), sizes.end(),
                    [](const SymInt& a, const SymInt& b) {
                      return known_equal(a, b) || TORCH_GUARD_OR_FALSE(a.sym_eq(b));
                    });
}

// The new elements belong to one chain of views, so no other chain can have them too.
void note_growth(Wrapper& wrapper) {
  Notes* notes = notes_of(storage_of(wrapper), /*create=*/true);
  TORCH_CHECK_NOT_IMPLEMENTED(
      !notes || !std::exchange(notes->has_grown, true) || has_grown(chain_of(wrapper)),
      "functionalization cannot let aten::resize_ grow a storage that has already grown through "
      "another "
      "view. Resize only one of them, or clone() one first.");
}

// Points the tensor at other elements of its storage, which grows if it must.
void move_within_storage(const Tensor& tensor, const Geometry& geometry) {
  // Of the storage around an input, only what the input itself comes to hold is written back.
  const bool may_be_input = is_pytorchs(wrapper_of(tensor));
  Planned planned = storage_view(tensor, geometry, /*may_grow=*/may_be_input);
  Step& step = *planned.step;

  const SymInt end = geometry.offset + geometry.span(),
               old_end = step.before.offset + step.before.span();
  const bool fits = step.can_replay ? covers(step.before, geometry) : end <= old_end;
  if (!fits) {
    note_growth(wrapper_of(tensor));
    const bool is_of_root = planned.kept == 0 && planned.lead.empty();
    const Tensor input = is_of_root ? possible_input(storage_of(wrapper_of(tensor))) : Tensor();
    auto growth = std::make_shared<RowStep>(step.before, end, input, /*grows=*/true);
    growth->located = step.located;
    step.before = growth->after;
    planned.lead.push_back(std::move(growth));
  }
  planned.value = step.forward(base_value(tensor, planned));
  turn_into_view(tensor, planned);
}

void resize_to(const Tensor& tensor, c10::SymIntArrayRef sizes,
               std::optional<c10::MemoryFormat> format) {
  if (!format && has_sizes(tensor, sizes)) return;
  const BelowThePass guard;
  const Geometry before = geometry_of(tensor);
  TORCH_CHECK_NOT_IMPLEMENTED(before.strided,
                              "functionalization cannot resize a tensor that is not strided.");
  const Tensor ghost = [&] {
    const Unobserved unobserved;
    return at::empty_symint(sizes, at::device(at::kMeta), format);
  }();
  Wrapper& wrapper = wrapper_of(tensor);
  if (has_no_aliases(wrapper) && before.is_plain() && ghost.sym_numel() > before.numel()) {
    start_afresh(wrapper, at::resize_symint(plain(synced(tensor)), sizes, format));
    metadata_changed(wrapper) = true;
  } else {
    move_within_storage(tensor, before.moved(sizes, ghost.sym_strides(), before.offset));
  }
}

// Resizes an out= tensor for `value`, which is about to replace all its elements.
// It gets the order of dimensions that eager's `result` has.
void resize_for(const Tensor& tensor, const Tensor& value, const Geometry& result) {
  Wrapper& wrapper = wrapper_of(tensor);
  if (!is_strided(value) || (under_compiler() && chain_of(wrapper).empty())) {
    wrapper.replace_(value, /*from_lazy_regenerate=*/true);
    present(wrapper, Geometry(value));
  } else if (has_no_aliases(wrapper) && value.sym_numel() >= tensor.sym_numel()) {
    start_afresh(wrapper, value);
    present(wrapper, result);
  } else {
    const Geometry before = geometry_of(tensor);
    if (!result.is_dense()) return resize_to(tensor, result.sizes, std::nullopt);
    move_within_storage(tensor, before.moved(result.sizes, result.strides, before.offset));
  }
}

// The first argument, unless it is not the pass's: the call is then made as it is.
std::optional<Tensor> functional_self(Frame& frame) {
  Tensor self = frame[0].toTensor();
  if (is_functional(self)) return self;
  call_on_values(frame, /*wraps_results=*/false);
  return std::nullopt;
}

// PyTorch forbids writes to the storage that set_ leaves. Only a compiler needs that.
void take_storage_of(const Tensor& tensor, const Tensor& source) {
  Wrapper& wrapper = wrapper_of(tensor);
  const Geometry geometry = geometry_of(source);
  synced(source);
  remember_if_input(tensor);
  const c10::Storage old = wrapper.unsafe_storage();
  SharedStorage& left = storage_of(wrapper);
  const bool was_frozen = is_frozen(left);
  wrapper.set__impl(&wrapper_of(source));
  if (!under_compiler() || &left == &storage_of(wrapper)) is_frozen(left) = was_frozen;
  present(wrapper, geometry);
}

std::optional<c10::MemoryFormat> format_in(const IValue& argument) {
  return argument.isNone() ? std::nullopt : std::optional(argument.toMemoryFormat());
}

}  // namespace
}  // namespace detail

void Call::resize() {
  using namespace detail;
  const auto self = functional_self(frame_);
  if (!self) return;
  resize_to(*self, frame_[1].toSymIntVector(), format_in(frame_[2]));
  frame_.give(IValue(*self));
}

void Call::resize_as() {
  using namespace detail;
  const auto self = functional_self(frame_);
  if (!self) return;
  const Tensor& other = frame_[1].toTensor();
  auto format = format_in(frame_[2]);
  if (format == c10::MemoryFormat::Preserve) format = other.suggest_memory_format();
  resize_to(*self, other.sym_sizes().vec(), format);
  frame_.give(IValue(*self));
}

void Call::set_empty() {
  using namespace detail;
  const Tensor self = frame_[0].toTensor();
  const BelowThePass guard;
  take_storage_of(self, wrapped(wrapper_of(self).value().new_empty({0})));
  frame_.give(IValue(self));
}

void Call::set_tensor() {
  using namespace detail;
  const Tensor self = frame_[0].toTensor(), source = frame_[1].toTensor();
  TORCH_CHECK_NOT_IMPLEMENTED(
      is_functional(self) && is_functional(source), frame_.op.operator_name(),
      " cannot share storage between a functional tensor and another. Pass both in as inputs.");
  TORCH_CHECK(self.dtype() == source.dtype(), "Could not set tensor of type ", source.dtype(),
              " to a tensor of type ", self.dtype());
  if (!self.is_same(source)) take_storage_of(self, source);
  frame_.give(IValue(self));
}

void Call::set_storage() {
  using namespace detail;
  const Tensor self = frame_[0].toTensor();
  const c10::Storage storage = frame_[1].toStorage();
  auto* shared = dynamic_cast<SharedStorage*>(storage.unsafeGetStorageImpl());
  const BelowThePass guard;
  if (shared == nullptr) {
    // Memory from outside the pass: its elements are adopted, but later writes stay inside.
    Stack stack = values_of(frame_.arguments());
    call_boxed(*find_operator("aten::set." + frame_.op.operator_name().overload_name), stack);
    take_storage_of(self, wrapped(stack[0].toTensor()));
    return frame_.give(IValue(self));
  }
  shared->apply_updates();
  TORCH_CHECK_NOT_IMPLEMENTED(
      shared->base().dtype() == self.dtype() && Geometry(shared->base()).is_plain(),
      frame_.op.operator_name(),
      " cannot take the storage of a functional tensor that has another "
      "dtype or is not contiguous. Use set_(tensor) with a view of it.");
  const Tensor root = wrapped(shared->base());
  wrapper_of(root).set_storage_keep_dtype(storage);
  mark_up_to_date(wrapper_of(root));
  take_storage_of(self, root);

  const bool is_whole = frame_.count == 2;
  const std::vector<SymInt> sizes =
      is_whole ? std::vector{root.sym_numel()} : frame_[3].toSymIntVector();
  std::vector<SymInt> strides = is_whole ? std::vector<SymInt>() : frame_[4].toSymIntVector();
  if (strides.empty()) {
    const Unobserved unobserved;
    strides = at::empty_symint(sizes, at::device(at::kMeta)).sym_strides().vec();
  }
  move_within_storage(self,
                      Geometry(root).moved(sizes, strides, is_whole ? 0 : frame_[2].toSymInt()));
  frame_.give(IValue(self));
}

void Call::storage_copy() {
  using namespace detail;
  const Tensor self = frame_[0].toTensor();
  if (value_has_eager_storage(self)) return pass_through();
  const BelowThePass guard;
  const Planned planned =
      storage_view(self, addressed_by(frame_.op, frame_.arguments(), geometry_of(self)));
  planned.step->reapply = false;
  frame_.give(IValue(wrapped(planned.step->forward(base_value(self, planned)))));
}

void Call::storage_scatter() {
  using namespace detail;
  const Tensor self = frame_[0].toTensor();
  if (value_has_eager_storage(self)) return pass_through();
  const BelowThePass guard;
  const Geometry geometry = geometry_of(self);
  const Planned written = storage_view(self, addressed_by(frame_.op, frame_.arguments(), geometry));
  Tensor anchor = base_value(self, written);
  anchor = written.step->reverse(anchor, current(frame_[1].toTensor()));
  StorageStep read;
  read.before = written.step->before;
  read.after = geometry;
  read.reapply = false;
  const Tensor result = wrapped(read.forward(anchor));
  if (!may_repeat(geometry)) present(wrapper_of(result), geometry);
  frame_.give(IValue(result));
}

void Call::layout_query() {
  using namespace detail;
  const std::vector<Tensor> tensors = tensors_in(frame_.arguments());
  if (under_compiler() || (tensors.size() == 1 && value_has_eager_storage(tensors[0])))
    return pass_through();
  // These kernels read no element, so they can be given the wrappers themselves.
  const DispatchKey general = DispatchKey::CompositeExplicitAutograd;
  const DispatchKey key = frame_.op.hasKernelForDispatchKey(general) ? general : DispatchKey::CPU;
  if (!frame_.op.hasKernelForDispatchKey(key)) return pass_through();
  frame_.op.callBoxedForDispatchKey(key, frame_.stack);
}

}  // namespace GENERATED

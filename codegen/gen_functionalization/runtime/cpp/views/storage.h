// The kernels of operators that act on storage itself.
#pragma once

#include "calls.h"
#include "resizing.h"

namespace GENERATED {
namespace detail {
namespace {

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
  remember_chain(tensor);
  join_storage(wrapper, wrapper_of(source), /*freezes=*/under_compiler());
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
  const SkipFunctionalize guard;
  const Tensor empty = wrapped(wrapper_of(self).value().new_empty({0}));
  note_result(wrapper_of(empty));
  take_storage_of(self, empty);
  frame_.give(IValue(self));
}

void Call::set_tensor() {
  using namespace detail;
  const Tensor self = frame_[0].toTensor();
  Tensor source = frame_[1].toTensor();
  TORCH_CHECK_NOT_IMPLEMENTED(
      is_functional(self) && is_functional(source), frame_.op.operator_name(),
      " cannot share storage between a functional tensor and another. Pass both in as inputs.");
  TORCH_CHECK(self.dtype() == source.dtype(), "Could not set tensor of type ", source.dtype(),
              " to a tensor of type ", self.dtype());
  // The conj and neg bits stay with the tensor.
  if (self.is_conj() != source.is_conj()) source = source._conj();
  if (self.is_neg() != source.is_neg()) source = source._neg_view();
  if (!self.is_same(source)) take_storage_of(self, source);
  frame_.give(IValue(self));
}

void Call::set_storage() {
  using namespace detail;
  const Tensor self = frame_[0].toTensor();
  const c10::Storage storage = frame_[1].toStorage();
  SharedStorage* shared = as_shared(storage);
  const SkipFunctionalize guard;
  if (shared == nullptr) {
    // Memory from outside the pass: its elements are adopted, but later writes stay inside.
    Stack stack = values_of(frame_.arguments());
    c10::OperatorName functional = frame_.op.operator_name();
    functional.name.pop_back();  // its underscore
    call_boxed(find_operator(c10::toString(functional)).value(), stack);
    const Tensor adopted = wrapped(stack[0].toTensor());
    note_result(wrapper_of(adopted));
    take_storage_of(self, adopted);
    return frame_.give(IValue(self));
  }
  shared->apply_updates();
  TORCH_CHECK_NOT_IMPLEMENTED(
      shared->base().dtype() == self.dtype() && Geometry(shared->base()).is_like_new(),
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
  const SkipFunctionalize guard;
  const NewView new_view =
      storage_view(self, addressed_by(frame_.op, frame_.arguments(), geometry_of(self)));
  new_view.step->reapply = false;
  frame_.give(IValue(wrapped(new_view.step->forward(base_value(self, new_view)))));
}

void Call::storage_scatter() {
  using namespace detail;
  const Tensor self = frame_[0].toTensor();
  if (value_has_eager_storage(self)) return pass_through();
  const SkipFunctionalize guard;
  const Geometry geometry = geometry_of(self);
  const NewView written = storage_view(self, addressed_by(frame_.op, frame_.arguments(), geometry));
  Tensor ancestor = base_value(self, written);
  ancestor = written.step->reverse(ancestor, current(frame_[1].toTensor()));
  StorageStep read;
  read.before = written.step->before;
  read.after = geometry;
  read.reapply = false;
  const Tensor result = wrapped(read.forward(ancestor));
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

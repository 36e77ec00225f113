// All that the runtime knows of the inside of PyTorch's FunctionalTensorWrapper.
#pragma once

#include "steps.h"

namespace GENERATED::detail {
namespace {

using Wrapper = at::FunctionalTensorWrapper;
using SharedStorage = at::functionalization::FunctionalStorageImpl;

// The wrapper's methods replay views when that is not needed, and forget eager's
// strides. An explicit instantiation may name a private member, so the compiler
// checks each of these against the installed headers.
#define EXPOSE_FIELD(Owner, field, Type, accessor)                \
  Type& accessor(Owner& owner);                                   \
  template <Type Owner::* member>                                 \
  struct Expose_##accessor {                                      \
    friend Type& accessor(Owner& owner) { return owner.*member; } \
  };                                                              \
  template struct Expose_##accessor<&Owner::field>

using Updates = std::vector<SharedStorage::Update>;
EXPOSE_FIELD(Wrapper, value_, Tensor, value_of);
EXPOSE_FIELD(Wrapper, view_metas_, Chain, chain_of);
EXPOSE_FIELD(Wrapper, generation_, size_t, generation_of);
EXPOSE_FIELD(Wrapper, has_metadata_mutation_, bool, metadata_changed);

EXPOSE_FIELD(SharedStorage, updates_, Updates, pending_updates);
EXPOSE_FIELD(SharedStorage, frozen_, bool, is_frozen);
#undef EXPOSE_FIELD

// Whether every in-place view is served by this library. PyTorch's own kernels
// for them would leave a wrapper's own sizes and strides stale.
bool serves_in_place_views = false;

Wrapper& wrapper_of(const Tensor& tensor) {
  return *static_cast<Wrapper*>(tensor.unsafeGetTensorImpl());
}

// Inputs, results and `.data` have PyTorch's own class, and views one derived from it.
bool is_pytorchs(const Wrapper& wrapper) { return typeid(wrapper) == typeid(Wrapper); }

SharedStorage& storage_of(const Wrapper& wrapper) {
  return *static_cast<SharedStorage*>(wrapper.unsafe_storage().unsafeGetStorageImpl());
}

// What PyTorch's storage does not record. It has no memory, so the context of its
// data pointer is free.
struct Notes {
  Tensor input;
  std::optional<Geometry> root;  // eager's, once the value of the root has had another
  bool has_grown = false;
};

void delete_notes(void* notes) { delete static_cast<Notes*>(notes); }

// Null if there are none, or if they are another library's.
Notes* notes_of(SharedStorage& storage, bool create = false) {
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  if (create && pointer.get_context() == nullptr) {
    pointer = c10::DataPtr(nullptr, new Notes, delete_notes, pointer.device());
  }
  return pointer.cast_context<Notes>(delete_notes);
}

// The caller's tensor that the storage began as, if any. Only the caller's tensors
// have a Python object, unless a tracer has seen the others.
Tensor possible_input(SharedStorage& storage) {
  if (storage.generation() == 0)
    return is_known_to_python(storage.base()) ? storage.base() : Tensor();
  const Notes* notes = notes_of(storage);
  return notes ? notes->input : Tensor();
}

bool share_storage(const Tensor& a, const Tensor& b) {
  const auto* storage = a.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  return storage != nullptr &&
         storage == b.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

Step* last_step(Wrapper& wrapper) {
  const Chain& chain = chain_of(wrapper);
  Step* step = chain.empty() ? nullptr : as_step(chain.back());
  // Another library's out= kernel may have resized the tensor.
  return step && step->after.strided && known_equal(step->after.sizes, wrapper.value().sym_sizes())
             ? step
             : nullptr;
}

// A view that reports eager's strides and offset, whatever its value has.
class ViewWrapper final : public Wrapper {
 public:
  using Wrapper::Wrapper;

  c10::IntArrayRef sizes_custom() const override {
    return lasting(value().sizes(), sizes_and_strides_.sizes_arrayref());
  }
  c10::SymIntArrayRef sym_sizes_custom() const override {
    return is_symbolic_now() ? value().sym_sizes()
                             : c10::fromIntArrayRefKnownNonNegative(sizes_custom());
  }
  c10::IntArrayRef strides_custom() const override {
    return lasting(stand_in().strides(), sizes_and_strides_.strides_arrayref());
  }
  c10::SymIntArrayRef sym_strides_custom() const override {
    // A view of fixed size has symbolic strides in eager, although its copy has none.
    return is_symbolic_now() || stand_in().has_symbolic_sizes_strides()
               ? stand_in().sym_strides()
               : c10::fromIntArrayRefKnownNonNegative(strides_custom());
  }
  int64_t storage_offset_custom() const override { return stand_in().storage_offset(); }
  SymInt sym_storage_offset_custom() const override { return stand_in().sym_storage_offset(); }
  c10::SymBool sym_is_contiguous_custom(c10::MemoryFormat format) const override {
    return stand_in().sym_is_contiguous(format);
  }
  bool is_strides_like_custom(c10::MemoryFormat format) const override {
    return stand_in().is_strides_like(format);
  }
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override {
    return stand_in().sym_is_non_overlapping_and_dense();
  }

  void forget_ghost() { ghost_.reset(); }

 private:
  // A caller may hold the numbers while a later read replaces the value.
  static c10::IntArrayRef lasting(c10::IntArrayRef numbers, c10::IntArrayRef own) {
    return numbers == own ? own : numbers;
  }

  bool is_symbolic_now() const {
    return has_symbolic_sizes_strides_ ||
           value().unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  }

  const c10::TensorImpl& stand_in() const {
    const Step* step = last_step(const_cast<ViewWrapper&>(*this));
    if (step == nullptr || step->after.describes(value())) return *value().unsafeGetTensorImpl();
    if (!ghost_.defined()) ghost_ = step->after.ghost();
    return *ghost_.unsafeGetTensorImpl();
  }

  mutable Tensor ghost_;
};

// Eager's geometry of the tensor, or null if it is what the tensor reports.
const Geometry* recorded_geometry(const Tensor& tensor) {
  if (!is_functional(tensor)) return nullptr;
  Wrapper& wrapper = wrapper_of(tensor);
  if (const Step* step = last_step(wrapper)) return &step->after;
  const Notes* notes = chain_of(wrapper).empty() ? notes_of(storage_of(wrapper)) : nullptr;
  const bool is_noted = notes && notes->root && known_equal(notes->root->sizes, tensor.sym_sizes());
  return is_noted ? &*notes->root : nullptr;
}

Geometry geometry_of(const Tensor& tensor) {
  const Geometry* recorded = recorded_geometry(tensor);
  return recorded ? *recorded : Geometry(tensor);
}

void note_root(SharedStorage& storage, const Geometry& geometry) {
  if (Notes* notes = notes_of(storage, /*create=*/true)) notes->root = geometry;
}

// Whether geometry_of(tensor) can be compared with that of the tensor's aliases.
bool is_located(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  if (chain_of(wrapper).empty()) return true;
  const Step* step = last_step(wrapper);
  return step ? step->located : reapplies_views();
}

// Makes the wrapper report `geometry`. PyTorch's class does so from its own fields,
// until PyTorch next brings it up to date.
void present(Wrapper& wrapper, const Geometry& geometry) {
  if (!geometry.strided) return;
  if (chain_of(wrapper).empty() && !geometry.describes(wrapper.value()))
    note_root(storage_of(wrapper), geometry);
  wrapper.set_sizes_and_strides(geometry.sizes, geometry.strides, geometry.offset);
  bool uses_own_fields = serves_in_place_views && !geometry.describes(wrapper.value());
  if (auto* view = dynamic_cast<ViewWrapper*>(&wrapper)) {
    view->forget_ghost();
    uses_own_fields = uses_own_fields && chain_of(wrapper).empty();
  }
  using Policy = c10::TensorImpl::SizesStridesPolicy;
  wrapper.set_custom_sizes_strides(uses_own_fields ? Policy::Default : Policy::CustomSizes);
}

Tensor replayed(Tensor value, c10::ArrayRef<Link> chain) {
  for (const Link& link : chain) value = link->forward(value);
  return value;
}

// Applies the pending writes, and returns the value that all views are taken of.
const Tensor& root_value(Wrapper& wrapper) {
  SharedStorage& storage = storage_of(wrapper);
  if (!pending_updates(storage).empty()) storage.apply_updates();
  return storage.base();
}

void mark_up_to_date(Wrapper& wrapper) {
  generation_of(wrapper) = storage_of(wrapper).generation();
}

// The value of the tensor as a view of the latest root.
const Tensor& synced(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  if (generation_of(wrapper) != storage_of(wrapper).generation()) {
    const BelowThePass guard;
    const Geometry geometry = geometry_of(tensor);
    value_of(wrapper) = replayed(root_value(wrapper), chain_of(wrapper));
    mark_up_to_date(wrapper);
    if (!is_strided(wrapper.value()) || !known_equal(geometry.sizes, wrapper.value().sym_sizes())) {
      present(wrapper, Geometry(wrapper.value()));
    } else if (typeid(wrapper) != typeid(ViewWrapper) && !geometry.describes(wrapper.value())) {
      present(wrapper, geometry);
    }
  }
  return wrapper.value();
}

// Gives the tensor a storage of its own. Its views stay on the old one.
void start_afresh(Wrapper& wrapper, const Tensor& value) {
  value_of(wrapper) = value;
  wrapper._unsafe_reset_storage();
  present(wrapper, Geometry(value));
}

}  // namespace
}  // namespace GENERATED::detail

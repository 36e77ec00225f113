// What the runtime does to a FunctionalTensorWrapper and its storage. PyTorch's own
// methods replay views when that is not needed, and forget eager's strides.
#pragma once

#include "protocol.h"
#include "tensors.h"

namespace GENERATED::detail {
namespace {

inline Wrapper& wrapper_of(const Tensor& tensor) { return static_cast<Wrapper&>(impl_of(tensor)); }

// Inputs, results and `.data` have PyTorch's own class, and views one derived from it.
inline bool is_pytorchs(const Wrapper& wrapper) { return typeid(wrapper) == typeid(Wrapper); }

inline SharedStorage& storage_of(const Wrapper& wrapper) {
  return *static_cast<SharedStorage*>(wrapper.unsafe_storage().unsafeGetStorageImpl());
}

// Null unless the storage is a functional tensor's.
inline SharedStorage* as_shared(const c10::Storage& storage) {
  return dynamic_cast<SharedStorage*>(storage.unsafeGetStorageImpl());
}

// The views that lead from the root of the storage to the tensor.
inline Chain& chain_of(Wrapper& wrapper) { return fields::view_metas_(wrapper); }

inline void set_value(Wrapper& wrapper, Tensor value) {
  fields::value_(wrapper) = std::move(value);
}

// The count of writes to the storage that the wrapper's value includes.
inline size_t generation_of(Wrapper& wrapper) { return fields::generation_(wrapper); }
inline bool is_stale(Wrapper& wrapper) {
  return generation_of(wrapper) != storage_of(wrapper).generation();
}
inline void set_generation(Wrapper& wrapper, size_t generation) {
  fields::generation_(wrapper) = generation;
}
inline void mark_up_to_date(Wrapper& wrapper) {
  set_generation(wrapper, storage_of(wrapper).generation());
}
inline void mark_metadata_changed(Wrapper& wrapper) {
  fields::has_metadata_mutation_(wrapper) = true;
}

// Writes that the root's value does not include yet, oldest first.
using Update = SharedStorage::Update;
inline const std::vector<Update>& pending_updates(SharedStorage& storage) {
  return fields::updates_(storage);
}

// For a write that is about to replace it. A frozen storage will refuse that write.
inline void drop_newest_update(SharedStorage& storage) {
  if (!fields::frozen_(storage)) fields::updates_(storage).pop_back();
}

// Not a write: the tensors that are up to date keep their values.
inline void set_root_value(SharedStorage& storage, Tensor value) {
  fields::base_(storage) = std::move(value);
}

// Gives the wrapper a new storage, whose root is its value.
inline void reset_storage(Wrapper& wrapper) { wrapper._unsafe_reset_storage(); }

// As set_ does. With `freezes`, writes to the storage that it leaves are forbidden.
inline void join_storage(Wrapper& wrapper, const Wrapper& source, bool freezes) {
  const c10::Storage alive = wrapper.unsafe_storage();
  SharedStorage& left = storage_of(wrapper);
  const bool was_frozen = fields::frozen_(left);
  wrapper.set__impl(&source);
  if (!freezes || &left == &storage_of(wrapper)) fields::frozen_(left) = was_frozen;
}

// The storage has no memory, so the context of its data pointer can hold a `T`.
// Null if it holds none, or something that `destroy` is not for.
template <class T>
T* attachment(SharedStorage& storage, c10::DeleterFnPtr destroy, bool create) {
  c10::DataPtr& pointer = storage._mutable_data_ptr_no_checks();
  if (create && pointer.get_context() == nullptr)
    pointer = c10::DataPtr(nullptr, new T, destroy, pointer.device());
  return pointer.cast_context<T>(destroy);
}

// Whether the wrapper reports the sizes and strides that were set on it, or its value's.
inline void report_own_strides(Wrapper& wrapper, bool own) {
  using Policy = c10::TensorImpl::SizesStridesPolicy;
  wrapper.set_custom_sizes_strides(own ? Policy::Default : Policy::CustomSizes);
}

// Lets XLA reuse the buffer of `old` for `value`.
inline void donate_buffer(const Tensor& old, const Tensor& value) {
  at::functionalization::impl::propagate_xla_data_direct(old, value);
}

// A wrapper with the sizes of its value, and the strides and offset of another tensor.
class StridedWrapper : public Wrapper {
 public:
  using Wrapper::Wrapper;

  c10::IntArrayRef sizes_custom() const final {
    return lasting(value().sizes(), sizes_and_strides_.sizes_arrayref());
  }
  c10::SymIntArrayRef sym_sizes_custom() const final {
    return is_symbolic_now() ? value().sym_sizes()
                             : c10::fromIntArrayRefKnownNonNegative(sizes_custom());
  }
  c10::IntArrayRef strides_custom() const final {
    return lasting(stand_in().strides(), sizes_and_strides_.strides_arrayref());
  }
  c10::SymIntArrayRef sym_strides_custom() const final {
    // A view of fixed size has symbolic strides in eager, although its copy has none.
    return is_symbolic_now() || has_symbolic_geometry(stand_in())
               ? stand_in().sym_strides()
               : c10::fromIntArrayRefKnownNonNegative(strides_custom());
  }
  int64_t storage_offset_custom() const final { return stand_in().storage_offset(); }
  SymInt sym_storage_offset_custom() const final { return stand_in().sym_storage_offset(); }
  c10::SymBool sym_is_contiguous_custom(c10::MemoryFormat format) const final {
    return impl_of(stand_in()).sym_is_contiguous(format);
  }
  bool is_strides_like_custom(c10::MemoryFormat format) const final {
    return impl_of(stand_in()).is_strides_like(format);
  }
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const final {
    return impl_of(stand_in()).sym_is_non_overlapping_and_dense();
  }

 private:
  virtual const Tensor& stand_in() const = 0;

  // A caller may hold the numbers while a later read replaces the value.
  static c10::IntArrayRef lasting(c10::IntArrayRef numbers, c10::IntArrayRef own) {
    return numbers == own ? own : numbers;
  }

  bool is_symbolic_now() const {
    return has_symbolic_sizes_strides_ || has_symbolic_geometry(value());
  }
};

}  // namespace
}  // namespace GENERATED::detail

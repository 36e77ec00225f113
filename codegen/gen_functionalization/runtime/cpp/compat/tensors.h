// What only a TensorImpl can tell or do.
#pragma once

#include <ATen/TensorUtils.h>
#include <ATen/functorch/BatchedTensorImpl.h>

#include "dispatch.h"

namespace GENERATED::detail {
namespace {

using at::detail::make_tensor;
using WeakImpl = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

inline c10::TensorImpl& impl_of(const Tensor& tensor) { return *tensor.unsafeGetTensorImpl(); }

inline bool has_symbolic_geometry(const Tensor& tensor) {
  return impl_of(tensor).has_symbolic_sizes_strides();
}

// From 2.14, a kernel that asks for plain sizes fixes the symbols. Before, it raised.
inline bool risks_fixing_sizes(const Tensor& tensor) {
  return GEN_FUNCTIONALIZATION_TORCH >= 214 && has_symbolic_geometry(tensor);
}

inline bool known_contiguous(const Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(impl_of(tensor).sym_is_contiguous());
}

inline bool can_view_as(const Tensor& tensor, c10::SymIntArrayRef sizes) {
  return known_contiguous(tensor) ||
         at::detail::computeStride(tensor.sym_sizes(), tensor.sym_strides(),
                                   c10::SymDimVector(sizes.begin(), sizes.end()));
}

inline bool supports_as_strided(const Tensor& tensor) {
  return impl_of(tensor).support_as_strided();
}

// Null for a tensor that has none, where `storage()` would raise.
inline const c10::Storage& storage_if_any(const Tensor& tensor) {
  return impl_of(tensor).unsafe_storage();
}

inline const void* storage_id(const Tensor& tensor) {
  return storage_if_any(tensor).unsafeGetStorageImpl();
}

inline bool share_storage(const Tensor& a, const Tensor& b) {
  return storage_if_any(a) && storage_if_any(b) && storage_if_any(a).is_alias_of(storage_if_any(b));
}

inline bool is_known_to_python(const Tensor& tensor) {
#if GEN_FUNCTIONALIZATION_TORCH >= 210
  return impl_of(tensor).pyobj_slot()->load_pyobj() != nullptr;
#else
  return impl_of(tensor).pyobj_slot()->check_pyobj().value_or(nullptr) != nullptr;
#endif
}

inline bool has_tangent(const Tensor& tensor) { return tensor._fw_grad(0).defined(); }

inline void give_tangent_of(const Tensor& source, const Tensor& tensor) {
  tensor._set_fw_grad(source._fw_grad(0), 0, /*is_inplace_op=*/false);
}

// What vmap has wrapped knows nothing of its own derivatives.
inline const Tensor& unbatched(const Tensor& tensor) {
  const auto* batched = at::functorch::maybeGetBatchedImpl(tensor);
  return batched ? unbatched(batched->value()) : tensor;
}

// What grad, jvp or vmap has wrapped, or null.
inline const Tensor* inside_transform(const Tensor& tensor) {
  struct GradWrapper : c10::TensorImpl {  // the start of a class whose header cannot be included
    Tensor value;
  };
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) return &batched->value();
  if (!tensor.key_set().has(DispatchKey::FuncTorchGradWrapper)) return nullptr;
  return &static_cast<const GradWrapper&>(impl_of(tensor)).value;
}

inline const Tensor& innermost(const Tensor& tensor) {
  const Tensor* inner = inside_transform(tensor);
  return inner ? innermost(*inner) : tensor;
}

// The level, size and stride of each dimension that vmap hides.
inline std::vector<std::array<int64_t, 3>> batch_dims_of(const Tensor& tensor) {
  std::vector<std::array<int64_t, 3>> dims;
  for (const Tensor* layer = &tensor; layer; layer = inside_transform(*layer)) {
    if (const auto* it = at::functorch::maybeGetBatchedImpl(*layer))
      dims.push_back({it->level(), it->value().size(it->bdim()), it->value().stride(it->bdim())});
  }
  return dims;
}

// Asking for the address of its data then raises, where a meta tensor would give null.
inline void forbid_data_access(const Tensor& tensor) {
  storage_if_any(tensor)
      .unsafeGetStorageImpl()
      ->release_data_and_set_meta_custom_data_ptr_error_msg_(std::nullopt);
}

inline bool needs_gradient(const Tensor& tensor) { return unbatched(tensor).requires_grad(); }

inline bool has_derivatives(const Tensor& tensor) {
  const Tensor& inner = unbatched(tensor);
  return impl_of(inner).autograd_meta() && (inner.requires_grad() || has_tangent(inner));
}

inline bool shares_version(const Tensor& tensor) {
  return !impl_of(tensor).version_counter().unique();
}

// A meta tensor whose storage is large enough for any view.
inline Tensor meta_tensor(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, SymInt offset,
                          c10::ScalarType dtype) {
  constexpr int64_t boundless = int64_t{1} << 60;
  c10::Storage storage(c10::Storage::use_byte_size_t(), boundless,
                       c10::DataPtr(nullptr, c10::kMeta), c10::GetAllocator(c10::kMeta), true);
  Tensor tensor = make_tensor<c10::TensorImpl>(
      std::move(storage), DispatchKeySet(DispatchKey::Meta), c10::scalarTypeToTypeMeta(dtype));
  impl_of(tensor).set_sizes_and_strides(sizes, strides, std::move(offset));
  return tensor;
}

}  // namespace
}  // namespace GENERATED::detail

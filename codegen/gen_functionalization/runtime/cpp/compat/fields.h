// The private fields of PyTorch that the runtime needs. Only this room may use them.
#pragma once

#include "dispatch.h"

namespace GENERATED::detail {
namespace {

using Wrapper = at::FunctionalTensorWrapper;
using SharedStorage = at::functionalization::FunctionalStorageImpl;
using at::functionalization::ViewMeta;
using Link = std::shared_ptr<ViewMeta>;
using Chain = std::vector<Link>;

namespace fields {

// An explicit instantiation may name a private member, so the compiler checks the name
// and the type of each against the installed headers.
#define EXPOSE_FIELD(Owner, field, Type)                       \
  Type& field(Owner& owner);                                   \
  template <Type Owner::* member>                              \
  struct Expose_##field {                                      \
    friend Type& field(Owner& owner) { return owner.*member; } \
  };                                                           \
  template struct Expose_##field<&Owner::field>

EXPOSE_FIELD(Wrapper, value_, Tensor);
EXPOSE_FIELD(Wrapper, view_metas_, Chain);
EXPOSE_FIELD(Wrapper, generation_, size_t);
EXPOSE_FIELD(Wrapper, has_metadata_mutation_, bool);

EXPOSE_FIELD(SharedStorage, updates_, std::vector<SharedStorage::Update>);
EXPOSE_FIELD(SharedStorage, base_, Tensor);
EXPOSE_FIELD(SharedStorage, frozen_, bool);

using Fallbacks = std::array<c10::impl::AnnotatedKernel, c10::num_runtime_entries>;
EXPOSE_FIELD(c10::Dispatcher, backendFallbackKernels_, Fallbacks);
#undef EXPOSE_FIELD

}  // namespace fields
}  // namespace
}  // namespace GENERATED::detail

// How a kernel calls an operator on the values that the wrappers hold.
#pragma once

#include "frame.h"

namespace GENERATED::detail {
namespace {

constexpr DispatchKeySet kLayerKeys({DispatchKey::FuncTorchDynamicLayerFrontMode,
                                     DispatchKey::FuncTorchDynamicLayerBackMode,
                                     DispatchKey::Functionalize});

// Whether `keys` has no functionality but those of `allowed`.
inline bool has_only(DispatchKeySet keys, DispatchKeySet allowed) {
  return (keys.raw_repr() & ~allowed.raw_repr() & ~uint64_t{c10::full_backend_mask}) == 0;
}

inline bool needs_only_its_device(const Tensor& value) {
  constexpr DispatchKeySet allowed = DispatchKeySet(DispatchKey::Dense) |
                                     c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                     c10::autocast_dispatch_keyset;
  return has_only(value.key_set(), allowed) &&
         !value.key_set().has_backend(c10::BackendComponent::MetaBit) && !has_derivatives(value);
}

// Under the outermost transform, with no mode, gradient or special tensor, nothing
// lies between the pass and the device. Skipping the way there saves a third of a
// small operator's time.
inline bool has_only_the_device_below(const Frame& frame, LocalKeys keys) {
  return frame.is_outermost && keys.included.has_all(kLayerKeys) &&
         has_only(keys.included, kLayerKeys | c10::default_included_set);
}

// A view still learns of its base, as the caller may get it.
constexpr DispatchKeySet kSkippedForViews =
    kLayerKeys | c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset;

// Replaces the arguments in `values` with the results.
void redispatch(const Frame& frame, const OperatorHandle& op, Stack& values, bool is_view = false) {
  const auto keys = local_keys();
  bool is_direct = has_only_the_device_below(frame, keys);
  each_tensor(Arguments(values),
              [&](const Tensor& value) { is_direct = is_direct && needs_only_its_device(value); });
  const ForceKeys guard(keys.included, !is_direct ? keys.excluded.add(DispatchKey::Functionalize)
                                       : is_view
                                           ? kSkippedForViews
                                           : kSkippedForViews.add(DispatchKey::ADInplaceOrView));
  call_boxed(op, values);
}

bool is_autocasting() { return !local_keys().excluded.isSupersetOf(c10::autocast_dispatch_keyset); }

bool has_autocast(const Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has_any(c10::autocast_dispatch_keyset);
}

// Autocast leaves mutations alone, so it must leave their functional variants too.
// A transform turns it on again below the pass: there it casts to the target's dtype.
class WithoutAutocast {
 public:
  explicit WithoutAutocast(const Tensor& target)
      : device_(target.device().type()), dtype_(at::autocast::get_autocast_dtype(device_)) {
    if (target.is_floating_point()) at::autocast::set_autocast_dtype(device_, target.scalar_type());
  }
  WithoutAutocast(const WithoutAutocast&) = delete;
  ~WithoutAutocast() { at::autocast::set_autocast_dtype(device_, dtype_); }

 private:
  c10::DeviceType device_;
  c10::ScalarType dtype_;
  ExcludeKeys guard_{c10::autocast_dispatch_keyset};
};

}  // namespace
}  // namespace GENERATED::detail

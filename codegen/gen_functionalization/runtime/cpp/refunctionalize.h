// Runs an operator's default kernel under the pass again, so that a backend sees
// none of the views and mutations inside it. Header only.
#pragma once

#include <ATen/FunctionalTensorWrapper.h>

#include "boxed.h"

namespace GENERATED {
namespace detail {

inline std::optional<DispatchKey> default_kernel_of(const OperatorHandle& op) {
  for (const DispatchKey key :
       {DispatchKey::CompositeExplicitAutogradNonFunctional, DispatchKey::CompositeExplicitAutograd,
        DispatchKey::CompositeImplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) return key;
  }
  return std::nullopt;
}

// The pass calls these in place of views, and their default kernels call the views.
inline bool stands_for_a_view(const OperatorHandle& op) {
  if (op.hasTag(at::Tag::view_copy)) return true;
  const std::string& name = op.operator_name().name;
  const size_t suffix = name.rfind("_scatter");
  if (suffix == name.npos || suffix + 8 != name.size()) return false;
  for (const c10::OperatorName& other : c10::Dispatcher::singleton().getAllOpNames()) {
    if (other.name != name.substr(0, suffix)) continue;
    const auto view = c10::Dispatcher::singleton().findSchema(other);
    if (view && view->schema().hasAnyAliasInfo() && !view->schema().is_mutable()) return true;
  }
  return false;
}

// A default kernel may be built on the very operator that the pass turns it into.
class NestingLimit {
 public:
  explicit NestingLimit(const OperatorHandle& op) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        depth() < 32, op.operator_name(),
        " cannot be re-functionalized: its default "
        "kernel leads back to it. Give the backend a kernel of its own for it.");
    ++depth();
  }
  NestingLimit(const NestingLimit&) = delete;
  ~NestingLimit() { --depth(); }

 private:
  static int& depth() {
    thread_local int count = 0;
    return count;
  }
};

inline Tensor final_value(const Tensor& tensor) {
  at::functionalization::impl::sync(tensor);
  return at::functionalization::impl::from_functional_tensor(tensor, /*assert_functional=*/false);
}

}  // namespace detail

// The boxed form, for a backend's fallback. `op` must neither mutate nor alias.
inline void call_refunctionalized(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  using namespace detail;
  namespace pass = at::functionalization::impl;
  const auto key = default_kernel_of(op);
  TORCH_CHECK(key, op.operator_name(), " has no default kernel to re-functionalize.");
  TORCH_CHECK(!op.schema().hasAnyAliasInfo(), op.operator_name(),
              " is a view or a mutation, which the pass keeps from a backend anyway.");
  const NestingLimit limit(op);
  map_last(*stack, op.schema().arguments().size(), [](const Tensor& tensor) {
    return pass::isFunctionalTensor(tensor) ? tensor : pass::to_functional_tensor(tensor);
  });

  const DispatchKeySet functionalize(DispatchKey::Functionalize);
  const auto outer = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard keys(
      outer.included_ | functionalize,
      (outer.excluded_ | c10::autograd_dispatch_keyset_with_ADInplaceOrView) - functionalize);
  const pass::FunctionalizationReapplyViewsGuard copies(false);
  op.callBoxedForDispatchKey(*key, *stack);
  map_last(*stack, op.schema().returns().size(), final_value);
}

// The typed form, for use inside a backend's own kernel:
//   return refunctionalized<ATEN_OP(pixel_shuffle)>(self, upscale_factor);
template <class Op, class Signature = typename Op::schema>
struct Refunctionalized;

template <class Op, class Return, class... Parameters>
struct Refunctionalized<Op, Return(Parameters...)> {
  static Return call(Parameters... arguments) {
    static const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    constexpr void (*kernel)(const c10::OperatorHandle&, torch::jit::Stack*) =
        call_refunctionalized;
    return c10::impl::BoxedKernelWrapper<Return(Parameters...)>::call(
        c10::BoxedKernel::makeFromFunction<kernel>(), op, c10::DispatchKeySet(),
        std::forward<Parameters>(arguments)...);
  }
};

template <class Op>
inline constexpr auto refunctionalized = &Refunctionalized<Op>::call;

// Keeps kernels installed until it is undone or destroyed.
class [[nodiscard]] Registration {
 public:
  // Names such as "aten::native_group_norm". An error leaves none of them installed.
  Registration(c10::DispatchKey backend, const std::vector<std::string>& operators) {
    using namespace detail;
    for (const std::string& given : operators) {
      const std::string name = given.find("::") == given.npos ? "aten::" + given : given;
      const auto op = find_operator(name);
      TORCH_CHECK(op, "cannot re-functionalize ", name, ", which is not defined.");
      TORCH_CHECK(default_kernel_of(*op), name, " has no default kernel to re-functionalize.");
      TORCH_CHECK(!op->schema().hasAnyAliasInfo() && !stands_for_a_view(*op),
                  "cannot re-functionalize ", name,
                  ": it is a view or a mutation, or the pass calls it in place of one.");
      handles_.push_back(
          register_kernel(op->operator_name(), backend,
                          c10::KernelFunction::makeFromBoxedFunction<call_refunctionalized>(),
                          "registered at " __FILE__ ":0"));
      operators_.push_back(name);
    }
  }

  const std::vector<std::string>& operators() const { return operators_; }

  void undo() {
    handles_.clear();
    operators_.clear();
  }

 private:
  std::vector<c10::RegistrationHandleRAII> handles_;
  std::vector<std::string> operators_;
};

namespace detail {

// An operator whose default kernel calls views or mutations. `replaces` lists the
// backends whose own kernel is faulty too, with a space on each side of each.
struct Leak {
  const char* name;
  const char* replaces;
};

inline std::vector<std::string> leaks_of(DispatchKey backend, std::initializer_list<Leak> known) {
  std::vector<std::string> names;
  for (const Leak& leak : known) {
    const auto op = find_operator(leak.name);
    if (!op || !default_kernel_of(*op) || op->schema().hasAnyAliasInfo() || stands_for_a_view(*op))
      continue;
    const bool replaces =
        std::string_view(leak.replaces).find(c10::str(" ", backend, " ")) != std::string_view::npos;
    if (replaces || !op->hasKernelForDispatchKey(backend)) names.emplace_back(leak.name);
  }
  return names;
}

}  // namespace detail
}  // namespace GENERATED

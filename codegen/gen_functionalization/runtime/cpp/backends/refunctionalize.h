// Runs an operator's default kernel under the pass again, so that a backend sees
// none of the views and mutations inside it. Header only.
#pragma once

#include <c10/util/ScopeExit.h>

#include <mutex>

#include "../core/boxed.h"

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
  const std::string& name = op.operator_name().name;
  const size_t suffix = name.rfind('_');
  if (suffix == name.npos || (name.substr(suffix) != "_copy" && name.substr(suffix) != "_scatter"))
    return false;
  for (const c10::OperatorName& other : c10::Dispatcher::singleton().getAllOpNames()) {
    if (other.name != name.substr(0, suffix)) continue;
    const auto view = c10::Dispatcher::singleton().findSchema(other);
    if (view && view->schema().hasAnyAliasInfo() && !view->schema().is_mutable() &&
        !view->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
      return true;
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

  static bool is_inside() { return depth() > 0; }

 private:
  static int& depth() {
    thread_local int count = 0;
    return count;
  }
};

inline Tensor as_functional(const Tensor& tensor) {
  return is_functional(tensor) ? tensor : wrapped(tensor);
}

// A default kernel may compute sizes in CPU tensors and then read their memory,
// which a wrapper does not have.
inline Tensor wrapped_unless_on_host(const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : as_functional(tensor);
}

inline bool& runs_for_cpu() {
  thread_local bool flag = false;
  return flag;
}

// What PyTorch's fallback does for a factory, except inside a default kernel.
inline void factory_kernel(const OperatorHandle& op, Stack* stack) {
  const bool is_inside = NestingLimit::is_inside() && !runs_for_cpu();
  const DispatchKeySet functionalize(DispatchKey::Functionalize);
  const auto keys = local_keys();
  // A lazy backend's factories take views, so the pass must stay available to them.
  const ForceKeys guard(keys.included - functionalize,
                        is_inside ? keys.excluded : keys.excluded | functionalize);
  op.callBoxed(stack);
  map_last(*stack, op.schema().returns().size(),
           is_inside ? wrapped_unless_on_host : as_functional);
}

inline bool takes_tensors(const c10::FunctionSchema& schema) {
  return std::any_of(schema.arguments().begin(), schema.arguments().end(),
                     [](const c10::Argument& argument) {
                       return argument.type()->str().find("Tensor") != std::string::npos;
                     });
}

inline void install_factory_kernels() {
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = is_aten(name) ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || !op->schema().argumentIndexWithName("device") || takes_tensors(op->schema()))
      continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
        has_authors_kernel(*op, DispatchKey::Functionalize))
      continue;
    handles.push_back(
        register_kernel(name, DispatchKey::Functionalize,
                        c10::KernelFunction::makeFromBoxedFunction<factory_kernel>()));
  }
}

// Outside the pass, the factories of lazy backends return wrappers, to start it.
inline Tensor as_a_factory_returns(const Tensor& value) {
  const bool wraps =
      (value.is_lazy() || value.is_xla()) && !local_keys().excluded.has(DispatchKey::Functionalize);
  return wraps ? as_functional(value) : value;
}

}  // namespace detail

// The boxed form, for a backend's fallback. `op` must neither mutate nor alias.
inline void call_refunctionalized(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  using namespace detail;

  const auto key = default_kernel_of(op);
  TORCH_CHECK(key, op.operator_name(), " has no default kernel to re-functionalize.");
  TORCH_CHECK(!op.schema().hasAnyAliasInfo(), op.operator_name(),
              " is a view or a mutation, which the pass keeps from a backend anyway.");
  static std::once_flag once;
  std::call_once(once, install_factory_kernels);

  const std::vector<Tensor> inputs = tensors_in(arguments_of(op, *stack));
  const size_t returns = op.schema().returns().size();
  {
    const NestingLimit limit(op);
    const bool for_cpu =
        !inputs.empty() && std::all_of(inputs.begin(), inputs.end(),
                                       [](const Tensor& input) { return input.is_cpu(); });
    const auto restore = c10::make_scope_exit(
        [was = std::exchange(runs_for_cpu(), for_cpu)] { runs_for_cpu() = was; });
    map_last(*stack, op.schema().arguments().size(),
             for_cpu ? as_functional : wrapped_unless_on_host);

    const DispatchKeySet functionalize(DispatchKey::Functionalize);
    const auto outer = local_keys();
    const ForceKeys keys(
        outer.included | functionalize,
        (outer.excluded | c10::autograd_dispatch_keyset_with_ADInplaceOrView) - functionalize);
    const ReapplyViews copies(false);
    op.callBoxedForDispatchKey(*key, *stack);
    map_last(*stack, returns, final_value);
  }
  if (inputs.empty()) map_last(*stack, returns, as_a_factory_returns);
}

// The typed form, for use inside a backend's own kernel:
//   return refunctionalized<at::_ops::pixel_shuffle>(self, upscale_factor);
template <class Op, class Signature = typename Op::schema>
struct Refunctionalized;

template <class Op, class Return, class... Parameters>
struct Refunctionalized<Op, Return(Parameters...)> {
  static Return call(Parameters... arguments) {
    static const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    constexpr void (*kernel)(const c10::OperatorHandle&, torch::jit::Stack*) =
        call_refunctionalized;
    return detail::TypedCall<Return(Parameters...)>::call(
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
                          c10::KernelFunction::makeFromBoxedFunction<call_refunctionalized>()));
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

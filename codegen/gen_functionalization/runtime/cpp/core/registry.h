// What happens when the library is loaded, and how a call reaches its kernel.
#pragma once

#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <atomic>
#include <unordered_set>

#include "../compat/loader.h"
#include "functional.h"
#include "inputs.h"

namespace GENERATED {
namespace detail {
namespace {

using Names = std::unordered_set<c10::OperatorName>;

// Records may be made before this file's objects are, so these need no constructor first.
const Kernel* all_kernels = nullptr;

Names& fallback_names() {
  static auto& names = *new Names;
  return names;
}

// What a later room does once the kernels are in place. It is told which were left out.
struct Installer {
  explicit Installer(void (*install)(const Names& left_out)) { all.push_back(install); }
  static inline std::vector<void (*)(const Names&)> all;
};

// Fails for a type that this process does not know, such as Dimname.
std::optional<c10::FunctionSchema> parsed(const char* schema) {
  try {
    return torch::jit::parseSchema(schema, /*allow_typevars=*/false);
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

bool has_schema(const OperatorHandle& op, const char* text) {
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return *a.type() == *b.type() && is_written(a) == is_written(b) &&
           (a.alias_info() == nullptr) == (b.alias_info() == nullptr);
  };
  const auto same_named = [&](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && same(a, b);
  };
  const auto schema = parsed(text);
  const auto &arguments = op.schema().arguments(), &returns = op.schema().returns();
  return schema &&
         std::equal(arguments.begin(), arguments.end(), schema->arguments().begin(),
                    schema->arguments().end(), same_named) &&
         std::equal(returns.begin(), returns.end(), schema->returns().begin(),
                    schema->returns().end(), same);
}

thread_local size_t custom_kernel_runs = 0;

inline bool served_for_shared_inputs(const OperatorHandle& op, Stack& stack) {
  return protocol->memories > 0 && protocol->before_call(op, stack);
}

// `kernel` is null for a functional operator. Returns false if the call has tensors, and
// none of them is the pass's.
bool run_kernel(const Kernel* kernel, const OperatorHandle& op, Stack& stack, bool is_of_aten) {
  Frame frame{op, stack, kernel};
  bool any_tensor = false, any_functional = false;
  each_tensor(frame.arguments(), [&](const Tensor& tensor) {
    any_tensor = true;
    if (!is_functional(tensor)) return;
    any_functional = true;
    frame.is_outermost = frame.is_outermost || (is_of_aten && wrapper_of(tensor).level() == 1);
  });
  // A factory is left to PyTorch, unless its result must be told from an input.
  const auto is_traced = [] { return is_included(DispatchKey::Python) && under_transform(); };
  if (!any_functional && (any_tensor || (kernel == nullptr && !is_traced()))) return false;
  if (!is_of_aten) ++custom_kernel_runs;
  Call call(frame);
  kernel ? kernel->run(call) : functional_kernel(frame);
  return true;
}

// A custom operator may be defined after the load, and then its first call checks its schema.
c10::KernelFunction dispatcher_kernel(const Kernel& kernel, bool is_defined) {
  const auto is_checked = std::make_shared<std::atomic<bool>>(is_defined);
  return boxed_kernel([&kernel, is_checked, is_of_aten = is_aten(name_in(kernel.schema))](
                          const OperatorHandle& op, DispatchKeySet /*keys*/, Stack& stack) {
    if (!*is_checked) {
      TORCH_CHECK(has_schema(op, kernel.schema), "the functionalization kernel was generated for ",
                  kernel.schema, ", but the operator is ", op.schema(), ". Generate it again.");
      *is_checked = true;
    }
    if (served_for_shared_inputs(op, stack) || run_kernel(&kernel, op, stack, is_of_aten) ||
        mend_write_back(op, stack))
      return;
    const SkipFunctionalize guard;
    op.callBoxed(stack);
  });
}

bool covers_in_place_views(const Names& registered) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto names = dispatcher.getAllOpNamesForDispatchKey(DispatchKey::Functionalize);
  return std::all_of(names.begin(), names.end(), [&](const c10::OperatorName& name) {
    const auto op = dispatcher.findSchema(name);
    return !op || !is_aten(name) || !op->hasTag(at::Tag::inplace_view) || registered.count(name);
  });
}

// PyTorch has a kernel of its own for a cast, for the sake of moves to and from lazy devices.
void serve_casts() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNamesForDispatchKey(DispatchKey::Functionalize)) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !is_aten(name) || op->schema().hasAnyAliasInfo() || !inherits_layout(*op) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
        has_authors_kernel(*op, DispatchKey::Functionalize))
      continue;
    keep(extend_kernel(*op, DispatchKey::Functionalize, [](const OperatorHandle& op, Stack& stack) {
      return under_transform() && is_included(DispatchKey::Functionalize) &&
             (served_for_shared_inputs(op, stack) ||
              run_kernel(nullptr, op, stack, /*is_of_aten=*/true));
    }));
  }
}

void warn_of(const Names& left_out) {
  std::vector<std::string> names;
  for (const c10::OperatorName& name : left_out) names.push_back(c10::toString(name));
  std::sort(names.begin(), names.end());
  constexpr size_t shown = 5;
  if (names.size() > shown) {
    names.resize(shown);
    names.emplace_back("...");
  }
  TORCH_WARN(GENERATED_NAME " leaves out ", left_out.size(),
             " operator(s) that this process lacks, or has with "
             "another schema: ",
             c10::Join(", ", names), ". If they are your own, generate them with --namespace.");
}

std::optional<std::string> why_not_this_pytorch() {
  if (running_release() == GEN_FUNCTIONALIZATION_TORCH) return std::nullopt;
  return c10::str(GENERATED_NAME " was compiled against PyTorch ", TORCH_VERSION_MAJOR, ".",
                  TORCH_VERSION_MINOR, ", but this process runs ", running_release() / 100, ".",
                  running_release() % 100, ". Build it again.");
}

void install() {
  for (const auto obstacle : {why_not_this_pytorch, join_other_libraries}) {
    if (const auto why = obstacle()) {
      TORCH_CHECK(raise_in_python(*why), *why);
      return;
    }
  }
  if (!protocol->destroy_notes)
    protocol->destroy_notes = [](void* notes) { delete static_cast<Notes*>(notes); };
  Names registered, left_out;
  auto& unregistered = *new std::unordered_map<OperatorHandle, c10::KernelFunction>;
  for (const Kernel* kernel = all_kernels; kernel; kernel = kernel->next) {
    const c10::OperatorName name = name_in(kernel->schema);
    const auto op = find_operator(kernel->schema);
    if (op ? !has_schema(*op, kernel->schema) : is_aten(name)) {
      left_out.insert(name);
    } else if (fallback_names().count(name)) {
      unregistered.emplace(handle_of(name), dispatcher_kernel(*kernel, op.has_value()));
    } else if (!has_authors_kernel(handle_of(name), DispatchKey::Functionalize)) {
      if (is_aten(name)) remember_view_kernel(*op);
      keep(register_kernel(name, DispatchKey::Functionalize,
                           dispatcher_kernel(*kernel, op.has_value())));
      registered.insert(name);
    }
  }
  if (!pytorchs_view_kernels().empty()) share_paired_links();
  has_all_in_place_views = covers_in_place_views(registered);
  if (has_all_in_place_views) serve_casts();
  const auto fallback = [&unregistered](const OperatorHandle& op, DispatchKeySet keys,
                                        Stack& stack) {
    if (const auto found = unregistered.find(op); found != unregistered.end()) {
      found->second.callBoxed(op, keys, &stack);
      return true;
    }
    if (served_for_shared_inputs(op, stack)) return true;
    return has_all_in_place_views && is_aten(op.operator_name()) &&
           !op.schema().hasAnyAliasInfo() && run_kernel(nullptr, op, stack, /*is_of_aten=*/true);
  };
  if (has_all_in_place_views || !unregistered.empty())
    extend_fallback(DispatchKey::Functionalize, fallback);
  for (const auto installer : Installer::all) installer(left_out);
  if (!left_out.empty()) warn_of(left_out);
}

}  // namespace
}  // namespace detail

Kernel::Kernel(const char* schema, void (*run)(Call&))
    : schema(schema), run(run), next(std::exchange(detail::all_kernels, this)) {}

AsFallback::AsFallback(const char* name) { detail::fallback_names().insert(detail::name_in(name)); }

PositionSet::PositionSet(Positions positions)
    : positions_((new std::vector<int>(positions))->data()),
      count_(static_cast<int>(positions.size())) {}

bool PositionSet::has(int position) const {
  return std::find(positions_, positions_ + count_, position) != positions_ + count_;
}

EndOfPart::EndOfPart(int parts) {
  static int loaded = 0;
  if (++loaded != parts) return;
  try {
    detail::install();
  } catch (const c10::Error& error) {
    // An exception cannot leave the loader, and would end the process.
    TORCH_WARN(GENERATED_NAME " could not install all of its kernels: ",
               error.what_without_backtrace());
  }
}

}  // namespace GENERATED

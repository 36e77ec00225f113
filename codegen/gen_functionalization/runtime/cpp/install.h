// The runtime as a whole, and what happens when the library is loaded.
// One source file of a library includes it.
#pragma once

#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <atomic>

#include "mutations.h"
#include "pointwise.h"
#include "tracking.h"
#include "view_tracking.h"

namespace GENERATED {
namespace detail {
namespace {

const Kernel* all_kernels = nullptr;
const Variant* all_variants = nullptr;
const Tracked* all_tracked = nullptr;

// A composite registration would show a backend the views and mutations inside.
// Backends that are not listed reach these kernels through their CPU fallback.
constexpr DispatchKey kVariantDevices[] = {
    DispatchKey::CPU, DispatchKey::CUDA,        DispatchKey::HIP,
    DispatchKey::HPU, DispatchKey::MPS,         DispatchKey::MTIA,
    DispatchKey::XPU, DispatchKey::PrivateUse1, DispatchKey::Meta};

constexpr const char* kOrigin = "registered at " __FILE__ ":0";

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

bool define(const char* text, std::vector<at::Tag> tags) {
  auto schema = parsed(text);
  if (!schema || find_operator(text)) return false;
  schema->setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
  keep(c10::Dispatcher::singleton().registerDef(std::move(*schema), kOrigin, std::move(tags)));
  return true;
}

// What compilers know of the source also holds for its variant.
std::vector<at::Tag> tags_for(const Variant& variant) {
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  const auto source = find_operator(variant.source);
  for (const at::Tag tag : {at::Tag::nondeterministic_seeded, at::Tag::dynamic_output_shape,
                            at::Tag::data_dependent_output, at::Tag::cudagraph_unsafe,
                            at::Tag::flexible_layout, at::Tag::needs_contiguous_strides,
                            at::Tag::needs_exact_strides, at::Tag::needs_fixed_stride_order}) {
    if (source && source->hasTag(tag)) tags.push_back(tag);
  }
  return tags;
}

// With only optional tensors, a call may have no device to dispatch on.
void serve_calls_without_tensors(const Variant& variant, const OperatorHandle& op) {
  for (const c10::Argument& argument : op.schema().arguments()) {
    if (argument.type()->kind() == c10::TypeKind::TensorType) return;
  }
  const auto kernel = [&variant](const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
    if (tensors_in(arguments_of(op, stack)).empty()) return run_variant(variant, op, stack, false);
    op.redispatchBoxed(
        keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), &stack);
  };
  keep(register_kernel(op.operator_name(), DispatchKey::BackendSelect, boxed_kernel(kernel),
                       kOrigin));
}

void define_variant(const Variant& variant) {
  const c10::OperatorName name = name_in(variant.schema);
  if (find_operator(variant.schema) || (is_aten(name) && !find_operator(variant.source))) return;
  if (!define(variant.schema, tags_for(variant))) return;
  for (const DispatchKey key : kVariantDevices) {
    const auto kernel = [&variant, key](const OperatorHandle& op, DispatchKeySet /*keys*/,
                                        Stack& stack) {
      run_variant(variant, op, stack, key == DispatchKey::Meta);
    };
    keep(register_kernel(name, key, boxed_kernel(kernel), kOrigin));
  }
  serve_calls_without_tensors(variant, *find_operator(variant.schema));
  const auto kernel = [&variant](const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
    variant_autograd(variant, op, keys, stack);
  };
  keep(register_kernel(name, DispatchKey::Autograd, boxed_kernel(kernel), kOrigin));
}

// For a variant that its earlier owner has taken back, or whose types came late.
void define_variant_named(const c10::OperatorName& name) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (const Variant* variant = all_variants; variant; variant = variant->next) {
    if (name_in(variant->schema) == name) define_variant(*variant);
  }
}

// `kernel` is null for an operator that inherits its layout.
void run_kernel(const Kernel* kernel, const OperatorHandle& op, Stack& stack, bool is_of_aten) {
  Frame frame{op, stack, kernel};
  bool any_tensor = false, any_functional = false;
  each_tensor(frame.arguments(), [&](const Tensor& tensor) {
    any_tensor = true;
    if (!is_functional(tensor)) return;
    any_functional = true;
    frame.is_outermost = frame.is_outermost || (is_of_aten && wrapper_of(tensor).level() == 1);
  });
  if (any_tensor && !any_functional) {
    if (mend_write_back(op, stack)) return;
    const BelowThePass guard;
    return op.callBoxed(stack);
  }
  if (kernel == nullptr) return pointwise_kernel(frame);
  Call call(frame);
  kernel->run(call);
}

// The Python module of the same output gives way: it cannot serve every view.
bool has_authors_kernel(const OperatorHandle& op, DispatchKey key) {
  if (!op.hasKernelForDispatchKey(key)) return false;
  const std::string state = op.dumpState();
  const size_t start =
      state.find(c10::str("\n", key, c10::isAliasDispatchKey(key) ? "[alias]: " : ": "));
  const std::string line = state.substr(start + 1, state.find('\n', start + 1) - start);
  return line.find("GENERATED_NAME") == line.npos || line.find(".py:") == line.npos;
}

// Returns false if the operator is not the one that the kernel was generated for.
bool install_kernel(const Kernel& kernel) {
  const c10::OperatorName name = name_in(kernel.schema);
  const auto op = c10::Dispatcher::singleton().findOp(name);
  const bool is_defined = op && op->hasSchema();
  if (is_defined ? !has_schema(*op, kernel.schema) : is_aten(name)) return false;
  if (!is_aten(name) && op && has_authors_kernel(*op, DispatchKey::Functionalize)) return true;

  // A custom operator may be defined later, and then its first call checks it.
  const auto is_checked = std::make_shared<std::atomic<bool>>(is_defined);
  const auto run = [&kernel, is_checked, is_of_aten = is_aten(name)](
                       const OperatorHandle& op, DispatchKeySet /*keys*/, Stack& stack) {
    if (!*is_checked) {
      TORCH_CHECK(has_schema(op, kernel.schema), "the functionalization kernel was generated for ",
                  kernel.schema, ", but the operator is ", op.schema(), ". Generate it again.");
      *is_checked = true;
    }
    run_kernel(&kernel, op, stack, is_of_aten);
  };
  keep(register_kernel(name, DispatchKey::Functionalize, boxed_kernel(run),
                       c10::str("registered at ", kernel.file, ":", kernel.line)));
  return true;
}

void install_tracking(const Tracked& tracked) {
  const c10::OperatorName name = name_in(tracked.name);
  const auto op = c10::Dispatcher::singleton().findOp(name);
  const auto has = [&](DispatchKey key) { return op && op->hasKernelForDispatchKey(key); };
  if (has(DispatchKey::CompositeImplicitAutograd)) return;
  const auto install = [&](DispatchKey key, auto* function) {
    const auto kernel = [&tracked, function](const OperatorHandle& op, DispatchKeySet keys,
                                             Stack& stack) { function(tracked, op, keys, stack); };
    const bool is_taken =
        tracked.role == Tracked::mutation ? has(key) : op && has_authors_kernel(*op, key);
    if (!is_taken) keep(register_kernel(name, key, boxed_kernel(kernel), kOrigin));
  };
  install(DispatchKey::Autograd,
          tracked.role == Tracked::mutation ? mutation_autograd : view_autograd);
  if (tracked.arguments.empty()) return;
  install(DispatchKey::ADInplaceOrView,
          tracked.role == Tracked::view ? view_aliasing : mutation_version);
}

using Names = std::unordered_set<c10::OperatorName>;

bool covers_in_place_views(const Names& installed) {
  auto& dispatcher = c10::Dispatcher::singleton();
  if (!installed.count(name_in("aten::resize_"))) return false;
  for (const c10::OperatorName& name :
       dispatcher.getAllOpNamesForDispatchKey(DispatchKey::Functionalize)) {
    const auto op = dispatcher.findSchema(name);
    if (op && is_aten(name) && op->hasTag(at::Tag::inplace_view) && !installed.count(name))
      return false;
  }
  return true;
}

void install_pointwise_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto run = [](const OperatorHandle& op, DispatchKeySet /*keys*/, Stack& stack) {
    run_kernel(nullptr, op, stack, /*is_of_aten=*/true);
  };
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = is_aten(name) ? dispatcher.findSchema(name) : std::nullopt;
    if (op && inherits_layout(*op) && !op->hasKernelForDispatchKey(DispatchKey::Functionalize)) {
      keep(register_kernel(name, DispatchKey::Functionalize, boxed_kernel(run), kOrigin));
    }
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
  TORCH_WARN("GENERATED_NAME leaves out ", left_out.size(),
             " operator(s) that this process lacks, or has with "
             "another schema: ",
             c10::Join(", ", names), ". If they are your own, generate them with --namespace.");
}

void install() {
  Names installed, left_out;
  for (const Kernel* kernel = all_kernels; kernel; kernel = kernel->next) {
    (install_kernel(*kernel) ? installed : left_out).insert(name_in(kernel->schema));
  }
  serves_in_place_views = covers_in_place_views(installed);
  if (serves_in_place_views) install_pointwise_kernels();
  for (const Variant* variant = all_variants; variant; variant = variant->next) {
    if (!left_out.count(name_in(variant->source))) define_variant(*variant);
  }
  for (const Tracked* tracked = all_tracked; tracked; tracked = tracked->next) {
    if (!left_out.count(name_in(tracked->name))) install_tracking(*tracked);
  }
  if (all_tracked && define(kNoDerivative, {at::Tag::pt2_compliant_tag})) {
    keep(register_kernel(name_in(kNoDerivative), DispatchKey::CompositeExplicitAutograd,
                         boxed_kernel([](auto&&... arguments) { no_derivative(arguments...); }),
                         kOrigin));
  }
  if (!left_out.empty()) warn_of(left_out);
}

}  // namespace
}  // namespace detail

Kernel::Kernel(const char* schema, void (*run)(Call&), const char* file, int line)
    : schema(schema),
      run(run),
      file(file),
      line(line),
      next(std::exchange(detail::all_kernels, this)) {}

Variant::Variant(Role role, const char* schema, const char* source, Positions arguments)
    : role(role),
      schema(schema),
      source(source),
      arguments(arguments),
      next(std::exchange(detail::all_variants, this)) {}

Tracked::Tracked(Role role, const char* name, Positions arguments, Positions conditional, int flag)
    : role(role),
      name(name),
      arguments(arguments),
      conditional(conditional),
      flag(flag),
      next(std::exchange(detail::all_tracked, this)) {}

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
    TORCH_WARN("GENERATED_NAME could not install all of its kernels: ",
               error.what_without_backtrace());
  }
}

}  // namespace GENERATED

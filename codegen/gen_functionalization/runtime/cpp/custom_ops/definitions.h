// Defining the variants that the process lacks.
#pragma once

#include "../core/registry.h"
#include "gradients.h"

namespace GENERATED {
namespace detail {
namespace {

const Variant* all_variants = nullptr;

// A composite registration would show a backend the views and mutations inside.
// Backends that are not listed reach these kernels through their CPU fallback.
constexpr DispatchKey kVariantDevices[] = {
    DispatchKey::CPU, DispatchKey::CUDA,        DispatchKey::HIP,
    DispatchKey::HPU, DispatchKey::MPS,         DispatchKey::MTIA,
    DispatchKey::XPU, DispatchKey::PrivateUse1, DispatchKey::Meta};

bool define(const char* text, std::vector<at::Tag> tags) {
  auto schema = parsed(text);
  if (!schema || find_operator(text)) return false;
  schema->setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
  keep(c10::Dispatcher::singleton().registerDef(std::move(*schema), kOrigin, std::move(tags)));
  return true;
}

// What compilers know of the source also holds for its variant.
std::vector<at::Tag> tags_for(const char* name) {
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  const auto source = find_operator(name);
  for (const at::Tag tag : {at::Tag::nondeterministic_seeded, at::Tag::dynamic_output_shape,
                            at::Tag::data_dependent_output, at::Tag::cudagraph_unsafe,
                            at::Tag::flexible_layout, at::Tag::needs_contiguous_strides,
                            at::Tag::needs_exact_strides, at::Tag::needs_fixed_stride_order}) {
    if (source && source->hasTag(tag)) tags.push_back(tag);
  }
  return tags;
}

// With only optional tensors, a call may have no device to dispatch on.
void accept_calls_without_tensors(const Variant& variant, const OperatorHandle& op) {
  for (const c10::Argument& argument : op.schema().arguments()) {
    if (argument.type()->kind() == c10::TypeKind::TensorType) return;
  }
  const auto kernel = [&variant](const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
    if (tensors_in(arguments_of(op, stack)).empty()) return run_variant(variant, op, stack, false);
    op.redispatchBoxed(
        keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), &stack);
  };
  keep(register_kernel(op.operator_name(), DispatchKey::BackendSelect, boxed_kernel(kernel)));
}

void define_gradients(const Variant& variant, const c10::FunctionSchema& of) {
  std::vector<c10::Argument> arguments{c10::Argument("gradients", c10::ListType::ofTensors()),
                                       c10::Argument("is_given", c10::ListType::ofInts()),
                                       c10::Argument("is_needed", c10::ListType::ofInts())};
  for (const c10::Argument& argument : of.arguments())
    arguments.emplace_back(c10::str("argument", arguments.size()), argument.type(),
                           argument.real_type(), argument.N());
  const c10::OperatorName name = gradients_name(variant);
  auto& dispatcher = c10::Dispatcher::singleton();
  if (dispatcher.findSchema(name)) return;
  c10::FunctionSchema schema(name.name, name.overload_name, std::move(arguments),
                             {c10::Argument("", c10::ListType::ofTensors())});
  schema.setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
  keep(dispatcher.registerDef(std::move(schema), kOrigin, {at::Tag::pt2_compliant_tag}));
  for (const DispatchKey key : kVariantDevices) {
    const auto kernel = [&variant, key](const OperatorHandle& op, DispatchKeySet /*keys*/,
                                        Stack& stack) {
      gradients_kernel(variant, op, stack, key == DispatchKey::Meta);
    };
    keep(register_kernel(name, key, boxed_kernel(kernel)));
  }
}

void define_variant(const Variant& variant) {
  const c10::OperatorName name = name_in(variant.schema);
  if (find_operator(variant.schema) || (is_aten(name) && !find_operator(variant.source))) return;
  if (!define(variant.schema, tags_for(variant.source))) return;
  for (const DispatchKey key : kVariantDevices) {
    const auto kernel = [&variant, key](const OperatorHandle& op, DispatchKeySet /*keys*/,
                                        Stack& stack) {
      run_variant(variant, op, stack, key == DispatchKey::Meta);
    };
    keep(register_kernel(name, key, boxed_kernel(kernel)));
  }
  const OperatorHandle defined = *find_operator(variant.schema);
  accept_calls_without_tensors(variant, defined);
  if (variant.role == Variant::functional && !is_aten(name))
    define_gradients(variant, defined.schema());
  const auto kernel = [&variant](const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
    variant_autograd(variant, op, keys, stack);
  };
  keep(register_kernel(name, DispatchKey::Autograd, boxed_kernel(kernel)));
}

// For a variant that its earlier owner has taken back, or whose types came late.
void define_variant_named(const c10::OperatorName& name) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (const Variant* variant = all_variants; variant; variant = variant->next) {
    if (name_in(variant->schema) == name) define_variant(*variant);
  }
}

const Installer variants_installer([](const Names& left_out) {
  define_if_variant = define_variant_named;
  for (const Variant* variant = all_variants; variant; variant = variant->next) {
    if (!left_out.count(name_in(variant->source))) define_variant(*variant);
  }
});

}  // namespace
}  // namespace detail

Variant::Variant(Role role, const char* schema, const char* source, Positions arguments,
                 Positions returns)
    : role(role),
      schema(schema),
      source(source),
      arguments(arguments),
      returns(returns),
      next(std::exchange(detail::all_variants, this)) {}

}  // namespace GENERATED

// Where only a rule says that an operator is a view, a compiler takes its outputs for memory
// of their own, and may reuse that of the base. Its graph gets the same call under a schema
// that declares the view.
#pragma once

#include "definitions.h"

namespace GENERATED {
namespace detail {
namespace {

const DeclaredView* all_declared_views = nullptr;

void define_declared_view(const DeclaredView& view) {
  if (!define(view.schema, tags_for(view.source))) return;
  const c10::OperatorName name = name_in(view.schema);
  const auto call_source = [&view](const OperatorHandle& /*op*/, DispatchKeySet /*keys*/,
                                   Stack& stack) { operator_named(view.source).callBoxed(stack); };
  // A graph that is differentiated or compiled again needs the kernels of the source.
  const auto autograd = [call_source](const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
    const Tensors inputs = tensors_in(arguments_of(op, stack));
    if (has_functional_mode() || any_requires_grad(inputs)) return call_source(op, keys, stack);
    redispatch_after_autograd(op, keys, stack);
  };
  keep(register_kernel(name, DispatchKey::CompositeExplicitAutograd, boxed_kernel(call_source)));
  keep(register_kernel(name, DispatchKey::Functionalize, boxed_kernel(call_source)));
  keep(register_kernel(name, DispatchKey::Autograd, boxed_kernel(autograd)));
}

const Installer declared_views_installer([](const Names& left_out) {
  for (const DeclaredView* view = all_declared_views; view; view = view->next) {
    if (!left_out.count(name_in(view->source))) define_declared_view(*view);
  }
});

}  // namespace
}  // namespace detail

DeclaredView::DeclaredView(const char* schema, const char* source)
    : schema(schema), source(source), next(std::exchange(detail::all_declared_views, this)) {}

}  // namespace GENERATED

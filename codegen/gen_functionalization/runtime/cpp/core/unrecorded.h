// Writes that autograd does not see: under no_grad, or through detach() or another dtype.
// In eager they leave the tensor's history as it was. Here the tensor gets a new value, which
// must be given the history of the old one. The innermost autograd is told so directly.
// An outer transform and a traced graph understand only arithmetic: new - (detach(old) - old).
#pragma once

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "values.h"

namespace GENERATED::detail {
namespace {

// Unlike detach, detach_copy records a derivative that raises.
struct WithoutDerivatives {
  c10::NoGradGuard backward;
  c10::AutoFwGradMode forward{false};
};

Tensor detached(const Tensor& value, bool reapply, bool may_be_tracked = false) {
  if (reapply) return value.detach();
  // Run from a graph, which keeps no grad mode, a change of dtype still stops the gradient.
  if ((may_be_tracked || value.requires_grad()) && is_strided(value))
    return at::view_copy(without_bits(value), value.scalar_type());
  const WithoutDerivatives guard;
  return at::detach_copy(value);
}

// Whether the arithmetic is wanted for a graph. With `always`, even if `old` has no history
// while it is traced.
enum class InGraphs { never, if_tracked, always };

// Zeros with the negated derivatives of `value`. Where that is not finite, the difference is
// NaN, and is scattered onto one element among zeros: a zero wins, and all get the gradient.
Tensor zero_with(const Tensor& value, bool reapply) {
  const Tensor zero = detached(value, reapply, has_proxy_mode()).sub(value),
               none = at::zeros_like(zero);
  const Tensor rivals = at::stack({none, zero, none, none}, -1);
  const Tensor index = at::zeros_like(rivals, at::dtype(at::kLong));
  const Tensor winner = at::zeros_like(rivals).scatter(-1, index, rivals).sum(-1);
  return zero.where(zero.eq(0), winner.where(winner.eq(0), 0));
}

Tensor with_history_of(const Tensor& old, Tensor value, bool reapply, InGraphs in_graphs) {
  const bool may_get_one =
      in_graphs == InGraphs::always && (old.is_floating_point() || old.is_complex());
  if (!(needs_gradient(old) || may_get_one) || value.is_same(old)) return value;
  const c10::AutoGradMode guard(true);
  const bool is_told_later =
      in_graphs != InGraphs::never || old.key_set().has(DispatchKey::FuncTorchGradWrapper);
  if (!old.requires_grad() || (!old.is_leaf() && is_told_later)) {
    value = detached(value, reapply, has_proxy_mode()).sub(zero_with(old, reapply));
  } else if (value.requires_grad() || value.is_view()) {
    value = detached(value, reapply);
  }
  if (!old.requires_grad()) return value;
  autograd::set_history(value, backward_node("unrecorded write", autograd::collect_next_edges(old),
                                             [](const Tensors& gradients) { return gradients; }));
  return value;
}

// The same with tangents too, which no_grad leaves on, but detach and another dtype do not.
Tensor with_derivatives_of(const Tensor& old, Tensor value, bool reapply, InGraphs in_graphs) {
  if (in_graphs == InGraphs::never && has_tangent(old)) in_graphs = InGraphs::if_tracked;
  if (needs_gradient(old) || (in_graphs == InGraphs::always && !has_derivatives(old)))
    return with_history_of(old, value, reapply, in_graphs);
  if (value.is_same(old) || !(has_derivatives(old) || has_derivatives(value))) return value;
  value = detached(value, reapply);
  if (has_tangent(old)) {
    give_tangent_of(old, value);
  } else if (has_derivatives(old)) {  // a tangent, inside vmap's wrapper
    value = value.sub(zero_with(old, reapply));
  }
  return value;
}

}  // namespace
}  // namespace GENERATED::detail

// The links of a chain of views. Each can take its view of a base, and put a
// changed view back.
#pragma once

#include "../compat/links.h"
#include "../compat/wrapper.h"
#include "unrecorded.h"

namespace GENERATED::detail {
namespace {

// Chains may also hold PyTorch's links and those of other generated libraries.
class Step : public ViewMeta {
 public:
  // AOTAutograd caches no graph whose views it would have to replay from links
  // that it cannot pickle. It replays none that claim symbolic inputs.
  Step() : ViewMeta(/*has_symbolic_inputs=*/true) {}

  // Eager's geometry of the base and of the view. Unless the step is `located`,
  // `after` is only that of the value.
  Geometry before;
  Geometry after;
  bool located = true;

  bool reapply = reapplies_views();
  bool can_replay = true;  // on real tensors, after tracing
  bool hides_gradient = false;
  InGraphs in_graphs = InGraphs::never;  // for writes through it, if it does
  bool sizes_vary = false;           // they depend on data, and a tracer takes them for constants
  bool needs_eager_strides = false;  // of its base, where PyTorch's link takes it
  std::optional<WeakImpl> root;      // on the first step: the tensor that it was taken of

  void allow_replay() { has_symbolic_inputs = !can_replay; }

  Tensor forward(const Tensor& base) final {
    allow_replay();  // the storage has been written to
    const Replaying mark;
    const c10::AutoGradMode guard(grad_mode_.value_or(c10::GradMode::is_enabled()));
    if (!written_.defined()) return take(base);
    return with_derivatives_of(written_, detached(take(base), reapply), reapply, in_graphs);
  }

  Tensor reverse(const Tensor& base, const Tensor& view) final {
    check_writable();
    const Tensor result =
        needs_positions(base, view)
            ? shaper().stored_at(base, take(shaper().positions_in(base)), view, repeats())
            : put(base, view);
    if (!hides_gradient) return result;
    if (c10::GradMode::is_enabled() && has_derivatives(view)) written_ = view;
    return with_derivatives_of(base, result, reapply, in_graphs);
  }

  Shaper shaper() const { return {reapply, sizes_vary}; }

  virtual Tensor take(const Tensor& base) = 0;
  virtual Tensor put(const Tensor& base, const Tensor& view) = 0;
  virtual void check_writable() const {}

  // Whether the view may hold an element of its base more than once.
  virtual bool repeats() const { return false; }

  // Whether `put` would be wrong, so that a write must say which elements it reached.
  virtual bool needs_positions(const Tensor& /*base*/, const Tensor& /*view*/) const {
    return repeats();
  }

  // Whether `reverse` reads the base, or may be given an undefined tensor.
  virtual bool needs_base() const { return true; }

  // Whether it only chooses among the elements of its base.
  virtual bool only_selects() const { return before.strided && before.reads_like(after); }

  virtual bool adds_elements() const { return false; }

  bool has_current_modes() const {
    return grad_mode_ == c10::GradMode::is_enabled() && reapply == reapplies_views();
  }

  // Whether `before` and `after` say all that there is to know of it.
  bool is_just_geometry() const {
    return located && !hides_gradient && !sizes_vary && only_selects() && before.concrete() &&
           after.concrete() && has_current_modes();
  }

 private:
  // A view that hides its base's history can get one of its own from a write.
  Tensor written_;

  // A view is replayed whenever it is next used, perhaps under no_grad.
  std::optional<bool> grad_mode_ =
      under_transform() ? std::optional(c10::GradMode::is_enabled()) : std::nullopt;
};

// The class of nearly all links, which is found faster than by a cast.
const std::type_info* commonest_step = nullptr;

inline Step* as_step(const Link& link) {
  ViewMeta& meta = *link;
  if (&typeid(meta) == commonest_step) return static_cast<Step*>(&meta);
  return dynamic_cast<Step*>(&own_of(link));
}

bool has_grown(const Chain& chain) {
  return std::any_of(chain.begin(), chain.end(), [](const Link& link) {
    return as_step(link) && as_step(link)->adds_elements();
  });
}

}  // namespace
}  // namespace GENERATED::detail

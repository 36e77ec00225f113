// Carrying a write through a chain of views to the root.
#pragma once

#include "aliases.h"

namespace GENERATED::detail {
namespace {

// One write through a whole chain of views. It waits in the storage's queue, as
// a single link, until an alias is read.
class WriteBack : public ViewMeta {
 public:
  explicit WriteBack(Chain chain) : ViewMeta(false), chain_(std::move(chain)) {}
  WriteBack(Chain chain, const WriteBack& modes)
      : ViewMeta(false),
        chain_(std::move(chain)),
        grad_mode_(modes.grad_mode_),
        reapply_(modes.reapply_) {
    in_graphs = modes.in_graphs;
  }

  // Set where the view holds each element once: it then reads as what was written.
  bool reads_back = false;
  InGraphs in_graphs = InGraphs::never;  // if it is under no_grad

  const Chain& chain() const { return chain_; }
  bool grad_was_enabled() const { return grad_mode_; }

  Tensor forward(const Tensor& root) override { return replayed(root, chain_); }

  Tensor reverse(const Tensor& root, const Tensor& written) override {
    const Replaying mark;
    const c10::AutoGradMode guard(grad_mode_);
    size_t needed = chain_.size();
    while (needed > 1 && as_step(chain_[needed - 1]) && !as_step(chain_[needed - 1])->needs_base())
      --needed;
    std::vector<Tensor> bases{root};
    for (size_t i = 0; i + 1 < needed; ++i) bases.push_back(own_of(chain_[i]).forward(bases[i]));
    bases.resize(chain_.size());

    Tensor value = written;
    for (size_t end = chain_.size(); end > 0;) {
      const size_t first = first_needing_positions(bases, end, value);
      value = first + 1 < end ? stored_through(bases[first], first, end, value)
                              : own_of(chain_[first]).reverse(bases[first], value);
      end = first;
    }

    // PyTorch takes the strides of the root from its value.
    const Step* step = chain_.empty() ? nullptr : as_step(chain_[0]);
    if (step && step->before.is_like_new()) value = laid_out_like_new(value);
    return grad_mode_ ? value : with_history_of(root, value, reapply_, in_graphs);
  }

 protected:
  Chain chain_;
  bool grad_mode_ = c10::GradMode::is_enabled();
  bool reapply_ = reapplies_views();

 private:
  // Among the links just before `end` that only select elements, the first whose
  // inverse must know which were written. If there is none, the last link.
  size_t first_needing_positions(const std::vector<Tensor>& bases, size_t end,
                                 const Tensor& value) const {
    size_t first = end - 1;
    for (size_t i = end; i-- > 0;) {
      const Step* step = as_step(chain_[i]);
      if (step == nullptr || !step->only_selects() || step->hides_gradient) break;
      if (step->needs_positions(bases[i], value)) first = i;
    }
    return first;
  }

  Tensor stored_through(const Tensor& base, size_t first, size_t end, const Tensor& value) const {
    const Shaper shaper = as_step(chain_[first])->shaper();
    Tensor positions = shaper.positions_in(base);
    for (size_t i = first; i < end; ++i) positions = as_step(chain_[i])->take(positions);
    const Step& last = *as_step(chain_[end - 1]);
    return shaper.stored_at(base, positions, value, !last.located || may_repeat(last.after));
  }
};

}  // namespace
}  // namespace GENERATED::detail

// Giving a functional tensor a new value, and carrying that to its aliases.
#pragma once

#include "aliases.h"

namespace GENERATED::detail {
namespace {

// One write through a whole chain of views. It waits in the storage's queue, as
// a single link, until an alias is read.
class WriteBack final : public ViewMeta {
 public:
  explicit WriteBack(Chain chain) : ViewMeta(false), chain_(std::move(chain)) {}

  // Set where the view holds each element once: it then reads as what was written.
  bool reads_back = false;

  const Chain& chain() const { return chain_; }
  bool grad_was_enabled() const { return grad_mode_; }

  Tensor forward(const Tensor& root) override { return replayed(root, chain_); }

  Tensor reverse(const Tensor& root, const Tensor& written) override {
    const c10::AutoGradMode guard(grad_mode_);
    std::vector<Tensor> bases{root};
    for (size_t i = 0; i + 1 < chain_.size(); ++i) bases.push_back(chain_[i]->forward(bases[i]));

    Tensor value = written;
    for (size_t end = chain_.size(); end > 0;) {
      const size_t first = first_needing_positions(bases, end, value);
      value = first + 1 < end ? stored_through(bases[first], first, end, value)
                              : chain_[first]->reverse(bases[first], value);
      end = first;
    }
    if (!grad_mode_) value = with_history_of(root, value, reapply_);
    // PyTorch takes the strides of the root from its value.
    const Step* step = as_step(chain_[0]);
    return step && step->before.is_plain() ? plain(value) : value;
  }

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
    Tensor positions = as_step(chain_[first])->positions_in(base);
    for (size_t i = first; i < end; ++i) positions = as_step(chain_[i])->take(positions);
    const Step& last = *as_step(chain_[end - 1]);
    return stored_at(base, positions, value, !last.located || may_repeat(last.after), reapply_);
  }

  Chain chain_;
  bool grad_mode_ = c10::GradMode::is_enabled();
  bool reapply_ = reapplies_views();
};

// The newest pending write, if its view reads as what was written.
const WriteBack* newest_write(SharedStorage& storage) {
  const auto& updates = pending_updates(storage);
  if (updates.empty() || updates.back().view_metas.size() != 1) return nullptr;
  const ViewMeta& link = *updates.back().view_metas[0];
  const auto* write =
      &typeid(link) == &typeid(WriteBack) ? static_cast<const WriteBack*>(&link) : nullptr;
  return write && write->reads_back ? write : nullptr;
}

// After a write under no_grad, only the root knows the history of the view.
const WriteBack* readable_write(SharedStorage& storage) {
  const WriteBack* write = newest_write(storage);
  return write && (write->grad_was_enabled() || !storage.base().requires_grad()) ? write : nullptr;
}

// The current value of any tensor, in whatever layout is at hand.
Tensor current(const Tensor& tensor) {
  if (!is_functional(tensor)) return tensor;
  Wrapper& wrapper = wrapper_of(tensor);
  const WriteBack* write = readable_write(storage_of(wrapper));
  if (write && write->chain() == chain_of(wrapper))
    return pending_updates(storage_of(wrapper)).back().new_val;
  return synced(tensor);
}

void count_mutation(Wrapper& wrapper) {
  wrapper.mark_mutation();
  // The forward of an autograd Function turns both modes off, and then records its writes.
  const bool is_unrecorded =
      !c10::GradMode::is_enabled() && c10::AutogradState::get_tls_state().get_fw_grad_mode();
  if (is_unrecorded || c10::InferenceMode::is_enabled()) {
    wrapper.mark_mutation_during_no_grad_or_inference_mode();
  }
}

void write_to_root(const Tensor& tensor, Tensor value) {
  Wrapper& wrapper = wrapper_of(tensor);
  const Geometry geometry = geometry_of(tensor);
  const Tensor& old = root_value(wrapper);
  if (!c10::GradMode::is_enabled() && under_transform()) {
    value = with_history_of(old, value, reapplies_views());
  }
  storage_of(wrapper).add_update(value, {});
  set_value(wrapper, root_value(wrapper));
  mark_up_to_date(wrapper);
  if (!geometry.describes(value)) present(wrapper, geometry);
}

// Brings a root with an unusual layout up to date before PyTorch does, which
// would give it the strides of its new value.
void keep_root_layout(Wrapper& view) {
  const Step* first = as_step(chain_of(view)[0]);
  if (first == nullptr || !first->root || !first->before.concrete() || first->before.is_plain())
    return;
  note_root(storage_of(view), first->before);
  if (auto impl = first->root->lock()) {
    const Tensor root(std::move(impl));
    if (&storage_of(wrapper_of(root)) == &storage_of(view)) synced(root);
  }
}

void write_to_view(const Tensor& tensor, const Tensor& value) {
  Wrapper& wrapper = wrapper_of(tensor);
  SharedStorage& storage = storage_of(wrapper);
  auto write = std::make_shared<WriteBack>(chain_of(wrapper));
  write->reads_back = true;
  for (const Link& link : chain_of(wrapper)) {
    const Step* step = as_step(link);
    if (step) step->check_writable();
    if (!step || step->repeats()) write->reads_back = false;
  }
  // A hundred writes to one view need one write-back.
  const WriteBack* earlier = newest_write(storage);
  if (earlier && earlier->chain() == chain_of(wrapper) &&
      earlier->grad_was_enabled() == c10::GradMode::is_enabled())
    drop_newest_update(storage);
  storage.add_update(value, {std::move(write)});
  keep_root_layout(wrapper);
  // A compiler attributes each node to the operator that was being traced.
  if (!under_transform()) synced(tensor);
}

// `value` has the shape and dtype of `tensor`.
void assign(const Tensor& tensor, const Tensor& value) {
  const SkipFunctionalize guard;
  Wrapper& wrapper = wrapper_of(tensor);
  const Tensor old = wrapper.value();
  if (SharedStorage& storage = storage_of(wrapper);
      storage.generation() == 0 && under_transform() && possible_input(storage).defined()) {
    if (Notes* notes = notes_of(storage, /*create=*/true)) notes->input = possible_input(storage);
  }
  if (chain_of(wrapper).empty()) {
    write_to_root(tensor, value);
  } else {
    write_to_view(tensor, value);
  }
  count_mutation(wrapper);
  if (old.is_xla()) donate_buffer(old, synced(tensor));
}

}  // namespace
}  // namespace GENERATED::detail

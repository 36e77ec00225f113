// Giving a functional tensor a new value, and carrying that to its aliases.
#pragma once

#include "pieces.h"

namespace GENERATED::detail {
namespace {

// The newest pending write, if its view reads as what was written.
inline const WriteBack* newest_write(SharedStorage& storage) {
  const auto& updates = pending_updates(storage);
  if (updates.empty() || updates.back().view_metas.size() != 1) return nullptr;
  const ViewMeta& link = *updates.back().view_metas[0];
  const bool is_ours = &typeid(link) == &typeid(WriteBack) || &typeid(link) == &typeid(PieceWrites);
  const auto* write = is_ours ? static_cast<const WriteBack*>(&link) : nullptr;
  return write && write->reads_back ? write : nullptr;
}

// After a write under no_grad, only the root knows the history of the view.
inline const WriteBack* readable_write(SharedStorage& storage) {
  const WriteBack* write = newest_write(storage);
  if (write == nullptr || write->grad_was_enabled()) return write;
  return write->in_graphs == InGraphs::always || needs_gradient(storage.base()) ? nullptr : write;
}

// The current value of any tensor, in whatever layout is at hand.
Tensor current(const Tensor& tensor) {
  if (!is_functional(tensor)) return tensor;
  Wrapper& wrapper = wrapper_of(tensor);
  const WriteBack* write = readable_write(storage_of(wrapper));
  if (write && write->chain() == chain_of(wrapper))
    return pending_updates(storage_of(wrapper)).back().new_val;
  if (const PieceWrites* writes = collected_writes(storage_of(wrapper))) {
    if (Tensor value = read_beside(*writes, wrapper); value.defined()) return value;
  }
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

// Some functional forms return a contiguous tensor, and later operators would follow that.
Tensor in_order_of(const Tensor& old, const Geometry& geometry, const Tensor& written) {
  // With symbolic sizes, PyTorch's wrapper can report no strides but those of its value.
  if (geometry.symbolic() && under_transform()) return restrided(written, geometry);
  const Tensor value = in_format_of(geometry, written);
  const bool had_order = under_transform() && geometry.concrete() && is_strided(value) &&
                         geometry.has_strides_of(old) && !geometry.is_contiguous();
  return had_order ? restrided(value, packed(geometry)) : value;
}

void write_to_root(const Tensor& tensor, Tensor value) {
  Wrapper& wrapper = wrapper_of(tensor);
  const Geometry geometry = geometry_of(tensor);
  const Tensor& old = root_value(wrapper);
  if (!geometry.describes(value)) value = in_order_of(old, geometry, value);
  if (!c10::GradMode::is_enabled() && under_transform()) {
    value = with_history_of(old, value, reapplies_views(), in_graphs(storage_of(wrapper)));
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
  if (first == nullptr || !first->root || !first->before.concrete() || first->before.is_like_new())
    return;
  note_root(storage_of(view), first->before);
  if (auto impl = first->root->lock()) {
    const Tensor root(std::move(impl));
    if (&storage_of(wrapper_of(root)) == &storage_of(view)) synced(root);
  }
}

// PyTorch brings a view up to date by its own link, which may fail on other strides than eager's.
void sync_strided_views(SharedStorage& storage) {
  Notes* notes = notes_of(storage);
  if (notes == nullptr) return;
  std::erase_if(notes->strided_views, [](const WeakImpl& view) { return view.expired(); });
  for (const WeakImpl& weak : notes->strided_views) {
    const Tensor view(weak.lock());
    const Chain& chain = chain_of(wrapper_of(view));
    const Step* first = chain.empty() ? nullptr : as_step(chain[0]);
    if (!first || !first->before.describes(storage.base())) synced(view);
  }
}

void write_to_view(const Tensor& tensor, const Tensor& value) {
  Wrapper& wrapper = wrapper_of(tensor);
  SharedStorage& storage = storage_of(wrapper);
  bool reads_back = true;
  for (const Link& link : chain_of(wrapper)) {
    const Step* step = as_step(link);
    if (step) step->check_writable();
    if (!step || step->repeats()) reads_back = false;
  }
  // A hundred writes to one view need one write-back.
  const WriteBack* earlier = collected_writes(storage) ? nullptr : newest_write(storage);
  if (earlier && earlier->chain() == chain_of(wrapper) &&
      earlier->grad_was_enabled() == c10::GradMode::is_enabled()) {
    drop_newest_update(storage);
  } else if (collect_write(wrapper, value)) {
    const Geometry& root = as_step(chain_of(wrapper)[0])->before;
    if (!root.is_like_new()) note_root(storage, root);
    return;
  }
  auto write = std::make_shared<WriteBack>(chain_of(wrapper));
  write->reads_back = reads_back;
  if (!c10::GradMode::is_enabled() && under_transform()) write->in_graphs = in_graphs(storage);
  storage.add_update(value, {std::move(write)});
  keep_root_layout(wrapper);
  // A compiler attributes each node to the operator that was being traced.
  if (!under_transform()) synced(tensor);
}

// `value` has the shape and dtype of `tensor`.
void assign(const Tensor& tensor, Tensor value) {
  const SkipFunctionalize guard;
  // Out of place, a complex number gives the tangent a wider dtype.
  if (value.is_complex() && value.dim() == 0 && has_tangent(value)) value = converted(value, value);
  Wrapper& wrapper = wrapper_of(tensor);
  const Tensor old = wrapper.value();
  SharedStorage& storage = storage_of(wrapper);
  note_input(storage);
  Notes* notes = notes_of(storage);
  if (notes) notes->last_written_view.reset();
  const bool may_be_shared = notes && notes->input.defined() && protocol->before_write;
  if (may_be_shared) protocol->before_write(tensor);
  if (chain_of(wrapper).empty()) {
    write_to_root(tensor, value);
  } else {
    write_to_view(tensor, value);
    if (Notes* made = has_derivatives(value) ? notes_of(storage, /*create=*/true) : nullptr)
      made->last_written_view.emplace(tensor.getIntrusivePtr());
  }
  if (may_be_shared) protocol->after_write(tensor);
  count_mutation(wrapper);
  if (!under_transform()) sync_strided_views(storage);
  if (old.is_xla()) donate_buffer(old, synced(tensor));
}

}  // namespace
}  // namespace GENERATED::detail

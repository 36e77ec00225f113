// torch.func.functionalize wraps each input by itself, and knows nothing of the memory that they
// share. A kernel does: it sees which of the caller's tensors a storage began as.
//
// An input is followed from the moment that its value is no longer the caller's memory: when it
// is written to, or a view of it is a copy. A write puts its neighbours behind, with an update in
// their queues that catches up when they are next read.
#pragma once

#include "overlay.h"

namespace GENERATED::detail {
namespace {

std::shared_ptr<Input> followed(SharedStorage& storage) {
  const Notes* notes = notes_of(storage);
  return notes ? std::static_pointer_cast<Input>(notes->shared_input) : nullptr;
}

// Waits in the queue of the input's storage.
class CatchUp final : public ViewMeta {
 public:
  explicit CatchUp(Input& input) : ViewMeta(false), input_(input) {}

  Tensor forward(const Tensor& root) override { return root; }

  Tensor reverse(const Tensor& root, const Tensor& /*unused*/) override {
    std::vector<const Input*> sources;
    for (const auto& other : neighbours_of(input_)) {
      if (other->written_at > input_.caught_up_at) sources.push_back(other.get());
    }
    std::sort(sources.begin(), sources.end(),
              [](auto* a, auto* b) { return a->written_at < b->written_at; });
    const Replaying mark;
    const c10::AutoGradMode guard(!c10::InferenceMode::is_enabled());
    const Tensor value = overlaid(input_, root, sources, reapply_);
    input_.caught_up_at = input_.memory->time;
    input_.is_behind = false;
    return value;
  }

 private:
  Input& input_;
  bool reapply_ = reapplies_views();
};

// Another's kernel, as one in Python, writes to the wrapper and tells nobody.
bool has_unknown_write(const Input& input) {
  return input.storage &&
         input.storage->generation() >
             std::max(input.generation, notes_of(*input.storage)->unwritten_generation);
}

void put_behind(Input& input) {
  if (std::exchange(input.is_behind, true)) return;
  SharedStorage& storage = *input.storage;
  note_root(storage, Geometry(input.tensor));
  const bool is_known = !has_unknown_write(input);
  storage.add_update(storage.base(), {std::make_shared<CatchUp>(input)});
  if (is_known) input.generation = storage.generation();
  if (is_known && input.written_at == 0)
    notes_of(storage)->unwritten_generation = storage.generation();
}

// The elements around an input are read once, and go back all together.
void check_claim(const Input& claim, const Input& other) {
  if (!claim.reached_from || claim.reached_from.get() == &other) return;
  TORCH_CHECK_NOT_IMPLEMENTED(
      other.written_at == 0 && !(claim.is_written_back && claim.reached_from->written_at > 0),
      "functionalization cannot let resize_ or as_strided reach from one input into another, "
      "where one of them is written to. Pass in the tensor that owns the whole storage.");
}

// Lets `reader` know of the writes to `writer`.
void tell(Input& writer, Input& reader) {
  check_claim(writer, reader);
  check_claim(reader, writer);
  if (writer.written_at == 0 || !reader.storage) return;
  if (!writer.written.defined()) {
    writer.storage->apply_updates();
    writer.written = writer.storage->base();
  }
  put_behind(reader);
}

void introduce(const std::shared_ptr<Input>& input) {
  for (const auto& other : input->memory->meeting(input->bytes)) {
    input->neighbours.push_back(other);
    other->neighbours.push_back(input);
    tell(*other, *input);
  }
  input->memory->add(input);
}

void follow(SharedStorage& storage) {
  const Tensor tensor = possible_input(storage);
  if (!tensor.defined() || !under_transform() || followed(storage) || !memory_id(tensor)) return;
  Notes* notes = notes_of(storage, /*create=*/true);
  if (notes == nullptr) return;
  const auto input =
      std::make_shared<Input>(Input{.memory = Memory::of(memory_id(tensor), /*create=*/true),
                                    .bytes = bytes_held_by(tensor),
                                    .storage = &storage,
                                    .tensor = tensor,
                                    .geometry = in_memory(tensor, Geometry(tensor))});
  notes->input = tensor;
  notes->shared_input = input;
  input->generation = storage.generation();
  introduce(input);
}

std::shared_ptr<void> claim(const Tensor& tensor, const Geometry& part, bool is_written_back) {
  follow(storage_of(wrapper_of(tensor)));
  const auto input = followed(storage_of(wrapper_of(tensor)));
  if (!input) return nullptr;
  const auto claim =
      std::make_shared<Input>(Input{.memory = input->memory,
                                    .bytes = in_memory(input->tensor, part).in_bytes(),
                                    .reached_from = input,
                                    .is_written_back = is_written_back});
  introduce(claim);
  return claim;
}

void announce_write(Input& input) {
  if (input.is_behind) input.storage->apply_updates();
  input.written = Tensor();
  input.generation = input.storage->generation();
  input.caught_up_at = input.written_at = ++input.memory->time;
  for (const auto& other : neighbours_of(input)) {
    tell(input, *other);
    if (other->reached_from.get() != &input) continue;
    for (const auto& beyond : neighbours_of(*other)) check_claim(*other, *beyond);
  }
}

void announce_unknown_writes(const Inputs& inputs) {
  for (const auto& input : inputs) {
    if (has_unknown_write(*input)) announce_write(*input);
  }
}

void after_write(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  const auto input = followed(storage_of(wrapper));
  if (!input) return;
  if (input->repeats)
    storage_of(wrapper).add_update(
        with_repeats_updated(input->geometry, input->written, root_value(wrapper)), {});
  announce_write(*input);
}

void before_write(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  follow(storage_of(wrapper));
  const auto input = followed(storage_of(wrapper));
  if (!input) return;
  input->repeats = input->geometry.concrete() && may_repeat(input->geometry);
  if (input->is_behind || input->repeats) root_value(wrapper);
  if (input->repeats) input->written = root_value(wrapper);
}

}  // namespace
}  // namespace GENERATED::detail

// torch.func.functionalize wraps each input by itself, and knows nothing of the memory that they
// share. A kernel does: it sees which of the caller's tensors a storage began as.
//
// An input is followed from the moment that its value is no longer the caller's memory: when it
// is written to, or a view of it is a copy. A write puts its neighbours behind, with an update in
// their queues that catches up when they are next read. Any other tensor is looked up when an
// operator uses it, and is followed from then on if a write concerns it.
#pragma once

#include "../core/registry.h"
#include "../views/chains.h"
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
    for (const auto& weak : input_.neighbours) {
      const auto other = weak.lock();
      if (other && other->written_at > input_.caught_up_at) sources.push_back(other.get());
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

void put_behind(Input& input) {
  if (std::exchange(input.is_behind, true)) return;
  SharedStorage& storage = *input.storage;
  note_root(storage, Geometry(input.tensor));
  storage.add_update(storage.base(), {std::make_shared<CatchUp>(input)});
  if (input.written_at == 0) notes_of(storage)->unwritten_generation = storage.generation();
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

void after_write(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  const auto input = followed(storage_of(wrapper));
  if (!input) return;
  const Tensor old = std::exchange(input->written, Tensor());
  if (input->repeats) {
    input->written = with_repeats_updated(input->geometry, old, root_value(wrapper));
    storage_of(wrapper).add_update(input->written, {});
  }
  if (input->is_behind) root_value(wrapper);
  input->caught_up_at = input->written_at = ++input->memory->time;
  for (const auto& weak : input->neighbours) {
    const auto other = weak.lock();
    if (!other) continue;
    tell(*input, *other);
    if (other->reached_from != input) continue;
    for (const auto& beyond : other->neighbours) {
      if (const auto third = beyond.lock()) check_claim(*other, *third);
    }
  }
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

Inputs inputs_meeting(const Tensor& tensor) {
  const auto memory = Memory::of(memory_id(tensor), /*create=*/false);
  return memory ? memory->meeting(bytes_held_by(tensor)) : Inputs();
}

bool any_written(const Inputs& inputs) {
  return std::any_of(inputs.begin(), inputs.end(), [](const auto& input) {
    return (input->is_written_back ? input->reached_from : input)->written_at > 0;
  });
}

// One tensor that is passed twice gets two wrappers, and an in-place view changes only one.
void check_not_moved_elsewhere(SharedStorage& storage, const Tensor& input) {
  for (const Original& original : originals) {
    const auto impl = original.wrapper.lock();
    SharedStorage* first = as_shared(original.storage);
    if (!impl || first == &storage || !possible_input(*first).is_same(input)) continue;
    const Tensor twin(impl);
    const Geometry now = geometry_of(twin), &before = original.geometry;
    const SharedStorage* home = &storage_of(wrapper_of(twin));
    TORCH_CHECK_NOT_IMPLEMENTED(
        (home == first || home == &storage) && known_equal(now.sizes, before.sizes) &&
            known_equal(now.offset, before.offset) && now.has_strides_of(before.as_meta()),
        "functionalization cannot follow an in-place view, resize_ or set_ of a tensor that is "
        "passed in twice. Pass it in once, or pass a view of it such as x[...].");
  }
}

void look_up(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  SharedStorage& storage = storage_of(wrapper);
  const Tensor input = possible_input(storage);
  if (!input.defined()) return;
  if (is_pytorchs(wrapper) && !wrapper.was_storage_changed())
    check_not_moved_elsewhere(storage, input);
  if (!followed(storage) && any_written(inputs_meeting(input))) follow(storage);
}

// A tensor that the program captured is read through a wrapper, if a write concerns it.
Tensor captured_for_reading(const Tensor& tensor) {
  if (is_functional(tensor) || !any_written(inputs_meeting(tensor))) return tensor;
  const Tensor wrapper = wrapped(tensor);
  notes_of(storage_of(wrapper_of(wrapper)), /*create=*/true)->input = tensor;
  follow(storage_of(wrapper_of(wrapper)));
  return wrapper;
}

// It is written to at once, which an input sees only while its value is that memory.
void before_write_to_captured(const Tensor& tensor) {
  for (const auto& input : is_functional(tensor) ? Inputs() : inputs_meeting(tensor)) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        input->storage && input->written_at == 0 && input->caught_up_at == 0 &&
            !any_written(inputs_meeting(input->tensor)),
        "functionalization cannot write to a captured tensor that shares memory with an input that "
        "has been written to. Pass it in as an input too.");
    put_behind(*input);
  }
}

// At its end, torch.func.functionalize copies each input's last value into it. Returns nothing
// for any other write to `target`, and otherwise whether the copy has been dealt with.
std::optional<bool> serve_write_back(const OperatorHandle& op, Stack& stack, const Tensor& target) {
  const Arguments given = arguments_of(op, stack);
  bool is_write_back = false, is_needed = false;
  for (const auto& input : inputs_meeting(target)) {
    if (!input->tensor.is_same(target) || input->storage->base().is_same(target)) continue;
    check_not_moved_elsewhere(*input->storage, target);
    if (!given[1].isTensor() || !given[1].toTensor().is_same(input->storage->base())) continue;
    is_write_back = true;
    is_needed = is_needed || input->written_at > 0;
  }
  if (mend_write_back(op, stack)) return true;
  if (!is_write_back) return std::nullopt;
  // An input that has only caught up gets those writes through the others.
  if (!is_needed) torch::jit::drop(stack, given.size() - 1);
  return !is_needed;
}

bool before_call(const OperatorHandle& op, Stack& stack) {
  if (!under_transform() || Replaying::is_running()) return false;
  const Arguments given = arguments_of(op, stack);
  bool any_captured = false, any_functional = false;
  each_tensor(given, [&](const Tensor& tensor) {
    (is_functional(tensor) ? any_functional : any_captured) = true;
    if (is_functional(tensor)) look_up(tensor);
  });
  if (!any_captured) return false;
  const auto& arguments = op.schema().arguments();
  if (!any_functional && given.size() > 1 && given[0].isTensor() && is_written(arguments[0])) {
    if (const auto served = serve_write_back(op, stack, Tensor(given[0].toTensor())))
      return *served;
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    IValue& value = stack[stack.size() - arguments.size() + i];
    if (arguments[i].alias_info() == nullptr) {
      value = map_tensors(value, captured_for_reading);
    } else if (is_written(arguments[i]) && !op.hasTag(at::Tag::inplace_view)) {
      each_tensor(value, before_write_to_captured);
    }
  }
  return false;
}

// Only a library that sees every operator can follow inputs.
const Installer shared_inputs_installer([](const Names& /*left_out*/) {
  if (!has_all_in_place_views) return;
  protocol->before_call = before_call;
  protocol->before_write = before_write;
  protocol->after_write = after_write;
  protocol->follow = follow;
  claim_outside = claim;
});

}  // namespace
}  // namespace GENERATED::detail

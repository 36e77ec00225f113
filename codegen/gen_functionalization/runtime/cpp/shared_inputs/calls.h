// What every call must ask while inputs are followed. A tensor that is not followed is looked up
// when an operator uses it, and is followed from then on if a write concerns it. That includes
// tensors that the program captured, and the copies with which torch.func.functionalize ends.
#pragma once

#include "../core/registry.h"
#include "../views/chains.h"
#include "following.h"

namespace GENERATED::detail {
namespace {

Inputs inputs_meeting(const Tensor& tensor) {
  const auto memory = Memory::of(memory_id(tensor), /*create=*/false);
  Inputs inputs = memory ? memory->meeting(bytes_held_by(tensor)) : Inputs();
  announce_unknown_writes(inputs);
  return inputs;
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
    const Notes* notes = notes_of(*first);
    const bool is_detached = notes && notes->is_detached && has_derivatives(input);
    TORCH_CHECK_NOT_IMPLEMENTED(
        !is_detached && (home == first || home == &storage) &&
            known_equal(now.sizes, before.sizes) && known_equal(now.offset, before.offset) &&
            now.has_strides_of(before.as_meta()),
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
  if (const auto own = followed(storage)) {
    if (has_unknown_write(*own)) announce_write(*own);
    announce_unknown_writes(neighbours_of(*own));
  } else if (any_written(inputs_meeting(input))) {
    follow(storage);
  }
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

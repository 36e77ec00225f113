// The kernels of views: a new step on the chain of the base.
#pragma once

#include "../core/composites.h"
#include "taking.h"

namespace GENERATED {
namespace detail {
namespace {

// If the newest write went through the very view that is asked for, as in
// `y[i] += x`, that view is made again without bringing the base up to date.
Tensor last_written_view(const View& view, Arguments given) {
  const Tensor& base = given[view.base].toTensor();
  const WriteBack* write = readable_write(storage_of(wrapper_of(base)));
  const Chain& own = chain_of(wrapper_of(base));
  if (write == nullptr || write->chain().size() != own.size() + 1 ||
      !std::equal(own.begin(), own.end(), write->chain().begin()))
    return Tensor();
  auto step = std::dynamic_pointer_cast<OperatorStep>(write->chain().back());
  const Tensor& written = pending_updates(storage_of(wrapper_of(base))).back().new_val;
  if (!step || !step->is_call_of(view, given) || (step->hides_gradient && has_derivatives(written)))
    return Tensor();
  Tensor again = wrap_view(base, {std::move(step), written, own.size()});
  set_generation(wrapper_of(again), 0);
  return again;
}

// Eager resolves the conj and neg bits for a view whose schema does not admit to it.
bool is_copied_first(const OperatorHandle& op, const Tensor& base) {
  return has_bits(base) && !op.schema().hasAnyAliasInfo() &&
         !op.hasKernelForDispatchKey(DispatchKey::Conjugate);
}

// Takes the arguments off the caller's stack, in the order of the view's own schema.
// The stack itself is reused if it can be, because allocating is much of a view's cost.
Stack take_arguments(Frame& frame, Positions positions) {
  if (frame.stack.size() == frame.count && std::is_sorted(positions.begin(), positions.end()))
    return std::exchange(frame.stack, {});
  Stack given;
  for (const int position : positions) given.push_back(frame[position]);
  torch::jit::drop(frame.stack, frame.count);
  return given;
}

// Eager's views follow the history of their base only once the storage has been written to
// again. So the root loses its history, and the views that are up to date keep theirs.
bool detached_root(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  SharedStorage& storage = storage_of(wrapper);
  const Chain& chain = chain_of(wrapper);
  const auto hides = [](const Link& link) {
    return !as_step(link) || as_step(link)->hides_gradient;
  };
  if (!under_transform() || !is_pytorchs(wrapper) || wrapper.was_storage_changed() ||
      std::any_of(chain.begin(), chain.end(), hides))
    return false;
  remember_if_input(tensor, /*moves=*/false);
  Notes* notes = notes_of(storage, /*create=*/true);
  if (notes == nullptr) return false;
  if (auto view = notes->last_written_view ? notes->last_written_view->lock() : nullptr)
    synced(Tensor(std::move(view)));
  const SkipFunctionalize guard;
  const Geometry geometry = geometry_of(tensor);
  notes->is_detached = true;
  set_root_value(storage, detached(root_value(wrapper), reapplies_views()));
  set_value(wrapper, replayed(storage.base(), chain));
  mark_up_to_date(wrapper);
  present(wrapper, geometry);
  return true;
}

// The commonest view is one output of a contiguous tensor that nothing has happened to, with only
// the device below the pass. Its value then tells all, and nothing else is looked at.
bool took_view_directly(Frame& frame, const View& view, Positions positions) {
  constexpr Inverse simple[] = {Inverse::reshape, Inverse::view, Inverse::scatter,
                                Inverse::unpermute};
  Stack& stack = frame.stack;
  if (view.base != 0 || view.copy_only ||
      std::find(simple, std::end(simple), view.inverse) == std::end(simple) ||
      stack.size() != frame.count || !std::is_sorted(positions.begin(), positions.end()))
    return false;
  Wrapper& wrapper = wrapper_of(stack[0].toTensor());
  const Tensor& value = wrapper.value();
  const LocalKeys keys = local_keys();
  if (!has_only_the_device_below(frame, keys) || !needs_only_its_device(value) ||
      !is_untouched_root(wrapper) || !value.is_contiguous() || value.storage_offset() != 0 ||
      !can_have_strides(value) || !reapplies_views())
    return false;
  auto step = std::make_shared<OperatorStep>(view, stack);
  step->before.read(value);
  const Tensor base = std::exchange(stack[0].toTensor(), value);
  {
    const ForceKeys guard(keys.included, kSkippedForViews);
    operator_named(view.view).callBoxed(stack);
  }
  Tensor& output = stack[0].toTensor();
  step->after.read(output);
  output = make_tensor<ViewWrapper>(output, &wrapper, Link(std::move(step)));
  return true;
}

Stack only(Stack room, Tensor result) {
  room.clear();
  room.emplace_back(std::move(result));
  return room;
}

void put_returns(Frame& frame, Stack returns) {
  if (frame.stack.empty()) return frame.stack.swap(returns);
  for (IValue& value : returns) frame.stack.push_back(std::move(value));
}

}  // namespace
}  // namespace detail

void Call::view(const View& view, Positions arguments) {
  using namespace detail;
  Tensor& base = frame_.at(arguments.begin()[view.base]).toTensor();
  if (!is_functional(base)) return call_on_values(frame_, /*wraps_results=*/false);
  if (took_view_directly(frame_, view, arguments)) return;
  if (is_copied_first(frame_.op, base)) base = base.clone();
  shorten_chain(base);
  // A custom view may copy, and then needs the latest value.
  const bool may_wait = view.needs != Needs::strides && view.inverse != Inverse::none;
  const PieceWrites* writes = may_wait ? collected_writes(storage_of(wrapper_of(base))) : nullptr;
  Stack given = take_arguments(frame_, arguments);
  if (view.inverse == Inverse::scatter && !reapplies_views() && is_included(DispatchKey::Python))
    normalize_bounds(operator_named(view.view), given, /*also_constants=*/false);
  if (Tensor again = last_written_view(view, given); again.defined())
    return put_returns(frame_, only(std::move(given), std::move(again)));
  const auto wrap = [](const Tensor& base, const NewView& new_view) {
    return new_view.step ? wrap_view(base, new_view) : wrapped(new_view.value);
  };
  put_returns(frame_, take_views(frame_, view, std::move(given), wrap, writes));
}

void Call::view_in_place(const View& view, Positions arguments) {
  using namespace detail;
  const Tensor base = frame_[arguments.begin()[view.base]].toTensor();
  if (!is_functional(base)) return call_on_values(frame_, /*wraps_results=*/false);
  if (view.inverse == Inverse::detach && detached_root(base))
    return frame_.give(Stack(frame_.op.schema().returns().size(), base));
  shorten_chain(base);
  // The tensor keeps its history, also under no_grad.
  const c10::AutoGradMode guard(c10::GradMode::is_enabled() ||
                                (under_transform() && !c10::InferenceMode::is_enabled()));
  remember_if_input(base);
  remember_call(base, frame_.op, frame_.arguments());
  const auto turn = [](const Tensor& base, const NewView& new_view) {
    if (new_view.step) {
      turn_into_view(base, new_view);
    } else {
      start_afresh(wrapper_of(base), new_view.value);
    }
    return base;
  };
  take_views(frame_, view, take_arguments(frame_, arguments), turn);
  put_returns(frame_, Stack(frame_.op.schema().returns().size(), base));
}

}  // namespace GENERATED

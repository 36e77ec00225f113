// torch.func.functionalize ends by copying each input's last value into it, with
// the strides of that value. That is wrong for an input that was made another view
// of its storage, or of another storage. Its copy passes through this library,
// which then does what eager would have done.
#pragma once

#include <ATen/ops/alias_copy.h>

#include "writes.h"

namespace GENERATED::detail {
namespace {

// A tensor as it was before its first in-place view.
struct Original {
  WeakImpl wrapper;
  c10::Storage storage;
  Geometry geometry;
  int64_t version;                                           // of the input, with that view counted
  std::vector<std::pair<OperatorHandle, Stack>> calls = {};  // without the tensor itself
};

thread_local std::vector<Original> originals;

void forget_dead_originals() {
  const auto is_dead = [](const Original& original) { return original.wrapper.expired(); };
  originals.erase(std::remove_if(originals.begin(), originals.end(), is_dead), originals.end());
}

void remember_if_input(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  if (!under_transform() || !is_pytorchs(wrapper) || !is_strided(tensor)) return;
  if (!possible_input(storage_of(wrapper)).defined() || !chain_of(wrapper).empty() ||
      wrapper.was_storage_changed())
    return;
  forget_dead_originals();
  const WeakImpl weak(tensor.getIntrusivePtr());
  if (!originals.empty() && originals.back().wrapper == weak) return;
  SharedStorage& storage = storage_of(wrapper);
  const Tensor input = possible_input(storage);
  // Eager counts the change now. At the end it would spoil what derivatives have saved since.
  if (!input.is_inference()) bump_version(input);
  // `.data` holds the input itself, and must not change with it.
  const bool has_aliases = storage_if_any(tensor).use_count() > 1;
  if (Notes* notes =
          has_aliases && storage.generation() == 0 ? notes_of(storage, /*create=*/true) : nullptr) {
    const SkipFunctionalize guard;
    notes->input = input;
    storage.add_update(reapplies_views() ? input.alias() : at::alias_copy(input), {});
    notes->unwritten_generation = storage.generation();
  }
  originals.push_back({weak, storage_if_any(tensor), geometry_of(tensor),
                       input.is_inference() ? 0 : input._version()});
}

// vmap cannot move a tensor by its strides, so there the input's in-place views are taken again.
void remember_call(const Tensor& tensor, const OperatorHandle& op, Arguments arguments) {
  if (!is_aten(op.operator_name()) || !is_wrapped_by_transform(wrapper_of(tensor).value())) return;
  for (Original& original : originals) {
    if (original.wrapper == WeakImpl(tensor.getIntrusivePtr()))
      original.calls.emplace_back(op, arguments.slice(1).vec());
  }
}

void move_to(const Tensor& input, const Geometry& geometry) {
  if (known_equal(geometry.sizes, input.sym_sizes()) && geometry.describes(input)) return;

  const c10::Storage& storage = storage_if_any(input);
  if (storage && geometry.concrete() && storage.sym_nbytes() < bytes_of(geometry).second) {
    input.resize__symint(end_of(geometry) - input.sym_storage_offset());
  }
  const bool keeps_offset = known_equal(geometry.offset, input.sym_storage_offset());
  input.as_strided__symint(geometry.sizes, geometry.strides,
                           keeps_offset ? std::nullopt : std::optional(geometry.offset));
}

void write_back(const Tensor& input, const Original& original, const Tensor& tensor) {
  const SkipFunctionalize guard;
  SharedStorage& storage = *as_shared(original.storage);
  Wrapper& wrapper = wrapper_of(tensor);
  if (was_written(storage)) {
    storage.apply_updates();
    move_to(input, original.geometry);
    input.copy_(storage.base());
  }
  if (&storage != &storage_of(wrapper)) {
    // It was passed twice, and has been set to itself.
    if (possible_input(storage_of(wrapper)).is_same(input)) {
      move_to(input, geometry_of(tensor));
      input.copy_(wrapper.value());
      return;
    }
    input.set_(restrided(wrapper.value(), geometry_of(tensor)));
    return;
  }
  for (auto [op, arguments] : original.calls) {
    arguments.insert(arguments.begin(), input);
    op.callBoxed(arguments);
  }
  move_to(input, geometry_of(tensor));
  if (was_written(storage) && has_grown(chain_of(wrapper))) input.copy_(wrapper.value());
  if (!was_written(storage) && !input.is_inference()) set_version(input, original.version);
  const auto detaches = [](const Link& link) {
    return as_step(link) && as_step(link)->hides_gradient;
  };
  const Chain& chain = chain_of(wrapper);
  if ((input.requires_grad() || has_tangent(input)) && !input.is_view() &&
      std::any_of(chain.begin(), chain.end(), detaches))
    input.detach_();
}

// Whether the argument is the value, as for the copy, or its sizes, as for the calls before it.
bool stands_for(const IValue& argument, const Tensor& value) {
  if (argument.isTensor()) return value.is_same(argument.toTensor());
  return (argument.isIntList() || argument.isSymIntList()) &&
         known_equal(argument.toSymIntVector(), value.sym_sizes());
}

// Returns true if the call, on tensors that are not functional, was part of such a copy.
bool mend_write_back(const OperatorHandle& op, Stack& stack) {
  if (originals.empty()) return false;
  forget_dead_originals();
  // The program cannot name the value of a wrapper, so no other call has these arguments.
  const Arguments given = arguments_of(op, stack);
  if (given.size() < 2 || !given[0].isTensor() || !is_written(op.schema().arguments()[0]))
    return false;
  const Tensor input = given[0].toTensor();
  for (auto found = originals.begin(); found != originals.end(); ++found) {
    const auto impl = found->wrapper.lock();
    if (!impl || !possible_input(*as_shared(found->storage)).is_same(input) ||
        !stands_for(given[1], wrapper_of(Tensor(impl)).value()))
      continue;
    if (given[1].isTensor()) {
      const Original original = std::move(*found);
      originals.erase(found);
      write_back(input, original, Tensor(impl));
    }
    torch::jit::drop(stack, op.schema().arguments().size());
    stack.emplace_back(input);
    return true;
  }
  return false;
}

}  // namespace
}  // namespace GENERATED::detail

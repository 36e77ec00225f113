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
  Chain last_chain = {};                                     // on that storage
};

thread_local std::vector<Original> originals;

void forget_dead_originals() {
  const auto is_dead = [](const Original& original) { return original.wrapper.expired(); };
  originals.erase(std::remove_if(originals.begin(), originals.end(), is_dead), originals.end());
}

void remember_if_input(const Tensor& tensor, bool moves = true) {
  Wrapper& wrapper = wrapper_of(tensor);
  if (!under_transform() || !is_pytorchs(wrapper) || !is_strided(tensor)) return;
  if (!possible_input(storage_of(wrapper)).defined() || !chain_of(wrapper).empty() ||
      wrapper.was_storage_changed())
    return;
  forget_dead_originals();
  const WeakImpl weak(tensor.getIntrusivePtr());
  const auto is_own = [&](const Original& original) { return original.wrapper == weak; };
  if (std::any_of(originals.begin(), originals.end(), is_own)) return;
  SharedStorage& storage = storage_of(wrapper);
  const Tensor input = possible_input(storage);
  // Eager counts the change now. At the end it would spoil what derivatives have saved since.
  if (moves && !input.is_inference()) bump_version(input);
  note_input(storage);
  if (protocol->follow) protocol->follow(storage);
  // `.data` holds the input itself, and must not change with it.
  const bool has_aliases = storage_if_any(tensor).use_count() > 1;
  if (Notes* notes = notes_of(storage);
      notes && moves && has_aliases && storage.generation() == 0) {
    const SkipFunctionalize guard;
    notes->root = geometry_of(tensor);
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

void remember_chain(const Tensor& tensor) {
  for (Original& original : originals) {
    if (original.wrapper == WeakImpl(tensor.getIntrusivePtr()) &&
        original.storage.is_alias_of(storage_if_any(tensor)))
      original.last_chain = chain_of(wrapper_of(tensor));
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

// Whether the storage of a caller's tensor has elements that the tensor does not hold.
bool has_surroundings(const Tensor& input, const Geometry& geometry) {
  const c10::Storage& storage = storage_if_any(input);
  return storage && geometry.concrete() &&
         storage.sym_nbytes() > geometry.numel() * input.element_size();
}

// resize_ may have let the input write to elements around it, and have shrunk it again since.
void write_surroundings(const Tensor& input, const Original& original, c10::ArrayRef<Link> chain) {
  if (!has_surroundings(input, original.geometry)) return;
  for (size_t end = chain.size(); end-- > 1;) {
    const Step* growth = as_step(chain[end - 1]);
    if (!growth || !growth->adds_elements() || !growth->after.concrete() ||
        !growth->after.reads_like(original.geometry))
      continue;
    const int64_t first =
        std::min(first_of(original.geometry), first_of(as_step(chain[end])->after));
    const Tensor row = replayed(as_shared(original.storage)->base(), chain.slice(0, end));
    const Tensor part = reapplies_views() ? row.slice(0, first) : at::slice_copy(row, 0, first);
    move_to(input, growth->after.moved(part.sym_sizes(), SymInt(1), first));
    input.copy_(part);
    return;
  }
}

// After set_, the input is on the storage of `tensor`. If that is another input's, it joins that
// input in the caller's memory.
void set_to(const Tensor& input, const Tensor& tensor) {
  SharedStorage& storage = storage_of(wrapper_of(tensor));
  const Tensor other = possible_input(storage);
  const Geometry geometry = geometry_of(tensor);
  // It was passed twice, and has been set to itself.
  if (other.is_same(input)) {
    move_to(input, geometry);
    input.copy_(wrapper_of(tensor).value());
    return;
  }
  const Notes* notes = notes_of(storage);
  const Tensor memory = notes && notes->alias_of_input.defined() ? notes->alias_of_input : other;
  if (!memory.defined() || !storage_if_any(memory) || memory.dtype() != input.dtype() ||
      !is_located(tensor)) {
    input.set_(restrided(wrapper_of(tensor).value(), geometry));
    return;
  }
  input.set_(memory);
  move_to(input, geometry);
  // The other may be no input after all, but the result of a kernel in Python.
  if (was_written(storage) && !geometry.is_broadcast()) input.copy_(wrapper_of(tensor).value());
}

void write_back(const Tensor& input, const Original& original, const Tensor& tensor) {
  const SkipFunctionalize guard;
  SharedStorage& storage = *as_shared(original.storage);
  Wrapper& wrapper = wrapper_of(tensor);
  Notes* notes = notes_of(storage);
  if (notes && notes->is_detached && has_derivatives(input) && !input.is_view()) input.detach_();
  if (was_written(storage)) {
    storage.apply_updates();
    write_surroundings(input, original,
                       &storage == &storage_of(wrapper) ? chain_of(wrapper) : original.last_chain);
    move_to(input, original.geometry);
    input.copy_(storage.base());
  }
  if (&storage != &storage_of(wrapper)) {
    // Another input may have been set to this one, as in a swap.
    const bool is_wanted =
        std::any_of(originals.begin(), originals.end(), [&](const Original& other) {
          const auto impl = other.wrapper.lock();
          return impl && &storage_of(wrapper_of(Tensor(impl))) == &storage;
        });
    if (notes && is_wanted) notes->alias_of_input = input.alias();
    return set_to(input, tensor);
  }
  for (auto [op, arguments] : original.calls) {
    arguments.insert(arguments.begin(), input);
    op.callBoxed(arguments);
  }
  move_to(input, geometry_of(tensor));
  if (was_written(storage) && has_grown(chain_of(wrapper))) input.copy_(wrapper.value());
  if (input.is_inference()) return;
  // After a write autograd takes a view from its base again, and so reaches its new elements.
  was_written(storage) ? bump_version(input) : set_version(input, original.version);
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

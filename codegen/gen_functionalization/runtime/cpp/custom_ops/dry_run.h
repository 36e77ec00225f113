// Eager's autograd records what a custom kernel does with PyTorch's operators, and nothing of what
// it does through pointers. A compiler never runs the kernel, so it cannot tell which. Here the
// kernel runs on tensors without memory, outside every mode, until it asks for an address.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>

#include <set>
#include <thread>

#include "gradients.h"

namespace GENERATED::detail {
namespace {

struct Recorded {
  bool any = false;    // target or result
  Tensors unrecorded;  // the targets whose history stays as it was
};

const at::ThreadLocalState& state_of_a_new_thread() {
  static const at::ThreadLocalState* state = nullptr;
  static std::once_flag once;
  std::call_once(once, [] { std::thread([] { state = new at::ThreadLocalState; }).join(); });
  return *state;
}

void forbid_addresses_of_results(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  each_tensor(Arguments(call.outputs()), [](const Tensor& result) {
    if (result.is_meta() && storage_if_any(result)) forbid_data_access(result);
  });
}

// Indices and counts are zeros, so that the kernel may read them with item().
Tensor blank_like(const Tensor& tensor, c10::IntArrayRef sizes, bool is_target) {
  if (!is_target && !is_differentiable(tensor)) return at::zeros(sizes, tensor.scalar_type());
  const Tensor blank = at::empty(sizes, at::dtype(tensor.scalar_type()).device(at::kMeta));
  return tensor.requires_grad() ? blank.set_requires_grad(true).clone() : blank;
}

// Null if the kernel fails before it has recorded anything. Each symbolic size is `some_size`.
std::optional<Recorded> recorded_with(const OperatorHandle& op, Stack stack, const Tensors& targets,
                                      int64_t some_size) {
  const DispatchKey backend = tensors_in(stack)[0].options().computeDispatchKey();
  const auto number = [&](const SymInt& size) { return size.maybe_as_int().value_or(some_size); };
  const auto numbers = [&](c10::SymIntArrayRef sizes) { return c10::fmap(sizes, number); };
  for (IValue& value : stack) {
    if (value.isSymInt()) value = 1;
    if (value.isSymIntList() && !value.isIntList()) value = numbers(value.toSymIntVector());
  }
  const at::ThreadLocalStateGuard guard(state_of_a_new_thread());
  at::addThreadLocalCallback(
      at::RecordFunctionCallback(nullptr, forbid_addresses_of_results).needsOutputs(true));
  std::vector<std::tuple<Tensor, Tensor, NodePtr>>
      written;  // each target, its blank, and that one's history
  map_last(stack, stack.size(), [&](const Tensor& tensor) {
    const bool is_target = is_among(targets, tensor);
    const Tensor blank = blank_like(tensor, numbers(tensor.sym_sizes()), is_target);
    if (is_target) written.emplace_back(tensor, blank, blank.grad_fn());
    return blank;
  });
  const Tensors blanks = tensors_in(stack);
  Recorded recorded;
  bool has_failed = false;
  try {
    op.getComputedKernelForDispatchKey(backend).callBoxed(op, DispatchKeySet(backend), &stack);
    for (const Tensor& result : tensors_in(stack))
      recorded.any = recorded.any || (result.requires_grad() && !is_among(blanks, result));
  } catch (const std::exception& error) {
    // It has asked for a number, and may record anything after that.
    if (std::strstr(error.what(), "item() cannot be called on meta")) return Recorded{true, {}};
    has_failed = true;
  }
  for (const auto& [target, blank, history] : written) {
    if (blank.grad_fn() == history) recorded.unrecorded.push_back(target);
  }
  recorded.any = recorded.any || recorded.unrecorded.size() < written.size();
  return has_failed && !recorded.any ? std::nullopt : std::optional(recorded);
}

// Reading the example of a symbol would fix it, so the sizes that it may have to match are tried.
Recorded dry_run(const OperatorHandle& op, Arguments arguments, const Tensors& targets) {
  const Tensors given = tensors_in(arguments);
  const auto has_state = [](const IValue& it) { return it.isGenerator() || it.isObject(); };
  if (!std::all_of(given.begin(), given.end(), is_strided) ||
      std::any_of(arguments.begin(), arguments.end(), has_state))
    return {};
  std::set<int64_t, std::greater<>> sizes{64};
  for (const Tensor& tensor :
       std::any_of(given.begin(), given.end(), has_symbolic_geometry) ? given : Tensors()) {
    for (const SymInt& size : tensor.sym_sizes()) sizes.insert(size.maybe_as_int().value_or(64));
  }
  for (const int64_t size : sizes) {
    if (const auto recorded = recorded_with(op, arguments.vec(), targets, size)) return *recorded;
  }
  return {};
}

}  // namespace
}  // namespace GENERATED::detail

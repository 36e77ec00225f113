// Bounds of slices and selects, in the forms that tracers and vmap can take.
#pragma once

#include "../core/frame.h"

namespace GENERATED::detail {
namespace {

bool comes_from_data(const SymInt& number) { return number.is_symbolic() && !number.has_hint(); }

// Nothing here asks how numbers compare, so that a tracer need not know.
SymInt from_the_start(const SymInt& index, const SymInt& size) {
  if (TORCH_STATICALLY_KNOWN_TRUE(index.sym_ge(0))) return index;
  return index + (-index).max(0).min(1) * size;
}

SymInt clamped(const IValue& bound, const SymInt& preset, const SymInt& low, const SymInt& size) {
  if (bound.isNone()) return preset;
  if (bound.isInt() && bound.toInt() == std::numeric_limits<int64_t>::max()) return size;
  return from_the_start(bound.toSymInt(), size).max(low).min(size);
}

void expect_in_order(c10::SymIntArrayRef numbers) {
  for (size_t high = 1; high < numbers.size(); ++high) {
    for (size_t low = 0; low < high; ++low)
      TORCH_SYM_CHECK(numbers[low].sym_le(numbers[high]), "index out of range");
  }
}

bool is_select(const OperatorHandle& op) {
  return is_aten(op.operator_name()) && op.schema().argumentIndexWithName("index");
}

// If `op` is one of aten's slices or selects, or their scatter, wraps and clamps its bounds.
// Their copying forms need that of numbers from data, and the batching rule of slice_scatter
// of constants.
void normalize_bounds(const OperatorHandle& op, Stack& stack, bool also_constants) {
  const auto& schema = op.schema();
  const auto dim = schema.argumentIndexWithName("dim"), end = schema.argumentIndexWithName("end");
  if (!is_aten(op.operator_name()) || !dim || !(end || is_select(op))) return;
  const SymInt size = stack[0].toTensor().sym_size(stack[*dim].toInt());
  IValue &first = stack[*dim + 1], &last = stack[end.value_or(*dim + 1)];
  const auto is_from_data = [](const IValue& it) {
    return it.isSymInt() && comes_from_data(it.toSymInt());
  };
  const bool are_constants = !size.is_symbolic() && !first.isSymInt() && !last.isSymInt();
  if (!comes_from_data(size) && !is_from_data(first) && !is_from_data(last) &&
      !(also_constants && are_constants))
    return;
  if (!end) {
    const SymInt index = from_the_start(first.toSymInt(), size);
    expect_in_order({0, index, size - 1});
    first = index;
    return;
  }
  const SymInt start = clamped(first, 0, 0, size), stop = clamped(last, size, start, size);
  expect_in_order({0, start, stop, size});
  first = start;
  last = stop;
}

}  // namespace
}  // namespace GENERATED::detail

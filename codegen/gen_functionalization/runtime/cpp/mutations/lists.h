// Operators on lists whose tensors share storage run one item at a time, as in eager.
#pragma once

#include <ATen/ops/slice_copy.h>

#include "../core/writes.h"

namespace GENERATED {
namespace detail {
namespace {

// Whether one index of the lists could see what another index writes.
bool items_share_storage(const Frame& frame) {
  constexpr size_t every_index = -1;
  struct Use {
    size_t index;
    bool is_written = false;
    bool at_other_index = false;
  };
  std::unordered_map<const void*, Use> uses;
  bool found = false;
  for (size_t position = 0; position < frame.count; ++position) {
    size_t count = 0;
    each_tensor(frame[position], [&](const Tensor& tensor) {
      const size_t index = frame[position].isList() ? count++ : every_index;
      if (!is_functional(tensor)) return;
      Use& use = uses.try_emplace(eager_storage_id(tensor), Use{index}).first->second;
      use.is_written = use.is_written || is_written(frame.op.schema().arguments()[position]);
      use.at_other_index = use.at_other_index || use.index != index;
      found = found || (use.is_written && use.at_other_index);
    });
  }
  return found;
}

IValue item_of(const IValue& items, size_t index) {
  if (items.isTensor()) {
    const Tensor value = current(items.toTensor());
    const SkipFunctionalize guard;
    return at::slice_copy(value, 0, index, index + 1);
  }
  AnyList one(items.toList().elementType());
  if (!items.toListRef().empty()) one.push_back(items.toListRef()[index]);
  return one;
}

size_t length_of(const IValue& items) {
  if (items.isTensor()) return items.toTensor().dim() == 1 ? items.toTensor().size(0) : 1;
  return items.isList() ? items.toListRef().size() : 0;
}

}  // namespace
}  // namespace detail

bool Call::item_by_item(Positions lists) {
  using namespace detail;
  const size_t count = length_of(frame_[*lists.begin()]);
  if (count < 2 || !frame_.op.schema().returns().empty() || !items_share_storage(frame_))
    return false;
  for (const int position : lists) {
    const size_t length = length_of(frame_[position]);
    TORCH_CHECK(length == count || length == 0,
                "Tensor lists must have the same number of tensors, got ", count, " and ", length);
  }
  for (size_t index = 0; index < count; ++index) {
    Stack stack = frame_.arguments().vec();
    for (const int position : lists) {
      if (!stack[position].isNone()) stack[position] = item_of(stack[position], index);
    }
    if (protocol->memories > 0) protocol->before_call(frame_.op, stack);
    Frame frame{frame_.op, stack, frame_.kernel, frame_.is_outermost};
    Call call(frame);
    frame_.kernel->run(call);
  }
  frame_.give(Stack());
  return true;
}

}  // namespace GENERATED

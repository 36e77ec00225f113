// A symbolic tracer gives item() a symbol, but may later fix it to the example's number, as it does
// when that is a size of 0 or 1. From then on the graph has a constant, and make_fx checks no
// guard. So where such a constant is used, the graph is made to check it.
#pragma once

#include <ATen/ops/_assert_async.h>

#include "aliases.h"

namespace GENERATED::detail {
namespace {

struct Item {
  SymInt symbol;
  Tensor value;
};

thread_local std::vector<std::weak_ptr<Item>> items;

void assert_item(const Item& item, int64_t number) {
  const SkipFunctionalize guard;
  at::_assert_async(
      item.value.eq(number),
      c10::str("this functionalized graph holds only where item() gives ", number,
               ", as in its example. Trace it with a number other than 0 or 1, and do "
               "not branch on it."));
}

// After a call of item() on `tensor`.
void note_item(const Tensor& tensor, const IValue& number) {
  Notes* notes = notes_of(storage_of(wrapper_of(tensor)), /*create=*/number.isSymInt());
  if (notes == nullptr) return;
  const Tensor& value = wrapper_of(tensor).value();
  if (number.isSymInt()) {
    std::erase_if(items, [](const auto& item) { return item.expired(); });
    const auto item = std::make_shared<Item>(Item{number.toSymInt(), value});
    notes->item = item;
    items.push_back(item);
  } else if (const auto* item = static_cast<Item*>(notes->item.get());
             item && number.isInt() && item->value.is_same(value)) {
    assert_item(*item, number.toInt());
  }
}

// For an argument of a view that is taken again.
void assert_if_fixed(const IValue& argument) {
  if (!argument.isSymInt() || items.empty() || !argument.toSymInt().maybe_as_int()) return;
  for (const auto& weak : items) {
    const auto item = weak.lock();
    if (const auto number = item ? item->symbol.maybe_as_int() : std::nullopt)
      assert_item(*item, *number);
  }
}

}  // namespace
}  // namespace GENERATED::detail

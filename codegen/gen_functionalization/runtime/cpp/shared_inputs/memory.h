// Which of a call's inputs lie on the same memory. A call may have thousands on one storage, so
// they are indexed by the range of bytes that they hold. Columns of a matrix all have nearly the
// same range, and are indexed by their range within a row.
#pragma once

#include <bit>
#include <map>

#include "../core/aliases.h"

namespace GENERATED::detail {
namespace {

// Storages that borrow their memory, as from NumPy, may overlap each other. They count as one
// memory, in which an offset is an address.
inline bool is_borrowed(const Tensor& tensor) {
  const c10::Storage& storage = storage_if_any(tensor);
  return storage && !storage.resizable() && !tensor.key_set().has(DispatchKey::Python) &&
         reinterpret_cast<intptr_t>(storage.data()) % tensor.element_size() == 0;
}

// Null for a tensor that has none, such as a sparse one.
const void* memory_id(const Tensor& tensor) {
  static const char borrowed = 0;
  const Tensor& data = innermost(tensor);
  return !is_strided(data) ? nullptr : is_borrowed(data) ? &borrowed : storage_id(data);
}

// `geometry` is that of a view of the storage of `tensor`.
Geometry in_memory(const Tensor& tensor, Geometry geometry) {
  if (const Tensor& data = innermost(tensor); is_borrowed(data))
    geometry.offset +=
        reinterpret_cast<intptr_t>(storage_if_any(data).data()) / data.element_size();
  return geometry;
}

// With the dimensions that vmap hides.
Geometry bytes_held_by(const Tensor& tensor) {
  return in_memory(tensor, Geometry(innermost(tensor))).in_bytes();
}

bool may_share_bytes(const Geometry& a, const Geometry& b) {
  if (a.concrete() && b.concrete()) return share_elements(a, b);
  return TORCH_GUARD_OR_TRUE(a.offset.sym_lt(b.offset + b.span())) &&
         TORCH_GUARD_OR_TRUE(b.offset.sym_lt(a.offset + a.span()));
}

class Memory;

// An input that is followed, or elements around one that its views reach.
struct Input {
  std::shared_ptr<Memory> memory;
  Geometry bytes;
  std::vector<std::weak_ptr<Input>> neighbours = {};  // those that share a byte with it

  // Of an input. The storage owns this object.
  SharedStorage* storage = nullptr;
  Tensor tensor = {};
  Geometry geometry = {};
  Tensor written = {};    // its value after its last write, once a neighbour may need it
  size_t written_at = 0;  // times count the writes to the memory
  size_t caught_up_at = 0;
  size_t generation = 0;  // of its storage, as far as its writes are known here
  bool is_behind = false;
  bool repeats = false;  // it holds an element twice

  // Of elements around an input.
  std::shared_ptr<Input> reached_from = {};
  bool is_written_back = false;
};

using Inputs = std::vector<std::shared_ptr<Input>>;

Inputs neighbours_of(const Input& input) {
  Inputs alive;
  for (const auto& weak : input.neighbours) {
    if (auto other = weak.lock()) alive.push_back(std::move(other));
  }
  return alive;
}

class Memory {
 public:
  size_t time = 0;

  // Null if no input of the running call that is followed lies on it.
  static std::shared_ptr<Memory> of(const void* id, bool create) {
    thread_local std::unordered_map<const void*, std::weak_ptr<Memory>> all;
    thread_local std::shared_ptr<bool> life;
    // The wrappers of a call that has ended may live on, as in a traceback.
    if (!life || !*life) {
      all.clear();
      life = life_of_transform();
    }
    const auto found = all.find(id);
    auto memory = found == all.end() ? nullptr : found->second.lock();
    if (!memory && create) all[id] = memory = std::make_shared<Memory>();
    return memory;
  }

  Memory() { ++protocol->memories; }
  Memory(const Memory&) = delete;
  ~Memory() { --protocol->memories; }

  void add(const std::shared_ptr<Input>& input) {
    const int64_t period = period_of(input->bytes);
    const auto [first, end] = range_in(input->bytes, period);
    groups_[{period, std::bit_ceil(static_cast<uint64_t>(end - first))}].emplace(first, input);
  }

  Inputs meeting(const Geometry& bytes) const {
    Inputs found;
    if (bytes.is_empty()) return found;
    for (const auto& [kind, group] : groups_) {
      const auto [first, end] = range_in(bytes, kind.first);
      auto it = group.upper_bound(first - static_cast<int64_t>(kind.second));
      for (; it != group.end() && it->first < end; ++it) {
        const auto input = it->second.lock();
        if (input && may_share_bytes(bytes, input->bytes)) found.push_back(input);
      }
    }
    return found;
  }

 private:
  static constexpr int64_t kNoPeriod = int64_t{1} << 62;

  // The length of a row, of which the tensor holds a part.
  static int64_t period_of(const Geometry& bytes) {
    if (!bytes.concrete() || bytes.is_dense()) return kNoPeriod;
    int64_t period = 1;
    for (size_t d = 0; d < bytes.sizes.size(); ++d) {
      if (bytes.sizes[d] > 1) period = std::max(period, bytes.strides[d].expect_int());
    }
    return period;
  }

  static std::pair<int64_t, int64_t> range_in(const Geometry& bytes, int64_t period) {
    const std::pair<int64_t, int64_t> whole(0, period);
    const auto range = bytes.concrete() && !bytes.is_empty() ? range_within(bytes, period) : whole;
    return range.second <= period ? range : whole;
  }

  // By period, and by a power of two that no range of the group is longer than. Then by start.
  std::map<std::pair<int64_t, uint64_t>, std::multimap<int64_t, std::weak_ptr<Input>>> groups_;
};

}  // namespace
}  // namespace GENERATED::detail

// Which storage positions a tensor holds, and whether another holds any of them.
// Unless it says otherwise, a function needs concrete geometry.
#pragma once

#include "geometry.h"

namespace GENERATED::detail {
namespace {

int64_t first_of(const Geometry& geometry) { return geometry.offset.expect_int(); }
int64_t end_of(const Geometry& geometry) {
  return (geometry.offset + geometry.span()).expect_int();
}

// Stops at the first storage position that satisfies `test`.
bool any_position(const Geometry& geometry, c10::function_ref<bool(int64_t)> test, size_t dim,
                  int64_t position) {
  if (dim == geometry.sizes.size()) return test(position);
  const int64_t size = geometry.sizes[dim].expect_int();
  const int64_t stride = geometry.strides[dim].expect_int();
  for (int64_t i = 0; i < size; ++i) {
    if (any_position(geometry, test, dim + 1, position + i * stride)) return true;
  }
  return false;
}

bool any_position(const Geometry& geometry, c10::function_ref<bool(int64_t)> test) {
  return any_position(geometry, test, 0, first_of(geometry));
}

// The storage positions that a tensor holds.
class Footprint {
 public:
  explicit Footprint(const Geometry& geometry)
      : first_(first_of(geometry)), held_(end_of(geometry) - first_) {
    any_position(geometry, [&](int64_t position) {
      held_[position - first_] = true;
      return false;
    });
  }

  bool holds(int64_t position) const {
    const auto index = static_cast<size_t>(position - first_);
    return index < held_.size() && held_[index];
  }

  int64_t size() const { return std::count(held_.begin(), held_.end(), true); }

 private:
  int64_t first_;
  std::vector<bool> held_;
};

// Symbolic geometry is taken to repeat unless it plainly does not.
bool may_repeat(const Geometry& geometry) {
  if (geometry.is_contiguous() || geometry.has_nested_strides()) return false;
  return geometry.symbolic() || geometry.numel() > geometry.span() ||
         geometry.numel() > Footprint(geometry).size();
}

bool covers(const Geometry& outer, const Geometry& inner) {
  if (inner.is_empty()) return true;
  if (first_of(inner) < first_of(outer) || end_of(inner) > end_of(outer)) return false;
  if (outer.is_dense()) return true;
  const Footprint footprint(outer);
  return !any_position(inner, [&](int64_t position) { return !footprint.holds(position); });
}

// The half-open range of bytes from the first element to the last.
std::pair<int64_t, int64_t> bytes_of(const Geometry& geometry) {
  const auto itemsize = static_cast<int64_t>(c10::elementSize(geometry.dtype));
  return {first_of(geometry) * itemsize, end_of(geometry) * itemsize};
}

bool ranges_meet(std::pair<int64_t, int64_t> a, std::pair<int64_t, int64_t> b) {
  return std::max(a.first, b.first) < std::min(a.second, b.second);
}

// The range of the positions modulo `period`. If they wrap around, it ends after `period`.
std::pair<int64_t, int64_t> range_within(const Geometry& geometry, int64_t period) {
  const int64_t first = first_of(geometry) % period;
  int64_t end = first + 1;
  for (size_t d = 0; d < geometry.sizes.size(); ++d) {
    const int64_t stride = geometry.strides[d].expect_int();
    if (stride % period != 0) end += (geometry.sizes[d].expect_int() - 1) * stride;
  }
  return {first, end};
}

// Blocks of columns of one matrix: they interleave, but keep apart in every row.
bool apart_in_each_period(const Geometry& a, const Geometry& b, int64_t period) {
  const auto in_a = range_within(a, period), in_b = range_within(b, period);
  return in_a.second <= period && in_b.second <= period && !ranges_meet(in_a, in_b);
}

bool share_elements(const Geometry& a, const Geometry& b) {
  if (!ranges_meet(bytes_of(a), bytes_of(b))) return false;
  if (c10::elementSize(a.dtype) != c10::elementSize(b.dtype))
    return share_elements(a.in_bytes(), b.in_bytes());
  const auto holds_an_end = [](const Geometry& dense, const Geometry& other) {
    return dense.is_dense() &&
           (first_of(other) >= first_of(dense) || end_of(other) <= end_of(dense));
  };
  if (holds_an_end(a, b) || holds_an_end(b, a)) return true;
  for (const SymInt& stride : a.strides) {
    if (stride > 1 && apart_in_each_period(a, b, stride.expect_int())) return false;
  }
  const Footprint footprint(a);
  return any_position(b, [&](int64_t position) { return footprint.holds(position); });
}

}  // namespace
}  // namespace GENERATED::detail

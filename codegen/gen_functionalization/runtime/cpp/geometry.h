// Where a tensor's elements lie in its storage, and what follows from that.
#pragma once

#include <ATen/EmptyTensor.h>

#include <algorithm>

#include "boxed.h"

namespace GENERATED::detail {
namespace {

// Equal without a guard. Symbolic values that only happen to agree are not.
bool known_equal(const SymInt& a, const SymInt& b) {
  if (!a.is_heap_allocated() && !b.is_heap_allocated()) {
    return a.as_int_unchecked() == b.as_int_unchecked();
  }
  return a.is_same(b) || TORCH_STATICALLY_KNOWN_TRUE(a.sym_eq(b));
}

bool known_equal(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const SymInt& x, const SymInt& y) { return known_equal(x, y); });
}

bool known_contiguous(const Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(tensor.unsafeGetTensorImpl()->sym_is_contiguous());
}

bool any_symbolic(c10::SymIntArrayRef values) {
  return std::any_of(values.begin(), values.end(),
                     [](const SymInt& value) { return value.is_symbolic(); });
}

struct Geometry {
  c10::SymDimVector sizes;
  c10::SymDimVector strides;
  SymInt offset = 0;
  c10::ScalarType dtype = c10::kFloat;
  bool conj = false;
  bool neg = false;
  bool strided = false;  // if not, only `dtype` means anything

  Geometry() = default;

  explicit Geometry(const Tensor& tensor) { read(tensor); }

  // Fills in an empty geometry.
  void read(const Tensor& tensor) {
    dtype = tensor.scalar_type();
    strided = is_strided(tensor);
    if (!strided) return;
    const auto new_sizes = tensor.sym_sizes(), new_strides = tensor.sym_strides();
    sizes.append(new_sizes.begin(), new_sizes.end());
    strides.append(new_strides.begin(), new_strides.end());
    offset = tensor.sym_storage_offset();
    conj = tensor.is_conj();
    neg = tensor.is_neg();
  }

  // The same kind of element, placed elsewhere.
  Geometry moved(c10::SymIntArrayRef new_sizes, c10::SymIntArrayRef new_strides,
                 SymInt new_offset) const {
    Geometry other = *this;
    other.sizes.assign(new_sizes.begin(), new_sizes.end());
    other.strides.assign(new_strides.begin(), new_strides.end());
    other.offset = std::move(new_offset);
    return other;
  }

  bool symbolic() const {
    return offset.is_symbolic() || any_symbolic(sizes) || any_symbolic(strides);
  }

  bool concrete() const { return strided && !symbolic(); }

  bool reads_like(const Geometry& other) const {
    return dtype == other.dtype && conj == other.conj && neg == other.neg;
  }

  bool describes(const Tensor& value) const {
    return !strided || (is_strided(value) && known_equal(strides, value.sym_strides()) &&
                        known_equal(offset, value.sym_storage_offset()) &&
                        conj == value.is_conj() && neg == value.is_neg());
  }

  // The stride of a dimension of size one addresses nothing.
  bool has_strides_of(const Tensor& value) const {
    const auto others = value.sym_strides();
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (!known_equal(sizes[d], 1) && !known_equal(strides[d], others[d])) return is_empty();
    }
    return true;
  }

  bool is_empty() const {
    return std::any_of(sizes.begin(), sizes.end(),
                       [](const SymInt& size) { return known_equal(size, 0); });
  }

  SymInt numel() const {
    SymInt count = 1;
    for (const SymInt& size : sizes) count *= size;
    return count;
  }

  // The number of storage elements from the first element to the last.
  SymInt span() const {
    if (is_empty()) return 0;
    SymInt count = 1;
    for (size_t d = 0; d < sizes.size(); ++d) count += (sizes[d] - 1) * strides[d];
    return count;
  }

  bool is_contiguous() const {
    SymInt expected = 1;
    for (size_t d = sizes.size(); d-- > 0;) {
      if (!known_equal(sizes[d], 1) && !known_equal(strides[d], expected)) return is_empty();
      expected *= sizes[d];
    }
    return strided;
  }

  // Laid out as a fresh contiguous tensor is.
  bool is_plain() const { return known_equal(offset, 0) && !conj && !neg && is_contiguous(); }

  bool is_broadcast() const {
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (known_equal(strides[d], 0) && TORCH_GUARD_OR_FALSE(sizes[d].sym_gt(1))) {
        return !is_empty();
      }
    }
    return false;
  }

  // Each stride steps over all that the smaller ones reach, so no element repeats.
  bool has_nested_strides() const {
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (known_equal(sizes[d], 1)) continue;
      SymInt reach = 0;
      for (size_t other = 0; other < sizes.size(); ++other) {
        if (other != d && TORCH_GUARD_OR_TRUE(strides[other].sym_le(strides[d]))) {
          reach += (sizes[other] - 1) * strides[other];
        }
      }
      if (!TORCH_GUARD_OR_FALSE(strides[d].sym_gt(reach))) return is_empty();
    }
    return true;
  }

  // No gaps and no repeats, in any order of the dimensions.
  bool is_dense() const {
    return is_contiguous() || (concrete() && numel() == span() && has_nested_strides());
  }

  // A meta tensor like this one, on which a view can be tried.
  Tensor ghost() const {
    constexpr int64_t boundless = int64_t{1} << 60;
    c10::Storage storage(c10::Storage::use_byte_size_t(), boundless,
                         c10::DataPtr(nullptr, c10::kMeta), c10::GetAllocator(c10::kMeta), true);
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), DispatchKeySet(DispatchKey::Meta), c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    tensor._set_conj(conj);
    tensor._set_neg(neg);
    return tensor;
  }
};

// The rest needs concrete geometry.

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

// Blocks of columns of one matrix: they interleave, but keep apart in every row.
bool apart_in_each_period(const Geometry& a, const Geometry& b, int64_t period) {
  const auto within_period = [&](const Geometry& geometry) {
    const int64_t first = first_of(geometry) % period;
    int64_t end = first + 1;
    for (size_t d = 0; d < geometry.sizes.size(); ++d) {
      const int64_t stride = geometry.strides[d].expect_int();
      if (stride % period != 0) end += (geometry.sizes[d].expect_int() - 1) * stride;
    }
    return std::pair(first, end);
  };
  const auto in_a = within_period(a), in_b = within_period(b);
  return in_a.second <= period && in_b.second <= period && !ranges_meet(in_a, in_b);
}

bool share_elements(const Geometry& a, const Geometry& b) {
  if (!ranges_meet(bytes_of(a), bytes_of(b))) return false;
  if (c10::elementSize(a.dtype) != c10::elementSize(b.dtype)) return true;
  if (a.is_dense() && b.is_dense()) return true;
  for (const SymInt& stride : a.strides) {
    if (stride > 1 && apart_in_each_period(a, b, stride.expect_int())) return false;
  }
  const Footprint footprint(a);
  return any_position(b, [&](int64_t position) { return footprint.holds(position); });
}

}  // namespace
}  // namespace GENERATED::detail

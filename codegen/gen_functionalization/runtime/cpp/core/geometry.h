// Where a tensor's elements lie in its storage, and what follows from that.
#pragma once

#include <algorithm>

#include "../compat/tensors.h"
#include "boxed.h"

namespace GENERATED::detail {
namespace {

// Equal without a guard. Symbolic values that only happen to agree are not.
bool are_provably_equal(const SymInt& a, const SymInt& b) {
  return a.is_same(b) || TORCH_STATICALLY_KNOWN_TRUE(a.sym_eq(b));
}

inline bool known_equal(const SymInt& a, const SymInt& b) {
  if (!a.is_heap_allocated() && !b.is_heap_allocated()) {
    return a.as_int_unchecked() == b.as_int_unchecked();
  }
  return are_provably_equal(a, b);
}

bool known_equal(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const SymInt& x, const SymInt& y) { return known_equal(x, y); });
}

bool has_sizes(const Tensor& tensor, c10::SymIntArrayRef sizes) {
  const auto own = tensor.sym_sizes();
  return std::equal(own.begin(), own.end(), sizes.begin(), sizes.end(),
                    [](const SymInt& a, const SymInt& b) {
                      return known_equal(a, b) || TORCH_GUARD_OR_FALSE(a.sym_eq(b));
                    });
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
    for (const SymInt& size : tensor.sym_sizes()) sizes.emplace_back(size);
    for (const SymInt& stride : tensor.sym_strides()) strides.emplace_back(stride);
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

  // The same memory, with the bytes of each element as a last dimension.
  Geometry in_bytes() const {
    const auto itemsize = static_cast<int64_t>(c10::elementSize(dtype));
    Geometry bytes = moved(sizes, strides, offset * itemsize);
    for (SymInt& stride : bytes.strides) stride *= itemsize;
    bytes.sizes.emplace_back(itemsize);
    bytes.strides.emplace_back(1);
    bytes.dtype = at::kByte;
    return bytes;
  }

  bool symbolic() const {
    return offset.is_symbolic() || any_symbolic(sizes) || any_symbolic(strides);
  }

  bool concrete() const { return strided && !symbolic(); }

  bool reads_like(const Geometry& other) const {
    return dtype == other.dtype && conj == other.conj && neg == other.neg;
  }

  bool is_same(const Geometry& other) const {
    return reads_like(other) && known_equal(sizes, other.sizes) &&
           known_equal(strides, other.strides) && known_equal(offset, other.offset);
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
      if (!known_equal(strides[d], expected) && !known_equal(sizes[d], 1)) return is_empty();
      if (d > 0) expected *= sizes[d];
    }
    return strided;
  }

  // Laid out as a fresh contiguous tensor is.
  bool is_like_new() const { return known_equal(offset, 0) && !conj && !neg && is_contiguous(); }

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
  Tensor as_meta() const {
    Tensor tensor = meta_tensor(sizes, strides, offset, dtype);
    tensor._set_conj(conj);
    tensor._set_neg(neg);
    return tensor;
  }
};

}  // namespace
}  // namespace GENERATED::detail

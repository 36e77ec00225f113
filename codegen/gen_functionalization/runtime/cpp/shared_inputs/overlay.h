// The value of one input after writes to others that overlap it, from pure operators.
// All their elements are put in one row, oldest first. Each position of the memory takes the
// last element that lies there, and the input reads its own positions.
#pragma once

#include <ATen/ops/cat.h>

#include "../views/storage_steps.h"
#include "memory.h"

namespace GENERATED::detail {
namespace {

// Under vmap a geometry is that of one example, which must then meet no other example's.
bool examples_keep_apart(const Input& a, const Input& b) {
  const auto dims = batch_dims_of(a.tensor);
  if (dims != batch_dims_of(b.tensor)) return false;
  const Geometry &x = a.geometry, &y = b.geometry;
  return std::all_of(dims.begin(), dims.end(), [&](const auto& dim) {
    const auto [level, size, stride] = dim;
    if (!x.concrete() || !y.concrete() || x.dtype != y.dtype) return false;
    const int64_t span = std::max(end_of(x), end_of(y)) - std::min(first_of(x), first_of(y));
    if (size == 1 || stride == 0 || stride >= span) return true;
    // The batch is an inner dimension: each example lies between those of its neighbours.
    const int64_t period = size * stride;
    const auto in_x = range_within(x, period), in_y = range_within(y, period);
    return std::max(in_x.second, in_y.second) - std::min(in_x.first, in_y.first) <= stride;
  });
}

// Whether autograd carries a write from one to the other.
bool share_history(const Tensor& a, const Tensor& b) {
  const auto base_of = [](const Tensor& tensor) -> const at::TensorBase& {
    return unbatched(tensor).is_view() ? unbatched(tensor)._base() : unbatched(tensor);
  };
  return base_of(a).is_same(base_of(b));
}

// The position of each element, counted from `first`. `numbers` is 0, 1, 2 and so on.
Tensor positions_of(const Geometry& geometry, const Tensor& numbers, const SymInt& first,
                    const Shaper& shaper) {
  return shaper.flat(read_from(numbers, geometry, geometry.offset - first, shaper.reapply));
}

Tensor gathered(const Input& target, const Tensor& old, c10::ArrayRef<const Input*> sources,
                const Shaper& shaper) {
  if (sources.empty()) return old;
  const Geometry &own = target.geometry, &newest = sources.back()->geometry;
  if (const Tensor& value = sources.back()->written; own.reads_like(newest)) {
    if (own.is_same(newest)) return value;
    // Many slices of one base must not each cost as much as the base.
    if (own.concrete() && newest.concrete() && newest.is_dense() && covers(newest, own) &&
        newest.has_strides_of(value) && !is_wrapped_by_transform(value) && !has_bits(value))
      return read_from(value, own, offset_in(value, newest, own), shaper.reapply);
  }
  const auto any_source = [&](auto test) {
    return std::any_of(sources.begin(), sources.end(), test);
  };
  const bool in_bytes = any_source([&](auto* it) { return it->geometry.dtype != own.dtype; });
  const bool has_other_bits = any_source([&](auto* it) { return !it->geometry.reads_like(own); });
  std::vector<Geometry> places;
  Tensors parts;
  const auto add = [&](const Geometry& geometry, const Tensor& value) {
    places.push_back(in_bytes ? geometry.in_bytes() : geometry);
    const Tensor row = shaper.flat(has_other_bits ? flipped(value, geometry) : value);
    parts.push_back(in_bytes ? as_dtype(reinterpretable(row), at::kByte, shaper.reapply) : row);
  };
  add(own, old);
  for (const Input* source : sources) add(source->geometry, source->written);

  SymInt first = places[0].offset, end = 0;
  for (const Geometry& place : places) {
    first = first.min(place.offset);
    end = end.max(place.offset + place.span());
  }
  const Tensor numbers = counting(end - first, old.device());
  Tensors positions;
  for (const Geometry& place : places)
    positions.push_back(positions_of(place, numbers, first, shaper));
  const Tensor all = at::cat(positions);
  const Tensor last =
      at::zeros_like(numbers).scatter_reduce(0, all, shaper.positions_in(all), "amax");
  const Tensor row = at::cat(parts).index_select(0, last.index_select(0, positions[0]));
  const Tensor value =
      reshaped(as_dtype(row, own.dtype, shaper.reapply), own.sizes, shaper.reapply);
  return has_other_bits ? flipped(value, own) : value;
}

// `sources` come in the order of their writes.
Tensor overlaid(const Input& target, const Tensor& old, c10::ArrayRef<const Input*> sources,
                bool reapply) {
  std::vector<const Input*> recorded;
  for (const Input* source : sources) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        examples_keep_apart(target, *source),
        "functionalization cannot follow a write to an input that shares memory with another "
        "example of vmap's batch. Pass a clone() of one of them.");
    const auto dtype = source->geometry.dtype, own = target.geometry.dtype;
    if (!share_history(source->tensor, target.tensor)) continue;
    if (dtype == own) recorded.push_back(source);
    TORCH_CHECK_NOT_IMPLEMENTED(
        dtype == own || !has_derivatives(source->written),
        "functionalization cannot differentiate a write to an input that shares memory with "
        "an input of another dtype. Pass in one of them, and take the other as a view of it.");
  }
  const Shaper shaper{reapply, /*sizes_vary=*/false};
  const Tensor value = gathered(target, old, sources, shaper);
  if (recorded.size() == sources.size() || !(has_derivatives(value) || has_derivatives(old)))
    return value;
  // The value may be another input's, whose history must stay.
  return with_derivatives_of(gathered(target, old, recorded, shaper), contiguous_copy(value),
                             reapply, in_graphs(*target.storage));
}

// An input such as overlapping windows holds elements twice, and a write may have reached one.
Tensor with_repeats_updated(const Geometry& geometry, const Tensor& old, const Tensor& value) {
  const Shaper shaper{reapplies_views(), /*sizes_vary=*/false};
  const Tensor numbers = counting(geometry.span(), old.device());
  const Tensor positions = positions_of(geometry, numbers, geometry.offset, shaper);
  Tensor row = old.new_zeros_symint(geometry.span());
  for (const Tensor* each : {&old, &value}) row = shaper.stored_at(row, positions, *each, true);
  return shaper.shaped_like(old, row.index_select(0, positions));
}

}  // namespace
}  // namespace GENERATED::detail

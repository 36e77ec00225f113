// The C++ half of the example library. It knows nothing of functionalization.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <cmath>

namespace {

using at::Tensor;

void check_matrix(const Tensor& tensor, const char* name) {
  TORCH_CHECK(tensor.dim() == 2 && tensor.scalar_type() == at::kFloat, name,
              " must be a float32 matrix");
}

void write_rows(const Tensor& cache, const Tensor& rows, const Tensor& slots) {
  check_matrix(cache, "a cache");
  check_matrix(rows, "a new entry");
  TORCH_CHECK(rows.size(0) == slots.numel() && rows.size(1) == cache.size(1),
              "expected one row of the cache's width for each slot");
  auto to = cache.accessor<float, 2>();
  const auto from = rows.accessor<const float, 2>();
  const auto slot = slots.accessor<const int64_t, 1>();
  for (int64_t i = 0; i < rows.size(0); ++i) {
    TORCH_CHECK_INDEX(slot[i] >= 0 && slot[i] < cache.size(0), "the cache has no slot ", slot[i]);
    for (int64_t j = 0; j < rows.size(1); ++j) to[slot[i]][j] = from[i][j];
  }
}

void kv_cache_write(Tensor& keys, Tensor& values, const Tensor& key, const Tensor& value,
                    const Tensor& slots) {
  write_rows(keys, key, slots);
  write_rows(values, value, slots);
}

void rms_norm(Tensor& out, const Tensor& x, const std::optional<Tensor>& weight, double eps) {
  check_matrix(out, "out");
  check_matrix(x, "x");
  TORCH_CHECK(out.sizes() == x.sizes(), "out must have the shape of x");
  const int64_t width = x.size(1);
  const Tensor scales = weight ? *weight : x.new_ones({width});
  TORCH_CHECK(scales.numel() == width, "weight must have one element for each column");
  auto to = out.accessor<float, 2>();
  const auto from = x.accessor<const float, 2>();
  const auto scale = scales.accessor<const float, 1>();
  for (int64_t i = 0; i < x.size(0); ++i) {
    double squares = 0;
    for (int64_t j = 0; j < width; ++j) squares += from[i][j] * from[i][j];
    const double factor = 1 / std::sqrt(squares / width + eps);
    for (int64_t j = 0; j < width; ++j) to[i][j] = from[i][j] * factor * scale[j];
  }
}

// (..., tokens, heads * width) as (..., heads, tokens, width).
Tensor split_heads(const Tensor& x, int64_t heads) {
  return x.unflatten_symint(-1, {heads, -1}).transpose(-3, -2);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(example, m) {
  m.def(
      "kv_cache_write(Tensor(a!) keys, Tensor(b!) values, Tensor key, Tensor value, Tensor slots)"
      " -> ()");
  m.def("rms_norm(Tensor! out, Tensor x, Tensor? weight=None, float eps=1e-6) -> ()");
  m.def("split_heads(Tensor(a) x, int heads) -> Tensor(a)");
  m.impl("kv_cache_write", c10::DispatchKey::CPU, kv_cache_write);
  m.impl("rms_norm", c10::DispatchKey::CPU, rms_norm);
  m.impl("split_heads", c10::DispatchKey::CompositeExplicitAutograd, split_heads);
}

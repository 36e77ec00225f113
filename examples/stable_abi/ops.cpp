// An extension on PyTorch's stable ABI. It knows nothing of functionalization.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

namespace {

using torch::stable::Tensor;

float* floats_of(const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.scalar_type() == torch::headeronly::ScalarType::Float &&
                      tensor.is_contiguous(),
                  "expected a contiguous float32 tensor");
  return static_cast<float*>(tensor.data_ptr());
}

void accumulate(Tensor total, Tensor part) {
  STD_TORCH_CHECK(total.numel() == part.numel(), "total and part must have the same size");
  float *to = floats_of(total), *from = floats_of(part);
  for (int64_t i = 0; i < total.numel(); ++i) to[i] += from[i];
}

}  // namespace

STABLE_TORCH_LIBRARY(stable_ops, m) { m.def("accumulate(Tensor(a!) total, Tensor part) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(stable_ops, CPU, m) { m.impl("accumulate", TORCH_BOX(&accumulate)); }

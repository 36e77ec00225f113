#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace {

at::Tensor& scale_(at::Tensor& x, double factor) {
  return x.mul_(factor);
}

} // namespace

TORCH_LIBRARY(scaling, m) {
  m.def("scale_(Tensor(a!) x, float factor) -> Tensor(a!)");
  m.impl("scale_", c10::DispatchKey::CompositeExplicitAutograd, scale_);
}

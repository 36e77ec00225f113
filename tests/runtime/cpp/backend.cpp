// Uses the public header as a backend would, and offers the results to Python.
#include <torch/library.h>

#include "snippet.h"  // the example in docs/cpp.md

namespace {

std::optional<generated::Registration> registration;

std::vector<std::string> install(const std::string& key, std::optional<std::vector<std::string>> operators) {
  const c10::DispatchKey backend = c10::parseDispatchKey(key);
  registration = operators ? generated::refunctionalize(backend, *operators) : generated::refunctionalize(backend);
  return registration->operators();
}

void undo() { registration->undo(); }

std::vector<at::Tensor> copies(const at::Tensor& x) {
  return {
      generated::t_copy(x),
      generated::view_copy(x.t(), {-1}),
      generated::view_copy_dtype(x, at::kInt),
      generated::slice_copy_Tensor(x, 1, 1, std::nullopt, 2),
      generated::as_strided_copy(x, {2}, {3}, 1),
      generated::split_copy_Tensor(x, 3, 1).at(1),
      generated::expand_copy(x, {2, -1, -1}, false),
  };
}

}  // namespace

TORCH_LIBRARY(backend, library) {
  library.def("install", install);
  library.def("undo", undo);
  library.def("copies", copies);
  library.def("shuffle(Tensor self, int factor) -> Tensor");
  library.impl("shuffle", c10::DispatchKey::CompositeExplicitAutograd, pixel_shuffle);
}

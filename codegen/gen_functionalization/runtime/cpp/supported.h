// The runtime reads private fields of PyTorch's FunctionalTensorWrapper, so it
// serves only the releases that it was tried with.
#pragma once

#include <torch/csrc/api/include/torch/version.h>

#if TORCH_VERSION_MAJOR != 2 || TORCH_VERSION_MINOR < 13 || TORCH_VERSION_MINOR > 14
#error \
    "These functionalization kernels need PyTorch 2.13 or 2.14. Install one of those, or generate them again with a release of gen-functionalization that supports yours."
#endif

// The PyTorch release that the runtime is compiled against.
#pragma once

#include <torch/csrc/api/include/torch/version.h>

#undef GEN_FUNCTIONALIZATION_TORCH
#define GEN_FUNCTIONALIZATION_TORCH (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR)

#if GEN_FUNCTIONALIZATION_TORCH < 209
// A missing header stops the compiler at once, where #error is followed by hundreds more.
#include "These functionalization kernels need PyTorch 2.9 or later"
#elif GEN_FUNCTIONALIZATION_TORCH > 216
#pragma message \
    "PyTorch is newer than 2.16, the newest that these functionalization kernels were tried with. An error in compat.h or dispatch.h names what it lacks: then upgrade gen-functionalization, and generate again."
#endif

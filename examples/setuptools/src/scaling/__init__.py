"""An in-place operator that works under functionalization."""

from pathlib import Path

import torch

# The extension holds the operator and its generated C++ kernels.
torch.ops.load_library(str(Path(__file__).with_name("_C.so")))

scale_ = torch.ops.scaling.scale_

"""`rrelu` in training, whose functional form has a wrong derivative.

That reads the noise which it was given, and not the noise which it drew. Where autograd runs
on what a kernel emits, the result is computed again, as the input times the new noise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..compat.bindings import Overload

RRELU = torch.ops.aten.rrelu_with_noise_functional.default


def draws_noise(op: Overload, args: Sequence[Any]) -> bool:
    if op is not RRELU:
        return False
    _input, _noise, _lower, _upper, training, _generator = args
    return bool(training)

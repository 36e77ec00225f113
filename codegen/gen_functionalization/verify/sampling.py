"""Which calls of an operator are checked: the first ones, then those of a new kind."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

# Every call is checked until one of these is spent.
FIRST_CALLS, FIRST_BYTES = 1000, 256 << 20
# After that, so many more: calls of a new kind, and those whose number is a power of two.
LATER_CALLS = 256
# A comparison forks the process, so there are fewer.
FIRST_COMPARISONS, COMPARISONS = 4, 24

# A step counter or a seed is new in every call, and must not use up the allowance.
_VALUES_PER_ARGUMENT = 16


class Sampler:
    def __init__(self) -> None:
        self._calls = self._bytes = self._later_calls = self._comparisons = 0
        self._kinds: set[Hashable] = set()
        self._values: dict[int, set[Hashable]] = {}

    def choose(self, values: Sequence[Any]) -> tuple[bool, bool]:
        """Whether to check this call, and whether to compare it too."""
        self._calls += 1
        is_early = self._calls <= FIRST_CALLS and self._bytes < FIRST_BYTES
        if not is_early and self._later_calls >= LATER_CALLS:
            return False, False
        is_new = self._is_new(values)
        if not is_early:
            if not is_new and self._calls.bit_count() != 1:
                return False, False
            self._later_calls += 1
        is_compared = self._comparisons < (COMPARISONS if is_new else FIRST_COMPARISONS)
        self._comparisons += is_compared
        return True, is_compared

    def spend(self, nbytes: int) -> None:
        self._bytes += nbytes

    def _is_new(self, values: Sequence[Any]) -> bool:
        kind = tuple(map(_kind, values)), len(set(map(id, values)))
        is_new = kind not in self._kinds
        self._kinds.add(kind)
        for position, value in enumerate(values):
            if type(value) in (int, str):
                seen = self._values.setdefault(position, set())
                if value not in seen and len(seen) < _VALUES_PER_ARGUMENT:
                    seen.add(value)
                    is_new = True
        return is_new


def _kind(value: Any) -> Hashable:
    """What a kernel is likely to branch on."""
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and value.is_contiguous()
        shape = value.dim(), min(value.numel(), 2), is_dense
        return value.dtype, value.device.type, value.requires_grad, shape
    if isinstance(value, list | tuple):
        return min(len(value), 3), *map(_kind, value[:3])
    if type(value) in (int, float):
        return value < 0, value == 0, value == 1
    is_choice = isinstance(value, bool | torch.dtype | torch.memory_format)
    return value if is_choice else type(value).__name__

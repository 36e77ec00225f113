"""Working sample arguments for aten operators.

They come from the calls that OpInfo makes, to the operator or to another form of it, from
a table, or else from the schema. A guess can crash its process: use `isolated_map`.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload

from .listed_calls import listed_calls
from .recorded_calls import Call, recorded_calls
from .tensors import faithful_copy

SHAPES = ((4, 4), (4,), (2, 4, 4), (2, 4, 4, 4), (2, 4, 4, 4, 4))
DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)
INDEX_NAMES = {"index", "indices"}
MASK_NAMES = {"mask", "condition"}
SIZE_NAMES = {"size", "shape", "input_sizes", "input_size", "self_size"}
INTEGERS = dict.fromkeys(("dim", "dim1", "low", "from"), 0)
INTEGERS |= dict.fromkeys(("high", "to", "n", "window_length"), 5)


def operator(name: object) -> Any:
    """`aten::add.Tensor`, or None if the installed PyTorch lacks it."""
    base, _, overload = str(name).removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, base, None), overload or "default", None)


def family(op: OpOverload) -> str:
    base = op._schema.name.removeprefix("aten::")
    if base.startswith("__"):
        return base.replace("__i", "__", 1)
    return base.removesuffix("_").removesuffix("_functional")


def inputs_of(op: OpOverload) -> list[torch.Argument]:
    return [argument for argument in op._schema.arguments if not argument.is_out]


@functools.cache
def _calls_by_family() -> dict[str, list[tuple[OpOverload, Call]]]:
    found = defaultdict(list)
    for op, calls in recorded_calls().items():
        found[family(op)] += [(op, call) for call in calls]
    return found


def prepare() -> None:
    """Do the slow part now, so that forked children share it."""
    _calls_by_family()


def calls_for(op: OpOverload, count: int = 12) -> list[Call]:
    """Fresh calls that work on the CPU. `op` takes no out= argument."""
    torch.manual_seed(0)
    relatives = sorted(_calls_by_family().get(family(op), ()), key=lambda r: r[0] != op)
    known = [*listed_calls(family(op)), *(call for _, call in relatives)]
    names = {argument.name for argument in inputs_of(op)}
    fitted = ({k: v for k, v in call.items() if k in names} for call in known)
    working = filter(functools.partial(_works, op), fitted)
    found = list(itertools.islice(working, count))
    if not found:
        working = filter(functools.partial(_works, op), _guesses(op))
        found = list(itertools.islice(working, min(count, 2)))
    return [faithful_copy(call) for call in found]


def _works(op: OpOverload, call: Call) -> bool:
    try:
        op(**faithful_copy(call))
    except Exception:
        return False
    return True


def _guesses(op: OpOverload) -> Iterator[Call]:
    required = [a for a in inputs_of(op) if not a.has_default_value()]
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        yield {a.name: _guess(a, str(a.real_type), shape, dtype) for a in required}


def _guess(
    argument: torch.Argument, kind: str, shape: tuple[int, ...], dtype: torch.dtype
) -> Any:
    name = argument.name
    if kind.startswith("Optional["):
        return None
    if kind == "Tensor":
        return _tensor(name, shape, dtype)
    if kind in ("List[int]", "List[SymInt]"):
        if name in SIZE_NAMES:
            return list(shape)
        return [0] if name.startswith("dim") else [1] * (argument.N or 1)
    if kind.startswith("List["):
        return [_guess(argument, kind[5:-1], shape, dtype) for _ in range(2)]
    return {
        "int": INTEGERS.get(name, 1),
        "SymInt": INTEGERS.get(name, 1),
        "float": 0.5,
        "number": 2,
        "bool": False,
        "ScalarType": dtype,
        "Device": torch.device("cpu"),
    }.get(kind)


def _tensor(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if name in INDEX_NAMES:
        return torch.zeros(shape, dtype=torch.int64)
    if name in MASK_NAMES or dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if name == "scalars":
        shape = (2,)
    if dtype == torch.int64:
        return torch.randint(1, 4, shape)
    return torch.rand(shape, dtype=dtype) * 0.8 + 0.1

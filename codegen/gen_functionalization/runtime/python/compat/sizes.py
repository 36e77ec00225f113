"""Sizes that a tracer holds as symbols."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from traceback import walk_tb
from typing import Any

import torch

from ..release import RUNNING

# Whether PyTorch's own slice takes bounds that depend on data.
SLICES_BY_DATA = RUNNING >= (2, 10)


def _shapes() -> Any:
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes


def guard_or_false(condition: Any) -> bool:
    """A condition on sizes; false where it depends on data that tracing does not have.

    An equation must hold by its form: taking it from an example would freeze a size.
    """
    if isinstance(condition, bool):
        return condition
    if condition.node.expr.is_Equality:
        return False
    return bool(_shapes().guard_or_false(condition))


def statically_known_true(condition: Any) -> bool:
    """A condition on sizes; true only if it holds for all of them. It adds no guard."""
    if isinstance(condition, bool):
        return condition
    return bool(_shapes().statically_known_true(condition))


def expect_equal(first: Any, second: Any) -> bool:
    """Where data decides, the tracer takes them for equal and a graph asserts it."""
    is_equal = first == second
    if isinstance(is_equal, bool):
        return is_equal
    return bool(_shapes().expect_true(is_equal))


def depends_on_data(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and not number.node.has_hint()


def example_of(size: Any, unknown: int = 0) -> int:
    """Its value in the example that is being traced, with no guard on that."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return unknown if hint is None else int(hint)


def record_now(numbers: Iterable[Any]) -> None:
    """A tracer reads a size from its tensor at first use, when that may have another."""
    tracer = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    symbols = [number for number in numbers if isinstance(number, torch.SymInt)]
    for symbol in symbols if tracer else ():
        from torch.fx.experimental.proxy_tensor import get_proxy_slot

        get_proxy_slot(symbol, tracer.tracer, None, lambda thunk: thunk.force())


def with_symbolic_kernels() -> Any:
    """A guard that prefers the Meta kernels written in Python, which take symbols."""
    return torch._C._EnablePythonDispatcher()  # type: ignore[attr-defined, unused-ignore]


def symbolic_view_kernel(name: str) -> Any:
    """Before 2.12, only a fake tensor's `view` takes sizes that depend on data."""
    if name != "aten::view" or RUNNING >= (2, 12):
        return None
    return partial(vars(torch._subclasses.fake_impls)["_view_meta"], None, None)


def name_needed_release(error: BaseException) -> None:
    """Add to an error of an older tracer, where later releases do better."""
    if RUNNING >= (2, 12) or "or later" in str(error):
        return
    frames = [frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)]
    is_undecided = type(error).__name__ == "GuardOnDataDependentSymNode"
    if is_undecided and "//" in str(error).partition("\n")[0]:
        feature, release = (
            "A slice with a step, of a size that depends on data,",
            "2.12",
        )
    elif RUNNING >= (2, 10):
        return
    elif is_undecided:
        feature, release = "A slice whose bounds depend on data", "2.10"
    elif isinstance(error, AttributeError) and "trace_scan" in frames:
        feature, release = "The gradient of scan", "2.10"
    else:
        return
    error.args = (
        f"{feature} can need PyTorch {release} or later to be traced.\n{error}",
    )


def assume(condition: Any) -> None:
    """Tell the tracer what it cannot work out. A graph may assert it."""
    torch._check(condition)

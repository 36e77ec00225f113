"""Sizes that a tracer holds as symbols."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..release import RUNNING

# Whether PyTorch's own slice takes bounds that depend on data.
SLICES_BY_DATA = RUNNING >= (2, 10)


def _shapes() -> Any:
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes


def surely(condition: Any) -> bool:
    """A condition on sizes; false where it depends on data that tracing does not have.

    An equation must hold by its form: taking it from an example would freeze a size.
    """
    if isinstance(condition, bool):
        return condition
    if condition.node.expr.is_Equality:
        return False
    return bool(_shapes().guard_or_false(condition))


def expect_equal(first: Any, second: Any) -> bool:
    """Where data decides, the tracer takes them for equal and a graph asserts it."""
    is_equal = first == second
    if isinstance(is_equal, bool):
        return is_equal
    return bool(_shapes().expect_true(is_equal))


def depends_on_data(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and not number.node.has_hint()


def with_symbolic_kernels() -> Any:
    """A guard that prefers the Meta kernels written in Python, which take symbols."""
    return torch._C._EnablePythonDispatcher()  # type: ignore[attr-defined, unused-ignore]


def symbolic_view_kernel(name: str) -> Any:
    """Before 2.12, only a fake tensor's `view` takes sizes that depend on data."""
    if name != "aten::view" or RUNNING >= (2, 12):
        return None
    return partial(vars(torch._subclasses.fake_impls)["_view_meta"], None, None)


def name_needed_release(error: BaseException) -> None:
    """Add to PyTorch's error, if a later release takes more sizes that depend on data."""
    is_guard = type(error).__name__ == "GuardOnDataDependentSymNode"
    advice = "Slices and loops whose sizes depend on data need PyTorch 2.10 or later."
    if is_guard and not SLICES_BY_DATA and advice not in str(error):
        error.args = (f"{advice}\n{error}",)


def assume(condition: Any) -> None:
    """Tell the tracer what it cannot work out. A graph may assert it."""
    torch._check(condition)

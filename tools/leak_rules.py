"""Find the functional operators whose default kernel calls a view or a mutation."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch._C import DispatchKey

from gen_functionalization.analysis.plan import HiddenMutation, Mutation, Operator
from harness import purity
from harness.aten_calls import calls_for, operator
from harness.recorded_calls import default_key
from harness.tensors import tensors_in

from .rule_files import RuleFile, under_key, underived_plan

# Kernels and inverses call these, whatever the operator.
CALLED_BY_THE_PASS = {"_to_copy", "clone", "copy"}
# Their default kernels read CPU memory, so no other backend can run them.
CPU_ONLY = {"_nnpack_spatial_convolution", "mkldnn_convolution"}
# Why else a default kernel cannot run under the pass again.
BEYOND_THE_PASS = {
    "_conj_physical": "it leads back to itself through the composite conj_physical",
    "fft_fftfreq": "it resizes an empty slice over the rest of its base",
    "kaiser_window": "it calls the device's kernel past the dispatcher",
}


class _Tracer(purity.QuietMode):
    def __init__(self) -> None:
        super().__init__()
        self.called: dict[str, bool] = {}

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op not in purity.BOOKKEEPING and op.namespace == "aten":
            name = op.name().removeprefix("aten::")
            leaks = purity.is_view(op) or purity.mutates(op, args)
            self.called[name] = self.called.get(name, False) or leaks
        return op(*args, **(kwargs or {}))


@functools.cache
def _operators() -> dict[str, Operator]:
    return {op.name.local: op for op in underived_plan().operators}


@functools.cache
def candidates() -> list[str]:
    plan = underived_plan()
    copies = {view.copy.name for view in plan.views.values()}
    scatters = {view.inverse.operator for view in plan.views.values()}
    return [
        op.name.local
        for op in plan.operators
        if op.kind == "functional"
        and op.kernel is None
        and op.name not in copies | scatters
        and op.name.local not in CPU_ONLY
        and operator(op.name)
        and default_key(operator(op.name))
    ]


def _leaks(name: str) -> list[str] | None:
    return sorted(callee for callee, leaks in _called_by(name).items() if leaks) or None


def _mendable_leaks(name: str) -> list[str] | None:
    return _leaks(name) if _leaks(name) and not _is_primitive(name) else None


def _primitive_leaks(name: str) -> list[str] | None:
    # A kernel on the other default key says itself that it is not for such backends.
    serves_all = default_key(operator(name)) == DispatchKey.CompositeExplicitAutograd
    return _leaks(name) if serves_all and _leaks(name) and _is_primitive(name) else None


def _is_primitive(name: str) -> bool:
    is_variant = _operators()[name].autogen_of is not None
    return (
        is_variant
        or name in {*CALLED_BY_THE_PASS, *BEYOND_THE_PASS}
        or _leads_back(name)
    )


@functools.cache
def _called_by(name: str) -> dict[str, bool]:
    """What the default kernel calls itself, and whether that is a view or a mutation."""
    op, tracer = operator(name), _Tracer()
    calls = calls_for(op)
    if any(argument.name == "device" for argument in op._schema.arguments):
        # A factory may take a shortcut on the CPU.
        calls += [call | {"device": "meta"} for call in calls if not tensors_in(call)]
    for call in calls:
        with contextlib.suppress(Exception), tracer:
            op._op_dk(default_key(op), **call)
    return tracer.called


def _functional_form(name: str) -> str:
    kernel = _operators()[name].kernel if name in _operators() else None
    kernel = kernel.then if isinstance(kernel, HiddenMutation) else kernel
    return kernel.functional.name.local if isinstance(kernel, Mutation) else name


def _leads_back(name: str) -> bool:
    """A kernel may call its own operator with simpler arguments; that is no cycle."""
    waiting = [_functional_form(c) for c in _called_by(name) if c != name]
    seen = set()
    while waiting:
        callee = waiting.pop()
        if callee == name:
            return True
        if callee not in seen and callee in candidates():
            seen.add(callee)
            waiting += map(_functional_form, _called_by(callee))
    return False


LEAKS = RuleFile(
    ("leaks",),
    "aten_leaks.yaml",
    "The views and mutations that an operator's default kernel calls, for the operators\n"
    "that can run under the pass again. primitive_leaks.yaml has the others.",
    candidates,
    under_key("leaks", _mendable_leaks),
)
PRIMITIVES = RuleFile(
    ("leaks",),
    "primitive_leaks.yaml",
    "Operators that a backend must implement itself: the default kernel leaks, and under\n"
    "the pass it would lead back to the same operator. Only `audit` reads this file.",
    candidates,
    under_key("leaks", _primitive_leaks),
)

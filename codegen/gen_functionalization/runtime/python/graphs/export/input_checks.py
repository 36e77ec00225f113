"""Conditions on a call, which an ExportedProgram's `module()` checks before it runs.

PyTorch keeps a program's guards as Python expressions, saves them with it, and evaluates them
with the user's flat inputs as `args`. A saved program loads without us, so each check here is
text that stands alone. A guard is not given the parameters and buffers: it takes them from the
module that is calling it, so it also sees those that were replaced after the export.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ...compat.exporting import HAS_ADDRESS, IS_AUTOCAST_ON, guards_of
from ...compat.sizes import example_of
from ...core.geometry import geometry_of

_STATE = """__import__('operator').attrgetter({targets})(next(
    module for frame, _ in __import__('traceback').walk_stack(__import__('sys')._getframe())
    for caller in [frame.f_locals.get('self')]
    for module in [caller.module if isinstance(caller, torch.fx.Interpreter) else caller]
    if hasattr(module, '_guards_fn')))"""

# Each tensor becomes (first byte, last byte + 1, its steps in bytes, width, its Use).
_SPANS = """sorted(
    (t.data_ptr(), t.data_ptr() + reach, index, steps, t.element_size(), use)
    for index, (t, use) in enumerate(zip({tensors}, {uses})) if {has_address}
    for steps in [[] if t.is_contiguous() else
        [(s * t.element_size(), n) for s, n in zip(t.stride(), t.shape) if n > 1]]
    for reach in [t.element_size() + sum(s * (n - 1) for s, n in steps) if steps else t.nbytes])"""

# Spans that meet share nothing if some stride is a period in which each has a part of its own.
_APART = """(lambda spans, width: not any(
    (a[5][0] < b[5][1] or b[5][0] < a[5][1]) and (a[5][2] or b[5][2]) and not any(
        width(a, period) <= (b[0] - a[0]) % period <= period - width(b, period)
        for period, _ in a[3] + b[3] if period)
    for i, a in enumerate(spans, 1) if i < len(spans) and spans[i][0] < a[1]
    for b in spans[i:] if b[0] < a[1]))({spans}, lambda span, period:
        span[4] + sum(s * (n - 1) for s, n in span[3] if s % period) if span[3]
        else span[1] - span[0])"""

_NO_REPEATS = """{0}.is_contiguous() or all(
    s > sum(r * (m - 1) for r, m in steps[:i])
    for steps in [sorted((s, n) for s, n in zip({0}.stride(), {0}.shape) if n > 1)]
    for i, (s, _) in enumerate(steps))"""

_TRACED = "torch.compiler.is_compiling() or "
_OURS = " or torch._assert(False, 'Guard failed: "


class Use(NamedTuple):
    """When a graph uses an input, on any scale that grows as it runs."""

    first_write: float = math.inf
    last_use: float = -1

    def disturbs(self, other: Use) -> bool:
        return self.first_write < other.last_use


class InputChecks:
    """Each method adds guards to `program`. Inputs go by the names of their placeholders."""

    def __init__(self, program: ExportedProgram) -> None:
        specs = program.graph_signature.input_specs
        nodes = program.graph.find_nodes(op="placeholder")
        self._guards = guards_of(program)
        self._values = {node.name: node.meta.get("val") for node in nodes}
        users = [spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT]
        self._users = {name: f"args[{i}]" for i, name in enumerate(users)}
        self._state = {spec.arg.name: spec.target for spec in specs if spec.target}

    def require(self, condition: str, message: str) -> None:
        """`message` has no quotes: PyTorch pastes the whole guard between two."""
        guard = f"({' '.join(condition.split())}){_OURS}{message}')"
        if guard not in self._guards:
            self._guards.append(guard)

    def _given(self, names: Iterable[str]) -> list[tuple[str, str, torch.Tensor]]:
        values = self._values
        return [
            (name, self._users[name], values[name])
            for name in names
            if name in self._users and isinstance(values[name], torch.Tensor)
        ]

    def _tensors(self, names: Sequence[str]) -> str:
        """A tuple of them. The user's come first."""
        given = "".join(f"{self._users[n]}, " for n in names if n in self._users)
        targets = [_quoted(self._state[n]) for n in names if n not in self._users]
        state = _STATE.format(targets=", ".join(targets))
        return (
            f"({given}{'*' * (len(targets) > 1)}{state},)" if targets else f"({given})"
        )

    def strides(self, names: Iterable[str]) -> None:
        """These have the strides of their examples."""
        for name, arg, value in self._given(names):
            geometry = geometry_of(value, guards=False)
            if geometry.contiguous:
                condition, wanted = f"{arg}.is_contiguous()", "be contiguous"
            elif geometry.dense:
                condition = f"{arg}.permute({geometry.order}).is_contiguous()"
                wanted = f"be dense, with its dimensions in the order {geometry.order}"
            else:
                strides = tuple(map(example_of, geometry.stride))
                condition = f"{arg}.stride() == {strides}"
                wanted = f"have the strides {strides}"
            self.require(condition, _like_example(name, wanted))

    def offsets(self, names: Iterable[str]) -> None:
        for name, arg, value in self._given(names):
            offset = example_of(value.storage_offset())
            self.require(
                f"{_TRACED}{arg}.storage_offset() == {offset}",
                _like_example(name, f"have the storage offset {offset}"),
            )

    def dtypes(self, names: Iterable[str]) -> None:
        for name, arg, value in self._given(names):
            wanted = _like_example(name, f"have the dtype {value.dtype}")
            self.require(f"{arg}.dtype == {value.dtype}", wanted)

    def one_dtype(self, names: Sequence[str]) -> None:
        """Any dtype, as long as it is the same for these. One piece of state stands for all."""
        given = [name for name, _, _ in self._given(names)]
        chosen = given + [name for name in names if name in self._state][:1]
        if given and len(chosen) > 1:
            self.require(
                f"{_TRACED}len({{t.dtype for t in {self._tensors(chosen)}}}) == 1",
                f"{', '.join(chosen)} must have one dtype, as in the export: a write keeps"
                " the dtype of its target. Cast them, or export with such examples",
            )

    def no_gradients(self, names: Iterable[str]) -> None:
        """These require grad only if their examples did."""
        for name, arg, value in self._given(names):
            if not value.requires_grad:
                self.require(
                    f"{_TRACED}not ({arg}.requires_grad and torch.is_grad_enabled())",
                    _like_example(name, "not require grad"),
                )

    def no_autocast(self) -> None:
        self.require(
            f"not {IS_AUTOCAST_ON}",
            "this program writes in place with the dtypes of its export, so it cannot run"
            " under autocast. Put the autocast block inside the module that is exported",
        )

    def apart(self, uses: Mapping[str, Use]) -> None:
        """No input shares memory with itself if it is written, or with one that disturbs it.

        Two pieces of state are not compared: the export has seen how they lie.
        """
        given = [name for name, _, _ in self._given(uses)]
        for name in (name for name in given if uses[name].first_write < math.inf):
            self.require(
                _TRACED + _NO_REPEATS.format(self._users[name]),
                f"{name} is written, so its elements must not overlap. Pass a clone()",
            )

        def matters(name: str, others: Iterable[str]) -> bool:
            own = uses[name]
            rest = (uses[other] for other in others if other != name)
            return any(own.disturbs(use) or use.disturbs(own) for use in rest)

        state = [name for name in uses if name in self._state and matters(name, given)]
        names = [name for name in given if matters(name, given + state)] + state
        if names:
            times = [(*uses[name], name in self._users) for name in names]
            spans = _SPANS.format(
                tensors=self._tensors(names),
                uses=str(times).replace("inf", "1e99"),
                has_address=HAS_ADDRESS.format("t"),
            )
            written = [name for name in names if uses[name].first_write < math.inf]
            self.require(
                _TRACED + _APART.format(spans=spans),
                f"inputs that are written ({', '.join(written[:4])}"
                f"{', ...' * (len(written) > 4)}) must not overlap other inputs or buffers."
                " Pass a clone(), or pass the base and take the views inside the module",
            )


def with_state_as_arguments(
    guards: Iterable[str], targets: Sequence[str], position: int
) -> list[str]:
    """For a program that takes `targets` from `position` on, and writes to nothing."""

    def moved(found: re.Match[str]) -> str:
        index = int(found[1])
        return f"args[{index + len(targets) * (index >= position)}]"

    kept = []
    for guard in guards:
        if _OURS in guard:
            guard = re.sub(r"args\[(\d+)\]", moved, guard)
            for index, target in enumerate(targets, position):
                text = " ".join(_STATE.format(targets=_quoted(target)).split())
                guard = guard.replace(text, f"args[{index}]")
        if "must not overlap" not in guard:
            kept.append(guard)
    return kept


def _like_example(name: str, wanted: str) -> str:
    return (
        f"{name} must {wanted}, like the example of the export: the graph relies on that."
        " Pass such a copy, or export with such an example"
    )


def _quoted(target: str) -> str:
    is_safe = re.fullmatch(r"[\w.-]+", target, re.ASCII)
    return repr(target) if is_safe else f"bytes({[*target.encode()]}).decode()"

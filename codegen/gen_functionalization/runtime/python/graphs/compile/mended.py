"""Compile a graph that has hazards: rewrite it, and hand that to PyTorch.

A dry run on fake tensors comes first. It gives the epilogue, which a cache of PyTorch's would
not, and the number of results, which AOTAutograd wants before it traces.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.backends import (
    as_traced,
    cached_as,
    fake_mode_of,
    run_untraced,
)
from ...core.arguments import clone_with_strides
from ...core.geometry import is_strided
from ..hazards import Findings
from .compilers import Compiler
from .epilogue import with_history
from .functional import apart
from .rewrite import Rewrite
from .selection import Selection
from .selective import Interface, Session, begin, mend
from .sharing import Link


class Mended:
    """With `numbers` it is for the sizes of one call, and Dynamo is not waiting for it.

    The `rebased` inputs are traced as if each began a storage of its own.
    """

    def __init__(
        self,
        findings: Findings,
        compiler: Compiler,
        inputs: Sequence[Any],
        rebased: Collection[int],
        links: Sequence[Link] = (),
        numbers: Mapping[int, Any] | None = None,
    ) -> None:
        operators = findings.replay.operators()
        session = Session(compiler.options, operators, is_static=numbers is not None)
        linked = {link.slot for link in links}
        findings.at_risk |= {s for s in findings.replay.storages if linked & {*s.slots}}
        selection = Selection(findings, compiler.options.changes_operators)
        selected = {slot for storage in selection.storages for slot in storage.slots}
        # Compiled autograd passes a list, which the graph empties to free its tensors.
        is_boxed = any(isinstance(item, list) for item in inputs)
        interface = Interface(len(findings.replay.inputs))
        if not is_boxed:
            interface = _interface(findings, len(inputs), selected, links)
            interface = interface._replace(numbers=numbers or {})
        self._passed, self._copied = interface.passed or (), interface.copied
        rewrite = Rewrite(selection, session, interface)

        mode = fake_mode_of(inputs)
        examples = [*inputs] if is_boxed else [inputs[slot] for slot in self._passed]
        for position, slot in enumerate(self._passed):
            if _has_own_storage(inputs[slot]) and (slot in rebased or slot in selected):
                keeps_offset = slot in selected and slot not in interface.copied
                examples[position] = _example(inputs[slot], mode, keeps_offset)
        with session.tracing():
            if selection.storages and not is_boxed:
                run_untraced(
                    rewrite.module(), [as_traced(x, mode) for x in examples], mode
                )
            self._epilogue = session.epilogue
            count = len(self._epilogue.results) if self._epilogue else None
            with cached_as(compiler.cache_key(), [begin, mend]):
                self._compiled = compiler(rewrite.module(count), examples, True)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        passed, copied = self._passed, self._copied
        values = self._compiled(
            *[
                _copy(inputs[slot]) if slot in copied else inputs[slot]
                for slot in passed
            ]
        )
        return self._epilogue(inputs, values) if self._epilogue else values

    def for_dynamo(self, attributes: Sequence[Tensor]) -> Callable[..., Any]:
        if self._epilogue is None:
            return self._compiled
        return lambda *arguments: self([*arguments, *attributes])


def _interface(
    findings: Findings, count: int, selected: set[int], links: Sequence[Link]
) -> Interface:
    """The graph takes its placeholders, the attributes at risk, and what the links add."""
    nodes = findings.replay.inputs
    passed = [
        slot
        for slot in range(count)
        if slot >= len(nodes) or slot in selected or nodes[slot].op == "placeholder"
    ]
    copied = {slot for each in findings.facts.recomputed for slot in each.slots}
    copied &= selected
    if findings.facts.is_differentiated:
        copied.update(link.source for link in links)
    copied.difference_update(link.slot for link in links)
    return Interface(count, passed, links, frozenset(copied))


def _has_own_storage(item: Any) -> bool:
    is_tensor = isinstance(item, Tensor) and is_strided(item)
    return is_tensor and not hasattr(item, "__tensor_flatten__")


def _copy(tensor: Tensor) -> Tensor:
    with torch.enable_grad():
        return clone_with_strides(tensor)


def _example(real: Tensor, mode: Any, keeps_offset: bool) -> Tensor:
    fake = apart(as_traced(real, mode), keeps_offset).requires_grad_(real.requires_grad)
    if real.is_leaf:
        return fake
    with mode, torch.inference_mode(False):
        return with_history(fake.detach(), fake)

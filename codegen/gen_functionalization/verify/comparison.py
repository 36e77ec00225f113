"""Hold an operator's generated kernel against eager, on a call that the program has made.

Both run again in a sandbox, each on its own copy of the arguments as they were.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.python.compat.bindings import Overload
from ..runtime.python.compat.dispatch import DispatchMode
from ..runtime.python.compat.tensors import storage_key
from ..runtime.python.core.arguments import (
    as_list,
    map_tensors,
    tensors_in,
    with_tensors,
)
from ..runtime.python.core.library import signature_of
from . import records
from .differences import Outcome, difference
from .memory import LARGEST_COPY, Snapshot, tensor_on
from .records import Claim, Differed, Unchecked
from .sandbox import Aborted, sandboxed

Function = Callable[..., Any]

_PACKAGE = "_verified"
# The sandbox stops what goes through torch.distributed. These may have a transport of their own.
_COLLECTIVE = re.compile(
    r"c10d|nccl|all_?(reduce|gather|to_?all)|reduce_?scatter|barrier"
)
# The pass says so, loudly, where it cannot be right.
_REFUSAL = re.compile(
    "cannot be functionalized|unsupported operation|cannot scatter|returns another view"
)
# So many equal outcomes in a row show that an operator has no state of its own.
_REPEATS = 8


class Verdict(NamedTuple):
    """With `is_final`, no later call would fare otherwise."""

    fact: Differed | Unchecked
    is_final: bool = False


class _AsIfTraced(DispatchMode):
    """With nobody watching, the pass takes short cuts past a view's copy and scatter."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return op(*args, **(kwargs or {}))


class Comparer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.is_running = False

    def compare(
        self,
        claim: Claim,
        op: Overload,
        values: Sequence[Any],
        snapshots: list[Snapshot],
        allowed: Collection[str],
    ) -> Verdict | None:
        """None if they agree."""
        if _COLLECTIVE.search(claim.name):
            return _not_compared("it is a collective", is_final=True)
        if why := _why_not_copied(snapshots):
            return _not_compared(why)
        functionalize = self._functionalize

        def judge() -> Verdict | None:
            self.is_running = True
            with torch.no_grad():
                return Replay(claim, op, values, snapshots, allowed).judge(
                    functionalize
                )

        verdict = sandboxed(judge)
        if isinstance(verdict, Aborted):
            return _not_compared(verdict.reason, is_final=True)
        return verdict

    @functools.cached_property
    def _functionalize(self) -> Function:
        """Loaded in the program, once, and not in every fork. Loading changes nothing."""
        package = module_from_spec(ModuleSpec(_PACKAGE, None, is_package=True))
        package.__path__.append(str(self._folder))
        sys.modules.setdefault(_PACKAGE, package)
        aten = import_module(f"{_PACKAGE}.{records.ATEN_MODULE}")
        library = import_module(f"{_PACKAGE}.{records.LIBRARY_MODULE}")
        functionalize = functools.partial(
            aten.functionalize, remove="mutations_and_views", libraries=[library]
        )
        functionalize(print)  # Imports the pass.
        return functionalize


class Replay:
    """One call, to be made any number of times."""

    def __init__(
        self,
        claim: Claim,
        op: Overload,
        values: Sequence[Any],
        snapshots: list[Snapshot],
        allowed: Collection[str],
    ) -> None:
        self._claim, self._op, self._values = claim, op, list(values)
        self._snapshots = snapshots
        self._targets = [each for each in snapshots if each.name in allowed]
        # Whether each tensor gets memory of its own, even where the program's shared theirs.
        self._is_apart = False

    def judge(self, functionalize: Function) -> Verdict | None:
        verdict = self._judge(self._call_and_read, functionalize)
        if verdict is None and self._claim.is_view:
            verdict = self._judge(self._call_and_write, functionalize)
            if verdict and isinstance(verdict.fact, Differed):
                detail = f"after a write through the view, {verdict.fact.detail}"
                return Verdict(verdict.fact._replace(detail=detail))
        return verdict

    def _judge(self, program: Function, functionalize: Function) -> Verdict | None:
        streams = self._random_streams()
        try:
            wanted = self._run(program)
        except Exception as error:
            is_probe = program == self._call_and_write
            return (
                None if is_probe else _not_compared(f"called again, {_raised(error)}")
            )
        is_random = streams != self._random_streams()
        try:
            got = self._run(functools.partial(_as_if_traced, functionalize(program)))
        except Exception as error:
            if _REFUSAL.search(str(error)):
                return _not_compared(f"the pass refuses it: {_first_line(error)}")
            detail: str | None = _raised(error)
        else:
            detail = difference(got, wanted)
            if detail is None:
                # Arguments that overlap do not get to the operator's functional partner.
                return self._judge_apart(program, functionalize)
            if is_random:
                return _not_compared("it is random", is_final=True)
        for _ in range(_REPEATS):
            if difference(self._run(program), wanted):
                return _not_compared("eager varies from call to call", is_final=True)
        if self._has_overlap():
            apart = self._judge_apart(program, functionalize)
            return apart or Verdict(Differed(str(detail), "overlap"))
        targets = self._targets
        is_view = len(targets) == 1 and targets[0].is_rearranged()
        return Verdict(Differed(str(detail), "metadata" if is_view else ""))

    def _has_overlap(self) -> bool:
        pairs = () if self._is_apart else product(self._targets, self._snapshots)
        return any(a is not b and a.overlaps(b) for a, b in pairs)

    def _judge_apart(
        self, program: Function, functionalize: Function
    ) -> Verdict | None:
        if not self._has_overlap():
            return None
        self._is_apart = True
        return self._judge(program, functionalize)

    def _call(self, values: list[Any]) -> list[Any]:
        args, kwargs = signature_of(self._op).split(values)
        return as_list(self._op, self._op(*args, **kwargs))

    def _call_and_read(self, values: list[Any]) -> list[Any]:
        """The pass returns a view of an input as just that, and not by its copying form."""
        results: list[Any] = map_tensors(Tensor.clone, self._call(values))
        return results

    def _call_and_write(self, values: list[Any]) -> list[Any]:
        """Puts a view's inverse to work, with values that show where each element went."""
        for number, view in enumerate(tensors_in(self._call(values) or values)):
            marks = (torch.arange(view.numel()) + 7 * number) % 101
            view.copy_(marks.view(view.shape))
        return []

    def _run(self, program: Function) -> Outcome:
        storages: dict[int, torch.UntypedStorage] = {}
        copies: dict[tuple[int, int], Tensor] = {}
        tensors = []
        around = {}
        for each in self._snapshots:
            (part,), (before,) = each.parts, each.copies
            key = id(each) if self._is_apart else storage_key(part.storage)
            if key not in storages:
                storages[key] = part.storage.clone()
                storages[key].resize_(each.capacity)
            if before is not None:
                part.bytes_on(storages[key]).copy_(before)
            geometry = part.geometry
            copy = tensor_on(storages[key], geometry)
            tensors.append(copies.setdefault((key, id(each.tensor)), copy))
            count = each.capacity // geometry.dtype.itemsize
            if geometry.numel and (count > geometry.numel or each.is_rearranged()):
                whole = geometry.reshaped((count,), (1,), 0)
                around[f"the storage of {each.name}"] = tensor_on(storages[key], whole)
        values = with_tensors(self._values, tensors)
        results = program(values)
        arguments = zip(self._claim.arguments, values, strict=True)
        return {
            **{f"result {number}": item for number, item in enumerate(results)},
            **{name: value for name, value in arguments if tensors_in(value)},
            **around,
        }

    def _random_streams(self) -> list[Any]:
        given = [value for value in self._values if isinstance(value, torch.Generator)]
        return [each.get_state().tolist() for each in (torch.default_generator, *given)]


def _as_if_traced(program: Function, values: list[Any]) -> Any:
    with _AsIfTraced():
        return program(values)


def _why_not_copied(snapshots: list[Snapshot]) -> str | None:
    for each in snapshots:
        tensor = each.tensor
        if not tensor.is_cpu:
            return f"a fork cannot use {tensor.device.type} tensors"
        is_odd = (
            tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
        )
        if is_odd or tensor.layout is not torch.strided:
            return f"{each.name} is no plain strided tensor"
        if each.parts[0].storage.nbytes() > LARGEST_COPY:
            return f"the storage of {each.name} is over {LARGEST_COPY >> 30} GiB"
    return None


def _not_compared(why: str, is_final: bool = False) -> Verdict:
    return Verdict(
        Unchecked(f"its kernel was not compared with eager: {why}"), is_final
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _raised(error: Exception) -> str:
    return f"it raises {type(error).__name__}: {_first_line(error)}"

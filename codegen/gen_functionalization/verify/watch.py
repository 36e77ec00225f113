"""Watch the calls of the claimed operators, inside the user's program."""

from __future__ import annotations

import os
import pickle
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..runtime.python.compat.bindings import Overload
from ..runtime.python.compat.dispatch import (
    AUTOCAST_KEYS,
    AUTOGRAD_KEYS,
    PYTHON_KEYS,
    VIEW_TRACKING_KEYS,
    ForceKeys,
    NoTorchFunction,
    key_set,
)
from ..runtime.python.compat.operators import find, has_kernel, is_defined_as
from ..runtime.python.core.arguments import as_list, tensors_in
from ..runtime.python.core.library import signature_of
from . import effects, records
from .comparison import Comparer
from .effects import Named
from .interception import Interception
from .memory import LARGEST_COPY, Snapshot, is_readable, version_of
from .records import Called, Claim, Differed, Fact, Record, Unchecked, Wrote
from .registrations import keep_in_front
from .sampling import Sampler

Result = TypeVar("Result")

_NOT_CALLERS = (
    "<",
    str(Path(__file__).parent) + os.sep,
    str(Path(torch.__file__).parent) + os.sep,
)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
_QUIET_KEYS = PYTHON_KEYS | AUTOGRAD_KEYS | AUTOCAST_KEYS | VIEW_TRACKING_KEYS


class _Calls(threading.local):
    """The operators that this thread is inside of. One call may meet us on two keys."""

    def __init__(self) -> None:
        self.names: set[str] = set()


_inside = _Calls()


def start(folder: Path) -> None:
    claims: list[Claim] = pickle.loads((folder / records.CLAIMS).read_bytes())
    comparer = Comparer(folder)
    keep_in_front([Interception(c.name, Watch(c, folder, comparer)) for c in claims])


class Watch:
    """Makes each call once, as it came, and records every fact the first time it holds."""

    def __init__(self, claim: Claim, folder: Path, comparer: Comparer) -> None:
        self._claim, self._folder, self._comparer = claim, folder, comparer
        self._sampler = Sampler()
        self._recorded: set[tuple[type, Fact]] = set()
        self._op: Overload | None = None
        self._names: Sequence[str] = ()
        self._is_compared = claim.is_compared
        self._counts_writes = False
        # What can be seen of any call at little cost. A new sign gets a closer look.
        self._signs: set[tuple[str, str]] = set()

    def __call__(
        self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        name, inside = self._claim.name, _inside.names
        if name in inside or self._comparer.is_running:
            return call(*args, **kwargs)
        afterwards = self._safely(self._before, args, kwargs)
        if afterwards is None:
            return call(*args, **kwargs)
        inside.add(name)
        try:
            result = call(*args, **kwargs)
        finally:
            inside.discard(name)
        self._safely(afterwards, result)
        return result

    def _safely(self, step: Callable[..., Result], *given: Any) -> Result | None:
        """A tensor that we cannot look into must not end the program."""
        try:
            with NoTorchFunction():
                return step(*given)
        except Exception as error:
            text = str(error).partition("\n")[0][:200]
            why = f"a call went unchecked: {type(error).__name__}: {text}"
            self._record([Unchecked(why)])
            return None

    def _before(self, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """What to do with the result, if the call is on real tensors."""
        if not all(map(is_readable, tensors_in([*args, *kwargs.values()]))):
            return None
        op = find(self._claim.name)
        if op is not self._op:
            self._meet(op)
        if self._names != self._claim.arguments:
            return None
        values = signature_of(op).flatten(args, kwargs)
        arguments = dict(zip(self._names, values, strict=True))
        allowed = self._claim.writes
        if self._claim.flag and arguments[self._claim.flag]:
            allowed |= self._claim.flagged_writes
        tensors = [(n, t) for n, value in arguments.items() for t in tensors_in(value)]
        versions = [version_of(tensor) for _, tensor in tensors]
        is_checked, is_compared = self._sampler.choose(values)
        snapshots = self._snapshots(tensors) if is_checked else None

        def afterwards(result: Any) -> None:
            # A kernel that counts declared writes does so whether or not they happen.
            settled = allowed if self._counts_writes else ()
            counted = [
                pair
                for pair, before in zip(tensors, versions, strict=True)
                if pair[0] not in settled and version_of(pair[1]) != before
            ]
            returned = [name for name, tensor in tensors if tensor is result]
            signs = {("wrote", n) for n, _ in counted} | {
                ("returned", n) for n in returned
            }
            if snapshots is None and signs <= self._signs:
                return
            self._signs |= signs
            with _unobserved():
                facts: list[Fact] = [*effects.writes(snapshots or [], allowed)]
                facts += effects.counted_writes(counted, tensors, allowed)
                facts += effects.results(as_list(op, result), arguments)
                self._record(facts)
                if is_compared and self._is_compared and snapshots is not None:
                    self._compare(op, values, snapshots, allowed)

        return afterwards

    def _meet(self, op: Overload) -> None:
        fits = is_defined_as(self._claim.name, self._claim.schema)
        is_composite = has_kernel(op, "CompositeImplicitAutograd")
        self._record([Called(str(op._schema), fits, is_composite)])
        self._is_compared &= fits
        self._counts_writes = has_kernel(op, "ADInplaceOrView")
        self._names = tuple(argument.name for argument in op._schema.arguments)
        self._op = op

    def _snapshots(self, tensors: list[Named]) -> list[Snapshot]:
        with _unobserved():
            snapshots = [Snapshot(*pair) for pair in tensors]
        self._sampler.spend(sum(each.nbytes for each in snapshots))
        self._record(
            Unchecked(
                f"{each.name} is over {LARGEST_COPY >> 30} GiB, and was not copied"
            )
            for each in snapshots
            if each.is_too_large
        )
        return snapshots

    def _compare(
        self, op: Any, values: Any, snapshots: list[Snapshot], allowed: frozenset[str]
    ) -> None:
        verdict = self._comparer.compare(self._claim, op, values, snapshots, allowed)
        if verdict is not None:
            self._record([verdict.fact])
            self._is_compared &= not verdict.is_final

    def _record(self, facts: Iterable[Fact]) -> None:
        for fact in facts:
            if (type(fact), fact) not in self._recorded:
                self._recorded.add((type(fact), fact))
                if isinstance(fact, Differed) or (
                    isinstance(fact, Wrote) and not fact.is_allowed
                ):
                    self._is_compared = False  # It has a finding already.
                # A worker may outlive the command, and its folder.
                with suppress(FileNotFoundError):
                    record = Record(self._claim.name, fact, _caller())
                    records.append(self._folder, record)


@contextmanager
def _unobserved() -> Iterator[None]:
    """No mode, subclass, transform, autocast or autograd of the program sees a call."""
    with NoTorchFunction(), ForceKeys(key_set(["BackendSelect"]), _QUIET_KEYS):
        yield


def _caller() -> str:
    """The innermost line of the program's own, or else of an installed package."""
    lines = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(_NOT_CALLERS)
        and "torchinductor_" not in frame.f_code.co_filename
    ]
    own = [pair for pair in lines if not pair[0].startswith(_INSTALLED)]
    return next((f"{path}:{line}" for path, line in own or lines), "")

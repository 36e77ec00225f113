"""What PyTorch keeps for a thread, and putting it back after an exception."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat, starmap
from typing import Any

import torch

from .bindings import _C, _functorch
from .dispatch import (
    ExcludeKeys,
    ForceKeys,
    IncludeKey,
    InferenceMode,
    excluded_keys,
    included_keys,
    mode_stack,
    patches,
)
from .functorch import set_transforms, transforms_depth

_OURS = __name__.rpartition(".compat")[0]


def _function_modes() -> list[Any]:
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


@contextmanager
def with_others_functions() -> Iterator[None]:
    """`__torch_function__` is on again, but for our own modes."""
    modes = _function_modes()
    others = [mode for mode in modes if not type(mode).__module__.startswith(_OURS)]
    ends = _C._pop_torch_function_stack, _C._push_on_torch_function_stack
    try:
        _refill(modes, others, *ends)
        with _C._EnableTorchFunction():
            yield
    finally:
        _refill(_function_modes(), modes, *ends)


class ThreadState:
    """An interrupt can come between any two lines, where no `finally` expects it."""

    def __init__(self) -> None:
        self._modes, self._function_modes = mode_stack(), _function_modes()
        self._transforms = transforms_depth()
        self._layers: list[Any] = []
        self._included, self._excluded = included_keys(), excluded_keys()
        self._grad, self._forward_grad = (
            torch.is_grad_enabled(),
            _C._is_fwd_grad_enabled(),
        )
        self._torch_function = _C._get_torch_function_state()
        self._holds = {each: each.holds() for each in list(patches.values())}

    def note_transforms(self) -> None:
        """They can only be read by taking them off, so `restore` must be at hand by now."""
        pop = _functorch.pop_dynamic_layer_stack
        self._layers.extend(starmap(pop, repeat((), self._transforms)))
        set_transforms(self._layers[::-1])

    def restore(self, error: BaseException) -> None:
        _end_guards(error)
        pop_mode = _C._pop_torch_dispatch_stack
        _refill(
            mode_stack(),
            self._modes,
            lambda: pop_mode(None),
            _C._push_on_torch_dispatch_stack,
        )
        _refill(
            _function_modes(),
            self._function_modes,
            _C._pop_torch_function_stack,
            _C._push_on_torch_function_stack,
        )
        if transforms_depth() != self._transforms:
            set_transforms(self._layers[::-1])
        self._restore_keys()
        _C._set_grad_enabled(self._grad)
        _C._set_fwd_grad_enabled(self._forward_grad)
        _C._set_torch_function_state(self._torch_function)
        for each, holds in self._holds.items():
            each.reset(holds)

    def _restore_keys(self) -> None:
        """There is no setter. The guard that ends last puts back what it found: these keys."""
        first, second = (ForceKeys(self._included, self._excluded) for _ in range(2))
        first.__enter__()
        with second:
            first.__exit__(None, None, None)


def _refill(
    now: list[Any],
    wanted: list[Any],
    pop: Callable[[], Any],
    push: Callable[[Any], Any],
) -> None:
    if [*map(id, now)] != [*map(id, wanted)]:
        for _ in now:
            pop()
        for item in wanted:
            push(item)


def _end_guards(error: BaseException | None) -> None:
    """A half-entered guard lives in the traceback, and would act whenever that is freed."""
    seen = {id(frame) for frame, _ in traceback.walk_stack(None)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
            module = frame.f_globals.get("__name__", "")
            if module.startswith(("contextlib", _OURS)) and id(frame) not in seen:
                for local in reversed([*frame.f_locals.values()]):
                    _end(local)
        error = error.__context__


def _end(local: Any) -> None:
    kind = type(local)
    if kind is ExitStack and vars(local):
        local.close()
    elif kind.__module__ == "contextlib" and hasattr(local, "gen"):
        local.gen.close()
    elif kind in (ForceKeys, ExcludeKeys, IncludeKey, InferenceMode):
        local.__exit__(None, None, None)

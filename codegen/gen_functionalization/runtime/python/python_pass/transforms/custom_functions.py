"""Apply a custom autograd.Function below the pass, where a transform takes the gradients.

PyTorch has no hook for `Function.apply`, so one is put in place while such a pass runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import patch, running_passes
from ...compat.functorch import function_apply, hook_function_apply, transforms_depth
from ...core.arguments import tensors_in
from ...core.checks import Unsupported
from ..boundary.running import RunningPass

intercepted = patch(
    "Function.apply", lambda is_on: hook_function_apply(_apply if is_on else None)
)


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    states = running_passes()
    lower = getattr(states[-1], "lower_function", None) if states else None
    # A transform inside the program peels off its own level first, and then comes back.
    is_custom = issubclass(function, torch.autograd.Function)
    if lower and is_custom and not transforms_depth():
        result = lower(function, args, kwargs)
        if result is not NotImplemented:
            return result
    return function_apply.__get__(None, function)(*args, **kwargs)


class _WithoutDirty:
    """A Function's `ctx`. Below the pass the inputs are not written, so none is dirty."""

    def __init__(self, ctx: Any) -> None:
        vars(self)["_ctx"] = ctx

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)

    def mark_dirty(self, *tensors: Tensor) -> None:
        pass


def lower(
    state: RunningPass,
    function: Any,
    args: tuple[Any, ...],
    kwargs: Any,
    run: Callable[..., Any],
) -> Any:
    """NotImplemented where no gradient is taken below, so that plain `apply` is right."""
    with state.in_kernel(function.__name__):
        values, keywords = state.read(args), state.read(kwargs)
        operands = tensors_in([values, list(keywords.values())])
        if not any(map(state.is_differentiated_below, operands)):
            return NotImplemented
        dirty: dict[int, int] = {}
        result = _pure_form(run, function, dirty).apply(*values, **keywords)
        outputs = list(result) if isinstance(result, tuple) else [result]
        for position, output in enumerate(outputs):
            if position in dirty:
                outputs[position] = args[dirty[position]]
                state.write(outputs[position], output, "same")
            elif isinstance(output, Tensor):
                outputs[position] = state.fresh(output)
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _pure_form(run: Callable[..., Any], function: Any, dirty: dict[int, int]) -> Any:
    """`function` with a forward that mutates nothing. It fills `dirty`: output -> input."""
    takes_ctx = function.setup_context is torch.autograd.Function.setup_context

    def on_clones(*args: Any, **kwargs: Any) -> Any:
        inputs = [a.clone() if isinstance(a, Tensor) else a for a in args[takes_ctx:]]
        ctx = [_WithoutDirty(args[0])] if takes_ctx else []
        result = function.forward(*ctx, *inputs, **kwargs)
        outputs = [id(o) for o in (result if isinstance(result, tuple) else [result])]
        for position, item in enumerate(inputs):
            if isinstance(item, Tensor) and item._version:
                if id(item) not in outputs:
                    raise Unsupported(
                        "its forward writes to an input that it does not return"
                    )
                dirty[outputs.index(id(item))] = position
        return result

    def forward(*args: Any, **kwargs: Any) -> Any:
        return run(on_clones, args, kwargs)

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        outputs, current = output if isinstance(output, tuple) else (output,), list(
            inputs
        )
        for position, source in dirty.items():
            current[source] = outputs[position]
        function.setup_context(_WithoutDirty(ctx), tuple(current), output)

    members = {"forward": staticmethod(forward)}
    if not takes_ctx:
        members["setup_context"] = staticmethod(setup_context)
    return type(function)(function.__name__, (function,), members)

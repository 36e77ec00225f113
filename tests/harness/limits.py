"""The limits that the manual names, and how to tell that a random program met one."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .program_generator import Program, Run, defined_part
from .stacks import FUNCTORCH, GRADIENTS, TRACERS, Case
from .tensors import addresses

DEPENDS_ON_STRIDES = r"reshape|flatten|contiguous|stride|memory_format|resize_"
UNRECORDED = r"no_grad|\.detach\(|\.data\b|\.view\(torch\."
VIEWS_THAT_PYTORCH_GETS_WRONG = "|".join(
    [
        r"\.expand\(|unfold|as_strided|unsafe_split|conj\(|_neg_view",
        r"resize_|set_\(|\.t_\(|transpose_|squeeze_",  # in place
        r"\.data\b|\.detach|\.view\(torch\.|no_grad",  # their gradients
    ]
)


class Difference(NamedTuple):
    case: Case
    detail: str
    agrees: Callable[[Case], bool]  # whether another case is free of wrong results

    def uses(self, pattern: str) -> bool:
        return any(re.search(pattern, step.source) for step in self.case.program.steps)

    def agrees_with(self, **changes: Any) -> bool:
        """Whether the program, once it is changed in that way, has no wrong result."""
        program = self.case.program._replace(**changes)
        if program == self.case.program:
            return False
        return self.agrees(self.case._replace(program=defined_part(program)))

    def agrees_without(self, pattern: str) -> bool:
        steps = self.case.program.steps
        kept = tuple(step for step in steps if not re.search(pattern, step.source))
        return self.agrees_with(steps=kept)

    def agrees_spelled(self, pattern: str, replacement: str) -> bool:
        steps = tuple(
            step._replace(source=re.sub(pattern, replacement, step.source))
            for step in self.case.program.steps
        )
        return self.agrees_with(steps=steps)

    def is_refusal(self, pattern: str) -> bool:
        return bool(re.search(f"raises NotImplementedError.*({pattern})", self.detail))


class Limit(NamedTuple):
    """`words` stand on that page of the manual; a test holds them there."""

    page: str
    words: str
    explains: Callable[[Difference], bool]


def _differentiates_a_graph(case: Case) -> bool:
    layers = case.layers
    return any(
        not GRADIENTS.isdisjoint(layers[:depth])
        for depth, layer in enumerate(layers)
        if layer in TRACERS
    )


def _reaches_outside(program: Program) -> bool:
    found = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            is_window = func in (torch.Tensor.as_strided, torch.Tensor.as_strided_)
            held = set(addresses(args[0])) if is_window else None
            result = func(*args, **(kwargs or {}))
            found.append(is_window and not held.issuperset(addresses(result)))
            return result

    with Watcher():
        Run(program)
    return any(found)


def _on_bases_of_their_own(inputs: tuple[str, ...]) -> tuple[str, ...]:
    taken = [text[:2] for text in inputs]
    return tuple(
        (
            f"{text[:2]}.clone(){text[2:]}"
            if text[:2] in taken[:i] and not text.startswith(".clone()", 2)
            else text
        )
        for i, text in enumerate(inputs)
    )


def _in_row_major_order(inputs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(text.replace("torch.channels_last", "None") for text in inputs)


def _copied_if_sliced(inputs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{text}.clone()" if text.endswith("]") else text for text in inputs)


OF_THE_PASS = [
    Limit(
        "python.md",
        "a write to inputs that alias each other",
        lambda d: d.case.has(FUNCTORCH) and d.is_refusal("shares memory with another"),
    ),
    Limit(
        "python.md",
        "growing an input",
        lambda d: d.case.has(FUNCTORCH) and d.is_refusal("storage the pass cannot see"),
    ),
    Limit(
        "python.md",
        "A write to a tensor after `detach_()`",
        lambda d: d.uses(r"\.detach_\(") and "new_fn INTERNAL ASSERT" in d.detail,
    ),
    Limit(
        "python.md",
        "`as_strided` that reaches outside its argument",
        lambda d: d.case.has(GRADIENTS)
        and _reaches_outside(d.case.program)
        and d.agrees_without("as_strided"),
    ),
    Limit(
        "python.md",
        "except where it replaced an infinity or a NaN",
        lambda d: _differentiates_a_graph(d.case)
        and d.uses(UNRECORDED)
        and d.agrees_spelled("torch.inf", "1"),
    ),
]

# Each of these explains a difference only if the program agrees once the cause is gone.
OF_THE_WRAPPER = [
    Limit(
        "cpp.md",
        "Inputs that share storage",
        lambda d: d.agrees_with(inputs=_on_bases_of_their_own(d.case.program.inputs)),
    ),
    Limit(
        "cpp.md",
        "`set_` on an input",
        lambda d: d.agrees_without(r"x\d\.set_|set_\(x\d"),
    ),
    Limit(
        "cpp.md",
        "`resize_` of a slice of a larger tensor that was passed in",
        lambda d: d.uses("resize_")
        and d.agrees_with(inputs=_copied_if_sliced(d.case.program.inputs)),
    ),
    Limit(
        "cpp.md",
        "A view that eager refuses for its strides",
        lambda d: d.case.mode == "mutations_and_views"
        and d.detail.startswith("no error")
        and d.agrees(d.case._replace(mode="mutations")),
    ),
    Limit(
        "cpp.md",
        "The strides of a result that is not pointwise",
        lambda d: d.case.mode == "mutations_and_views"
        and d.uses(DEPENDS_ON_STRIDES)
        and d.agrees(d.case._replace(mode="mutations")),
    ),
    Limit(
        "cpp.md",
        "The gradient of `.data`",
        lambda d: d.case.has(GRADIENTS) and d.agrees_spelled(r"\.data\b", ".detach()"),
    ),
    Limit(
        "cpp.md",
        "`detach_()` of a tensor that has views",
        lambda d: d.case.has(GRADIENTS) and d.agrees_without(r"\.detach_\("),
    ),
    Limit(
        "cpp.md",
        "Gradients that eager drops",
        lambda d: d.case.has(GRADIENTS)
        and _reaches_outside(d.case.program)
        and d.agrees_without("as_strided"),
    ),
    Limit(
        "cpp.md",
        "A write that autograd does not see, over an infinity",
        lambda d: d.case.has(GRADIENTS)
        and d.uses(UNRECORDED)
        and d.agrees_spelled("torch.inf", "1"),
    ),
    Limit(
        "cpp.md",
        "Differentiating a traced graph",
        lambda d: _differentiates_a_graph(d.case)
        and d.agrees_without(r"no_grad|\.view\(torch\."),
    ),
    Limit(
        "cpp.md",
        "A captured tensor",
        lambda d: d.case.has({"capturing_pass"})
        and d.agrees(d.case._replace(stack=d.case.stack.replace("capturing_", ""))),
    ),
]
OF_REGISTER = [
    Limit(
        "custom-operators.md",
        "aten's views stay PyTorch's",
        lambda d: d.agrees_without(VIEWS_THAT_PYTORCH_GETS_WRONG),
    ),
    Limit(
        "custom-operators.md",
        "PyTorch's backward formulas for views use `as_strided`",
        lambda d: d.case.mode == "mutations_and_views"
        and "pass grad" in d.case.stack
        and d.agrees(d.case._replace(mode="mutations")),
    ),
]
# These would also explain away what the limits above explain better.
LAST_OF_REGISTER = [
    Limit(
        "custom-operators.md",
        "or on a channels-last tensor",
        lambda d: "pass grad" in d.case.stack
        and d.agrees_with(inputs=_in_row_major_order(d.case.program.inputs)),
    ),
    Limit(
        "custom-operators.md",
        "the strides of its new value",
        lambda d: d.agrees_without(DEPENDS_ON_STRIDES),
    ),
    Limit(
        "custom-operators.md",
        "Around `vmap`, the gradient of a write to a row",
        lambda d: d.case.has({"vmap"})
        and d.case.has(GRADIENTS)
        and d.agrees(d.case.without("vmap")),
    ),
    Limit(
        "custom-operators.md",
        "loses its history if `zeros_like`",
        lambda d: d.case.has(GRADIENTS)
        and d.agrees_spelled(r"zeros_like\((\w+),", r"zeros(\1.shape,"),
    ),
]
LIMITS = {
    "python": OF_THE_PASS,
    "register": [*OF_REGISTER, *OF_THE_WRAPPER, *LAST_OF_REGISTER],
    "cpp": OF_THE_WRAPPER,
    "stock": [],
}


def limit_met(
    way_in: str, case: Case, detail: str, agrees: Callable[[Case], bool]
) -> Limit | None:
    difference = Difference(case, detail, agrees)
    return next((limit for limit in LIMITS[way_in] if limit.explains(difference)), None)

"""Build random aliasing programs whose every step eager defines."""

from __future__ import annotations

import functools
import math
import random
import re
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch

from .feature_steps import ALIASING_FEATURES, CHANNELS_LAST
from .program_steps import PROPOSALS, Draw, Proposal, Step
from .tensors import overlap, overlaps_itself, storage_id

# With `errors`, a program may end in a step that eager refuses.
INPUT_FEATURES = frozenset({"aliased_inputs", "strided_inputs"})
FEATURES = ALIASING_FEATURES | INPUT_FEATURES | {"errors"}
ALL_FEATURES = FEATURES.union(PROPOSALS)
BASIC = frozenset({"views", "pure", "mutations"})

SHAPES = ((6,), (8,), (2, 3), (3, 4), (4, 4), (4, 2), (3, 1), (2, 3, 2), (2, 2, 4))
IMAGE_SHAPES = ((2, 2, 2, 2), (1, 3, 2, 2), (2, 2, 1, 3))
INPUT_VIEWS = ("[1:]", "[::2]", "[-1]", "[..., :2]", "[..., -1]", ".transpose(0, -1)")
LARGEST = 2**12  # products of two such numbers are still exact in float32
MOST_ELEMENTS = 128
SOURCE_NAME = "<program>"


def ramp(shape: tuple[int, ...], dtype: torch.dtype, start: int) -> torch.Tensor:
    values = torch.arange(start, start + math.prod(shape)).reshape(shape)
    values = values + (20 - values) * 1j if dtype.is_complex else values
    return values.to(dtype, copy=True)


class Base(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Program(NamedTuple):
    """Input `x<i>` is the expression `inputs[i]` over the bases `b0`, `b1` and so on."""

    bases: tuple[Base, ...]
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...] = ()

    def make_bases(self, start: int = 1) -> list[torch.Tensor]:
        return [ramp(*base, start + 10 * i) for i, base in enumerate(self.bases)]

    def make_inputs(self, bases: list[torch.Tensor]) -> list[torch.Tensor]:
        names = {f"b{i}": base for i, base in enumerate(bases)}
        return [
            eval(_compiled(text, "eval"), {"torch": torch}, names)
            for text in self.inputs
        ]

    def function(self) -> Callable[..., Any]:
        names = {"torch": torch}
        exec(_compiled(self.definition(), "exec"), names)
        return names["program"]

    def grown(self) -> Program:
        """With larger bases. Sizes stay equal to each other, and even, where they were."""
        shapes = [tuple(n + 2 * (n > 1) for n in base.shape) for base in self.bases]
        dtypes = [base.dtype for base in self.bases]
        return self._replace(bases=tuple(map(Base, shapes, dtypes)))

    def respelled(self, pattern: str, replacement: str) -> Program:
        sub = functools.partial(re.sub, pattern, replacement)
        steps = (step._replace(source=sub(step.source)) for step in self.steps)
        return self._replace(steps=tuple(steps))

    def definition(self) -> str:
        parameters = ", ".join(f"x{i}" for i in range(len(self.inputs)))
        body = [*(s.source for s in self.steps), f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def program({parameters}):", *body])

    def __str__(self) -> str:
        """Source that runs after `from harness.program_generator import *`."""
        bases = [
            f"b{i} = ramp({shape}, {dtype}, {1 + 10 * i})"
            for i, (shape, dtype) in enumerate(self.bases)
        ]
        call = f"program({', '.join(self.inputs)})"
        return "\n".join([self.definition(), *bases, call])

    __repr__ = __str__


@functools.lru_cache(maxsize=4096)
def _compiled(source: str, kind: str) -> CodeType:
    return compile(source, SOURCE_NAME, kind)


class Undefined(Exception):
    """Eager ran the step, but promises nothing about its result."""


class Run:
    """An eager run, step by step."""

    def __init__(self, program: Program, start: int = 1) -> None:
        inputs = program.make_inputs(program.make_bases(start))
        self.variables = {f"x{i}": tensor for i, tensor in enumerate(inputs)}
        for step in program.steps:
            self.take(step)

    def take(self, step: Step) -> None:
        defined = all(self._is_defined(step, *write) for write in step.writes)
        stored = self._stored_bytes(step.unfilled)
        known = len(self.variables)
        shapes = [self.variables[name].shape for name, _ in step.writes]
        exec(_compiled(step.source, "exec"), {"torch": torch}, self.variables)
        self.variables.pop("_", None)
        defined &= self._stored_bytes(step.unfilled) == stored
        for write, shape in zip(step.writes, shapes, strict=True):
            if self.variables[write[0]].shape != shape:
                defined &= self._is_defined(step._replace(how="resizing"), *write)
        touched = [self.variables[name] for name, _ in step.writes]
        touched += list(self.variables.values())[known:]
        in_bounds = all(map(_is_in_bounds, self.variables.values()))
        if not (defined and in_bounds and all(map(_is_small, touched))):
            raise Undefined

    def _stored_bytes(self, name: str | None) -> int:
        return self.variables[name].untyped_storage().nbytes() if name else 0

    def _is_defined(self, step: Step, name: str, reads: tuple[str, ...]) -> bool:
        target = self.variables[name]
        others = [self.variables[read] for read in reads]
        if step.how == "resizing":
            return all(storage_id(other) != storage_id(target) for other in others)
        if step.how != "constant" and overlaps_itself(target):
            return False
        if step.how == "elementwise":
            others = [other for other in others if not _is_same_view(other, target)]
        return not any(overlap(other, target) for other in others)


def _is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    def facts(t: torch.Tensor) -> tuple:
        return t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()

    return facts(a) == facts(b)


def _is_in_bounds(tensor: torch.Tensor) -> bool:
    """An empty view may start past the end; resizing it would expose raw memory."""
    start = tensor.storage_offset() * tensor.element_size()
    return start <= tensor.untyped_storage().nbytes()


def _is_small(tensor: torch.Tensor) -> bool:
    if tensor.numel() > MOST_ELEMENTS or tensor.dim() > 5:
        return False
    inexact = tensor.is_floating_point() or tensor.is_complex()
    if not inexact or not tensor.numel():
        return True
    return tensor.abs().nan_to_num_(0, 0).max().item() <= LARGEST


def generate(seed: int, features: Collection[str] = FEATURES) -> Program:
    """The same seed and features give the same program."""
    if unknown := set(features) - ALL_FEATURES:
        raise ValueError(f"unknown features: {sorted(unknown)}")
    rng = random.Random(seed)
    # Each program dwells on a few features, so that these meet each other often.
    chosen = [f for f in sorted(features) if f in BASIC or rng.random() < 0.4]
    chosen = chosen if PROPOSALS.keys() & chosen else sorted(features)
    proposals = [p for name in chosen for p in PROPOSALS.get(name, ())]
    return _draw_program(rng, chosen, proposals, most_steps=14)


def generate_around(rng: random.Random, features: Collection[str]) -> Program:
    """A program in which each of these few features has as many steps as views have."""
    proposals = [p for name in sorted(BASIC) for p in PROPOSALS[name]]
    for name in sorted(PROPOSALS.keys() & features):
        proposals += PROPOSALS[name] * round(
            len(PROPOSALS["views"]) / len(PROPOSALS[name])
        )
    return _draw_program(rng, features, proposals, most_steps=10)


def _draw_program(
    rng: random.Random,
    features: Collection[str],
    proposals: list[Proposal],
    most_steps: int,
) -> Program:
    program = _draw_inputs(rng, features)
    run, length = Run(program), rng.randint(3, most_steps)
    for _ in range(4 * length):
        draw = Draw(rng, run.variables, f"v{len(program.steps)}")
        step = rng.choice(proposals)(draw)
        longer = program._replace(steps=(*program.steps, step))
        try:
            run.take(step)
        except Undefined:
            run = Run(program)
        except (RuntimeError, IndexError, TypeError, ValueError):
            if "errors" in features and rng.random() < 0.1:
                return longer
            run = Run(program)
        else:
            program = longer
            if len(program.steps) == length:
                break
    outputs = [name for name in run.variables if rng.random() < 0.8]
    return program._replace(outputs=tuple(outputs))


def _draw_inputs(rng: random.Random, features: Collection[str]) -> Program:
    dtypes = [torch.float32]
    dtypes += [torch.complex64] * 2 * ("conj_neg" in features)
    dtypes += [torch.int32] * 2 * ("view_dtype" in features)
    dtype = rng.choice(dtypes)
    has_images = "memory_formats" in features and rng.random() < 0.7
    shapes = IMAGE_SHAPES if has_images else SHAPES
    bases, inputs = [], []
    for _ in range(rng.randint(1, 3)):
        if bases and "aliased_inputs" in features and rng.random() < 0.7:
            base = f"b{rng.randrange(len(bases))}"
        else:
            base = f"b{len(bases)}"
            reuse = bases and rng.random() < 0.5
            bases.append(bases[-1] if reuse else Base(rng.choice(shapes), dtype))
        strided = "strided_inputs" in features and rng.random() < 0.7
        views = INPUT_VIEWS + (".conj()",) * dtype.is_complex
        if has_images and rng.random() < 0.6:
            base += rng.choice((f".clone({CHANNELS_LAST})", ".permute(0, 3, 1, 2)"))
        inputs.append(base + (rng.choice(views) if strided else ""))
    return Program(tuple(bases), tuple(inputs), ())


def defined_part(program: Program, start: int = 1) -> Program:
    """Without the steps that eager refuses or does not define."""
    kept = program._replace(steps=())
    run = Run(kept, start)
    for step in program.steps:
        try:
            run.take(step)
        except Exception:
            run = Run(kept, start)
        else:
            kept = kept._replace(steps=(*kept.steps, step))
    return kept._replace(outputs=tuple(n for n in kept.outputs if n in run.variables))


def shrink(program: Program, fails: Callable[[Program], object]) -> Program:
    """Drop steps, outputs and input views for as long as the program still fails."""
    while True:
        for candidate in filter(None, map(_validated, _smaller(program))):
            if fails(candidate):
                program = candidate
                break
        else:
            return program


def _smaller(program: Program) -> Iterator[Program]:
    steps, outputs, inputs = program.steps, program.outputs, program.inputs
    for i in reversed(range(len(steps))):
        yield program._replace(steps=steps[:i] + steps[i + 1 :])
    for i in range(len(outputs)):
        yield program._replace(outputs=outputs[:i] + outputs[i + 1 :])
    if len(inputs) > 1:
        yield program._replace(inputs=inputs[:-1])
    if not any(text.startswith(f"b{len(program.bases) - 1}") for text in inputs):
        yield program._replace(bases=program.bases[:-1])
    for i, step in enumerate(steps):
        if defines := re.match(r"(v\d+) = .*?\b([xv]\d+\w*)", step.source):
            yield _renamed(
                program._replace(steps=steps[:i] + steps[i + 1 :]), *defines.groups()
            )
    for i in range(1, len(inputs)):
        if _renamed(program, f"x{i}", "x0") != program:
            yield _renamed(program, f"x{i}", "x0")
    for i, text in enumerate(inputs):
        if text != text[:2]:
            yield program._replace(inputs=(*inputs[:i], text[:2], *inputs[i + 1 :]))


def _renamed(program: Program, old: str, new: str) -> Program:
    rename = functools.partial(re.compile(rf"\b{old}\b").sub, new)
    steps = [
        Step(
            rename(step.source),
            tuple(
                (rename(name), tuple(map(rename, reads))) for name, reads in step.writes
            ),
            step.how,
            step.unfilled and rename(step.unfilled),
        )
        for step in program.steps
    ]
    return program._replace(
        steps=tuple(steps), outputs=tuple(map(rename, program.outputs))
    )


def _validated(program: Program) -> Program | None:
    """Only the last step may raise, and none may be undefined."""
    try:
        run = Run(program._replace(steps=program.steps[:-1]))
    except Exception:
        return None
    try:
        for step in program.steps[-1:]:
            run.take(step)
    except (Undefined, NameError, KeyError):
        return None
    except Exception:
        return program._replace(outputs=())
    outputs = tuple(name for name in program.outputs if name in run.variables)
    return program._replace(outputs=outputs)

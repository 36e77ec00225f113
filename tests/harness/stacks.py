"""The stacks that a random program runs in: transforms around the pass and inside it.

A stack names its layers from the outside in. Each layer turns a function from tensors
to a list of tensors into another one. Eager's answer comes from the same stack without
the pass and the tracer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from .implementations import Functionalize
from .program_generator import Base, Program
from .program_steps import Step

Function = Callable[..., list[torch.Tensor]]

# How often each is drawn. `inputs` takes the views of the bases that the program is
# called with, so what follows it meets inputs that are strided or alias each other.
STACKS = {
    "inputs pass": 16,
    "inputs pass pass": 3,
    "inputs capturing_pass": 3,
    "inference_mode inputs pass": 2,
    "autograd inputs pass": 14,
    "autograd inputs pass pass": 2,
    "autograd inputs capturing_pass": 2,
    "leaves inputs pass": 3,
    "pass autograd inputs": 5,
    "autograd autograd inputs pass": 5,
    "autograd pass autograd inputs": 2,
    "pass autograd autograd inputs": 2,
    "grad inputs pass": 6,
    "grad inputs pass pass": 2,
    "pass grad inputs": 4,
    "grad grad inputs pass": 2,
    "grad pass grad inputs": 2,
    "jvp inputs pass": 2,
    "pass jvp inputs": 1,
    "dual inputs pass": 2,
    "vmap inputs pass": 5,
    "vmap_last inputs pass": 2,
    "vmap inputs pass pass": 1,
    "pass vmap inputs": 3,
    "vmap grad inputs pass": 1,
    "vmap pass grad inputs": 1,
    "grad vmap inputs pass": 1,
    "autograd vmap inputs pass": 1,
    "inputs trace pass": 4,
    "autograd inputs trace pass": 2,
    "trace pass grad inputs": 1,
    "trace autograd inputs pass": 1,
    "inputs symbolic pass": 3,
}
PLAIN = "inputs pass"
FORWARD = frozenset({"jvp", "dual"})
GRADIENTS = frozenset({"autograd", "leaves", "grad", "plain_grad", *FORWARD})
FUNCTORCH = frozenset({"grad", "jvp", "vmap", "vmap_last"})
TRACERS = {"trace": "real", "symbolic": "symbolic"}
TRACED_START = 3  # of the ramps that a graph is traced with


class Case(NamedTuple):
    program: Program
    stack: str
    mode: str

    @property
    def layers(self) -> list[str]:
        return self.stack.split()

    def has(self, layers: Sequence[str] | frozenset[str]) -> bool:
        return any(layer in layers for layer in self.layers)

    def without(self, *layers: str) -> Case:
        return self._replace(stack=" ".join(n for n in self.layers if n not in layers))

    def respelled(self, pattern: str, replacement: str) -> Case:
        return self._replace(program=self.program.respelled(pattern, replacement))

    def __str__(self) -> str:
        return (
            f"# {' > '.join(self.layers)} > program, remove={self.mode}\n{self.program}"
        )


def written_case(
    stack: str,
    source: str,
    shape: tuple[int, ...] = (4, 4),
    inputs: tuple[str, ...] = ("b0",),
    dtype: torch.dtype = torch.float32,
) -> tuple[Program, str]:
    """A `Case` but for its mode. Every name that the source gives a value is an output."""
    lines = source.split("; ")
    outputs = tuple(line.split(" = ")[0] for line in lines if " = " in line)
    steps = tuple(map(Step, lines))
    return Program((Base(shape, dtype),), inputs, steps, outputs), stack


def run_in_eager(case: Case) -> list[torch.Tensor]:
    return run(case, None, traces=False)


def run(
    case: Case, functionalize: Functionalize | None, traces: bool = True
) -> list[torch.Tensor]:
    """The outputs, the inputs and bases afterwards, then what each layer adds."""
    program, layers = case.program, case.layers
    fn = program.function()
    for depth in reversed(range(len(layers))):
        layer, outer = layers[depth], layers[:depth]
        is_differentiated = not GRADIENTS.isdisjoint(outer)
        if layer == "pass" and functionalize:
            fn = functionalize(fn, remove=case.mode)
        elif layer == "capturing_pass" and functionalize:
            fn = _capturing(fn, functools.partial(functionalize, remove=case.mode))
        elif layer == "inputs":
            fn = on_inputs(fn, program)
        elif layer in TRACERS and traces:
            bases = program.make_bases(TRACED_START)
            if is_differentiated:
                bases = [base.requires_grad_().clone() for base in bases]
            examples = program.make_inputs(bases) if "inputs" in outer else bases
            fn = _traced(fn, TRACERS[layer], examples)
        elif layer in GRADIENTS:
            fn = functools.partial(DERIVATIVES[layer], fn, is_differentiated)
        elif layer in AROUND:
            fn = AROUND[layer](fn)
    return fn(*(program.grown() if "symbolic" in layers else program).make_bases())


def on_inputs(fn: Function, program: Program) -> Function:
    def of_bases(*bases: torch.Tensor) -> list[torch.Tensor]:
        inputs = program.make_inputs(list(bases))
        return [*fn(*inputs), *inputs, *bases]

    return of_bases


def _capturing(fn: Function, functionalize: Callable[[Function], Function]) -> Function:
    return lambda *inputs: functionalize(lambda: fn(*inputs))()


def _traced(fn: Function, how: str, examples: list[torch.Tensor]) -> Function:
    # Given one list, make_fx does not ask a transform's wrapper for its parameters.
    graph = make_fx(lambda inputs: fn(*inputs), tracing_mode=how)(examples)
    return lambda *inputs: graph(list(inputs))


def guards_rule_out(case: Case, functionalize: Functionalize | None) -> bool:
    """Whether the symbolic graph says that it is not for the sizes that it is run on."""
    if not case.has({"symbolic"}):
        return False
    program, grown = case.program, case.program.grown()
    examples = program.make_inputs(program.make_bases(TRACED_START))
    inputs = grown.make_inputs(grown.make_bases())
    for example, other in zip(examples, inputs, strict=True):
        if any(a == 1 != b for a, b in zip(example.shape, other.shape, strict=True)):
            return True  # a size of 1 is never a symbol
    fn, fakes = program.function(), []
    fn = functionalize(fn, remove=case.mode) if functionalize else fn

    def traced(xs: list[torch.Tensor]) -> list[torch.Tensor]:
        fakes.extend(map(torch.detach, xs))  # an in-place view may change the inputs
        return fn(*xs)

    shapes = make_fx(traced, tracing_mode="symbolic")(examples).shape_env
    return not shapes.evaluate_guards_for_args(fakes, inputs, ignore_static=False)


def _batched(fn: Function, dim: int, vmap: Callable[..., Function]) -> Function:
    def batched(*tensors: torch.Tensor) -> list[torch.Tensor]:
        batches = [torch.stack([tensor, tensor + 1], dim) for tensor in tensors]
        return [*vmap(fn, dim)(*batches), *batches]

    return batched


def _loop(fn: Function, dim: int) -> Function:
    """What vmap stands for."""

    def loop(*batches: torch.Tensor) -> list[torch.Tensor]:
        runs = [fn(*(batch.select(dim, i) for batch in batches)) for i in range(2)]
        return [torch.stack(results) for results in zip(*runs, strict=True)]

    return loop


def loss(
    tensors: Sequence[torch.Tensor], is_differentiated: bool
) -> torch.Tensor | int:
    """Tells the elements apart. It has a second derivative where one will be taken."""
    total = 0
    for i, tensor in enumerate(tensors):
        if tensor.is_floating_point() or tensor.is_complex():
            weights = _weights(tensor.shape, i % 5, tensor.dtype)
            weights = weights + tensor / 16 if is_differentiated else weights
            total = total + (tensor * weights).sum().real
    return total


def _weights(shape: torch.Size, shift: int, dtype: torch.dtype) -> torch.Tensor:
    values = [(i + shift) % 5 + 1 for i in range(shape.numel())]
    values = [complex(v, 3 - v) for v in values] if dtype.is_complex else values
    return torch.tensor(values, dtype=dtype).view(shape)


def _autograd(
    fn: Function, is_differentiated: bool, *tensors: torch.Tensor, copies: bool = True
) -> list[torch.Tensor]:
    leaves = [t if t.requires_grad else t.detach().requires_grad_() for t in tensors]
    results = fn(*(leaf.clone() if copies else leaf for leaf in leaves))
    total = loss([*results, *leaves], is_differentiated)
    gradients = torch.autograd.grad(total, leaves, create_graph=is_differentiated)
    return [*results, *gradients]


def _grad(
    fn: Function, is_differentiated: bool, *tensors: torch.Tensor
) -> list[torch.Tensor]:
    def total(leaves: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        results = fn(*(leaf.clone() for leaf in leaves))
        return loss(results, is_differentiated), results

    gradients, results = torch.func.grad(total, has_aux=True)(list(tensors))
    return [*results, *gradients]


def _plain_grad(
    fn: Function, is_differentiated: bool, *tensors: torch.Tensor
) -> list[torch.Tensor]:
    """What `_grad` stands for."""
    leaves = [t if t.requires_grad else t.detach().requires_grad_() for t in tensors]
    results = fn(*(leaf.clone() for leaf in leaves))
    total = loss(results, is_differentiated) + 0 * loss(leaves, False)
    gradients = torch.autograd.grad(total, leaves, create_graph=is_differentiated)
    return [*results, *gradients]


def _jvp(fn: Function, _: bool, *tensors: torch.Tensor) -> list[torch.Tensor]:
    directions = tuple(_weights(t.shape, i, t.dtype) for i, t in enumerate(tensors))
    results, tangents = torch.func.jvp(
        lambda *primals: [t.clone() for t in fn(*(p.clone() for p in primals))],
        tensors,
        directions,
    )
    return [*results, *tangents]


def _dual(fn: Function, _: bool, *tensors: torch.Tensor) -> list[torch.Tensor]:
    with forward_ad.dual_level():
        duals = [
            forward_ad.make_dual(t, _weights(t.shape, i, t.dtype)).clone()
            for i, t in enumerate(tensors)
        ]
        pairs = [forward_ad.unpack_dual(result.clone()) for result in fn(*duals)]
    tangents = [torch.zeros_like(p) if t is None else t for p, t in pairs]
    return [*(primal for primal, _ in pairs), *tangents]


DERIVATIVES = {
    "autograd": _autograd,
    "leaves": functools.partial(_autograd, copies=False),
    "grad": _grad,
    "plain_grad": _plain_grad,
    "jvp": _jvp,
    "dual": _dual,
}
AROUND = {
    "inference_mode": torch.inference_mode(),
    "vmap": functools.partial(_batched, dim=0, vmap=torch.vmap),
    "vmap_last": functools.partial(_batched, dim=-1, vmap=torch.vmap),
    "loop": functools.partial(_batched, dim=0, vmap=_loop),
    "loop_last": functools.partial(_batched, dim=-1, vmap=_loop),
}

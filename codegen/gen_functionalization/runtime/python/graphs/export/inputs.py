"""The inputs of an ExportedProgram: each with its spec, its fake and its real tensor."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from ...compat.bindings import tree_leaves

MUTATIONS = {
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
}


class Input(NamedTuple):
    """`real` is None for one of the user's, if the program has lost its examples."""

    name: str
    spec: InputSpec
    meta: dict[str, Any]
    real: Any

    @property
    def is_state(self) -> bool:
        return self.spec.kind is not InputKind.USER_INPUT

    @property
    def target(self) -> str:
        """What the signature calls it, where it names a mutation."""
        return self.spec.target or self.name

    def refusal(self, why: str) -> NotImplementedError:
        return NotImplementedError(
            f"functionalize: cannot export input {self.target!r}: the program {why}."
        )


def inputs_of(program: ExportedProgram) -> list[Input]:
    state = {**program.state_dict, **program.constants}
    examples = iter(tree_leaves(program.example_inputs or ()))
    nodes = program.graph.find_nodes(op="placeholder")
    return [
        Input(
            node.name,
            copy_of(spec),
            node.meta,
            (
                next(examples, None)
                if spec.kind is InputKind.USER_INPUT
                else state.get(spec.target or "")
            ),
        )
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
    ]


def copy_of(spec: Any) -> Any:
    """Not a deep one: its argument may hold a fake object."""
    return dataclasses.replace(spec, arg=copy.copy(spec.arg))


def mutations_of(program: ExportedProgram) -> dict[str, int]:
    """For each input that the signature says is written, the position of its new value."""
    signature = program.graph_signature
    names = {
        (MUTATIONS.get(spec.kind), spec.target or spec.arg.name): spec.arg.name
        for spec in signature.input_specs
    }
    specs = enumerate(signature.output_specs)
    return {
        names[s.kind, s.target]: i for i, s in specs if s.kind in MUTATIONS.values()
    }


def unwrapped(whole: Input) -> list[Input]:
    """The plain tensors in a subclass that is state, named as `run_decompositions` does."""
    if not (whole.is_state and _inner_names(whole.real)):
        return [whole]
    *path, name = whole.target.split(".")
    pairs = zip(_leaves(whole.meta["val"]), _leaves(whole.real), strict=True)
    parts = []
    for number, (fake, real) in enumerate(pairs):
        spec = copy_of(whole.spec)
        spec.target = ".".join([*path, "parametrizations", name, f"original{number}"])
        spec.arg.name += f"_original{number}"
        if spec.kind is InputKind.PARAMETER:
            real = torch.nn.Parameter(real, requires_grad=False)
        parts.append(Input(spec.arg.name, spec, {**whole.meta, "val": fake}, real))
    return parts


def rewrapped(like: Any, parts: Iterator[Any]) -> Any:
    """Undoes `unwrapped`, with the next of `parts` for each plain tensor of `like`."""
    if not (names := _inner_names(like)):
        return next(parts)
    inner = {name: getattr(like, name) for name in names}
    inner |= {n: rewrapped(t, parts) for n, t in inner.items() if isinstance(t, Tensor)}
    context = like.__tensor_flatten__()[1]
    return type(like).__tensor_unflatten__(inner, context, like.shape, like.stride())


def _inner_names(item: Any) -> list[str]:
    is_wrapper = isinstance(item, Tensor) and hasattr(item, "__tensor_flatten__")
    return list(item.__tensor_flatten__()[0]) if is_wrapper else []


def _leaves(tensor: Tensor) -> list[Tensor]:
    inner = [getattr(tensor, name) for name in _inner_names(tensor)]
    return [t for i in inner if isinstance(i, Tensor) for t in _leaves(i)] or [tensor]

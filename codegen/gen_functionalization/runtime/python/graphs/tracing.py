"""Trace a graph again, under the pass, into one of aten operators that mutates nothing."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.fx.traceback as fx_traceback
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from ..compat.bindings import tree_leaves
from ..compat.dispatch import mode_stack
from ..compat.whole_graphs import (
    compiling_with,
    graph_being_traced,
    next_sequence_number,
    node_of,
    number_in,
    put_number_in,
    python_dispatcher,
    sequence_number,
)
from ..core.geometry import Geometry, geometry_of
from ..python_pass.engine.aliases import Node, Storage
from ..python_pass.engine.mode import Mode
from ..python_pass.engine.state import PassState
from .compliant_ops import decompositions_for
from .options import Options
from .windows import with_history

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Higher-order operators that only set a context around their body.
_CONTEXTS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def for_program(options: Options, program: fx.GraphModule) -> Options:
    table = decompositions_for(program, options.libraries)
    return options._replace(decompositions={**table, **(options.decompositions or {})})


class Input(NamedTuple):
    """A tensor of the program that stands for a placeholder, and where it began."""

    tensor: Tensor
    storage: Storage
    root: Node

    @property
    def reaches_outside(self) -> bool:
        """Whether the program may have named memory that is not this tensor's."""
        return self.storage.is_addressed and self.storage.roots[0] is not self.root


class Recording:
    """The running pass, for the code around a program.

    The program gets tensors on storages of their own, so the pass has nothing to write back.
    """

    def __init__(self) -> None:
        modes = [mode for mode in mode_stack() if isinstance(mode, Mode)]
        self._state: PassState = modes[-1].state
        self.graph: fx.Graph = graph_being_traced()
        # The source nodes that have run, with autograd's sequence number at their start.
        self.sources: list[tuple[int, fx.Node]] = []
        # Nodes that a backward pass computes again, instead of saving their results.
        self.checkpointed: set[fx.Node] = set()

    def holds_its_backward(self) -> None:
        """The graph then needs no nodes that only keep a later gradient right."""
        self._state.is_differentiated_later = False

    def tensor_for(self, value: Tensor) -> Tensor:
        with self._state.in_kernel("functionalize"):
            return self._state.fresh(value)

    def input_for(self, value: Tensor) -> Input:
        tensor = self.tensor_for(value)
        return Input(tensor, *self._state.locate(tensor))

    def storage_of(self, tensor: Tensor) -> Storage:
        with self._state.in_kernel("functionalize"):
            return self._state.locate(tensor)[0]

    def geometry_of(self, tensor: Tensor) -> Geometry:
        with self._state.in_kernel("functionalize"):
            return self._state.geometry_of(tensor)

    def tensor_at(self, storage: Storage, node: Node) -> Tensor:
        """A tensor of the program that autograd knows nothing about."""
        with self._state.in_kernel("functionalize"):
            return self._state.handle_like(storage.read(node), (storage, node), False)

    def without_being_a_leaf(self, tensor: Tensor) -> Tensor:
        """Its elements, open to writes, with a gradient that goes to `tensor`."""
        memory = self.tensor_at(*self._state.locate(tensor))
        return with_history(memory, tensor.requires_grad_())

    def value_of(self, item: Any, restrided: bool = False) -> Any:
        """What stands for a tensor in the graph. `restrided` gives it eager's strides."""
        state = self._state
        with state.in_kernel("functionalize"):
            return state.read_restrided(item) if restrided else state.read(item)

    def last_node(self) -> fx.Node:
        return next(iter(reversed(self.graph.nodes)))  # type: ignore[no-any-return]

    def nodes_after(self, mark: fx.Node) -> Iterator[fx.Node]:
        while (mark := mark.next).op != "root":
            yield mark

    @contextmanager
    def attributing_backward(self, outputs: Sequence[Tensor]) -> Iterator[None]:
        """What a derivative computes points at the line that it is the derivative of."""
        starts = [start for start, _ in self.sources]
        current = ExitStack()

        def enter(source: fx.Node) -> None:
            current.close()
            current.enter_context(fx_traceback.set_current_meta(source))

        waiting, seen = [output.grad_fn for output in outputs], set()
        while waiting:
            grad_fn: Any = waiting.pop()
            if grad_fn is None or grad_fn in seen:
                continue
            seen.add(grad_fn)
            waiting += [following for following, _ in grad_fn.next_functions]
            position = bisect.bisect(starts, sequence_number(grad_fn)) - 1
            if position >= 0 and grad_fn.next_functions:
                source = self.sources[position][1]
                grad_fn.register_prehook(lambda _, source=source: enter(source))
        with current:
            yield


class Replay(fx.Interpreter):
    """Runs a graph so that each new node takes the metadata of the one that it came from."""

    def __init__(self, module: fx.GraphModule, recording: Recording) -> None:
        super().__init__(module)
        self.recording, self.extra_traceback = recording, False

    def for_body(self, module: fx.GraphModule) -> Replay:
        return Replay(module, self.recording)

    def run_node(self, n: fx.Node) -> Any:
        if n.op.startswith("call_"):
            self.recording.sources.append((next_sequence_number(), n))
        return super().run_node(n)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "")
        if name == "tag_activation_checkpoint":
            return self._checkpoint(args[0], args[1:])
        if name in _CONTEXTS:
            args = [
                self.for_body(a).run if isinstance(a, fx.GraphModule) else a
                for a in args
            ]
        return target(*args, **kwargs)

    def _checkpoint(self, body: fx.GraphModule, args: Sequence[Any]) -> Any:
        recording, mark = self.recording, self.recording.last_node()
        results = self.for_body(body).run(*args)
        values = recording.value_of(tree_leaves(results))
        kept = {node_of(v) for v in values if isinstance(v, Tensor)}
        recording.checkpointed |= set(recording.nodes_after(mark)) - kept
        return results


def trace(
    program: Callable[[Recording, Sequence[Any]], list[Any]],
    inputs: Sequence[Any],
    options: Options,
    fake_mode: Any,
) -> fx.GraphModule:
    """`program` gets the fake `inputs`, and returns the values that the graph returns."""

    def flat(*values: Any) -> list[Any]:
        results: list[Any] = []
        options.functionalize(lambda: results.extend(program(Recording(), values)))()
        return results

    # Tensors made in inference mode have no version, which tells how they were written.
    has_grad = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
        torch.autograd.set_multithreading_enabled(False),
        compiling_with(fake_mode),
        fake_mode,
        python_dispatcher(),
        fx_traceback.preserve_node_meta(),
    ):
        # Without a table, some releases record detach as an alias.
        graph: fx.GraphModule = make_fx(flat, decomposition_table={})(*inputs)
    return graph


def fake_at(geometry: Geometry, device: torch.device, fake_mode: Any) -> Tensor:
    """On a storage of its own, and without history."""
    with fake_mode, torch.inference_mode(False), torch.no_grad():
        if not (isinstance(geometry.offset, int) and geometry.offset == 0):
            return geometry.scratch(device).detach()
        size, stride, dtype = geometry.size, geometry.stride, geometry.dtype
        fake = torch.empty_strided(size, stride, dtype=dtype, device=device)
        return geometry.with_bits(fake)


def fake_like(value: Any, fake_mode: Any) -> Any:
    """For what a placeholder was traced with."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return value
    fake = fake_at(geometry_of(value), value.device, fake_mode)
    if isinstance(number := number_in(value), torch.SymFloat):
        put_number_in(fake, number)
    return fake

"""Have torch.export capture a module, and make up for what it loses or spoils."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram, ShapesCollection
from torch.overrides import TorchFunctionMode

from ...compat.bindings import tree_leaves, tree_map
from ...compat.dispatch import NoTorchFunction, no_dispatch
from ...compat.exporting import is_being_recorded
from ...compat.functorch import is_transformed
from ...compat.sizes import name_needed_release
from ...compat.tensors import data_setter, get_data
from .assignments import Assignments
from .nodes import graphs_in, name_of_target

aten = torch.ops.aten

_IN_PLACE = re.compile(r"\w*[^_]_")


def captured(
    program: Any, args: Any, kwargs: Any, shapes: Any, arguments: Mapping[str, Any]
) -> ExportedProgram:
    """With its mutations and views as the user wrote them."""
    if isinstance(program, ExportedProgram):
        if args is None and kwargs is None and shapes is None and not arguments:
            return program
        if args is None and kwargs is None and program.example_inputs is not None:
            args, kwargs = program.example_inputs
        program = program.module()
    if not isinstance(program, torch.nn.Module):
        raise TypeError(
            "export() takes a torch.nn.Module or an ExportedProgram, not"
            f" {type(program).__name__}. Call a function from a module's forward."
        )
    if args is None and kwargs is None:
        raise TypeError(
            "export() needs example inputs for a module: pass `args`, a tuple, which is ()"
            " if it takes none"
        )
    args = () if args is None else args
    if isinstance(shapes, ShapesCollection):
        shapes = shapes.dynamic_shapes(program, args, kwargs)
    args, kwargs = _distinct(program, args, kwargs)
    export = functools.partial(
        torch.export.export, program, args, kwargs, dynamic_shapes=shapes, **arguments
    )
    if arguments.get("strict"):
        source = _strictly(program, export)
    else:
        source = _watched(program, export, Assignments())
    _remove_helper_nodes(source)
    return source


def _strictly(module: torch.nn.Module, export: Any) -> ExportedProgram:
    """Dynamo drops an assignment with a warning. A program that has one is captured again."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        source: ExportedProgram = export()
    if any("side effects" in str(each.message) for each in caught):
        assignments = Assignments()
        try:
            again = _watched(
                module, functools.partial(export, strict=False), assignments
            )
        except Exception:
            # Only Dynamo can trace this program.
            if assignments.has_state:
                raise
        if assignments.has_state:
            return again
    for each in caught:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    return source


def _watched(
    module: torch.nn.Module, export: Any, assignments: Assignments
) -> ExportedProgram:
    mode = _Capturing(assignments)
    try:
        with (
            module.register_forward_pre_hook(assignments.start, prepend=True),
            module.register_forward_hook(assignments.finish),
            mode,
        ):
            return export()  # type: ignore[no-any-return]
    except IndexError as error:
        if not mode.changes_of_rank:
            raise
        raise NotImplementedError(
            f"functionalize: cannot export {mode.changes_of_rank[0]} on an input: it changes"
            " its shape in place, which a signature cannot say. Use the out-of-place view."
        ) from error
    except RuntimeError as error:
        name_needed_release(error)
        raise
    finally:
        assignments.restore()
        mode.undo_writes()


def _distinct(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """torch.export takes a tensor that it meets twice for one input, in all later calls."""
    state = [*module.parameters(), *module.buffers()]
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if len({*map(id, state + tensors)}) == len(state + tensors):
        return args, kwargs
    seen = {*map(id, state)}

    def own(item: Any) -> Any:
        if isinstance(item, Tensor) and id(item) in seen:
            return item.detach().requires_grad_(item.requires_grad)
        seen.add(id(item))
        return item

    return tree_map(own, (args, kwargs))


class _Capturing(TorchFunctionMode):
    """torch.export loses track of `Tensor.data`, and of a `contiguous()` that did not copy.

    It fails, without a reason, once an input has more dimensions than it had. And it
    really runs `count.add_(1)` where `count` is neither a parameter nor a buffer.
    """

    def __init__(self, assignments: Assignments) -> None:
        self.changes_of_rank: list[str] = []
        self._assignments = assignments
        self._originals: dict[int, tuple[Tensor, Tensor, int]] = {}

    def undo_writes(self) -> None:
        with NoTorchFunction(), no_dispatch():
            for tensor, original, version in reversed(self._originals.values()):
                if tensor._version != version:
                    tensor.copy_(original)

    def _keep_original(self, item: Any) -> None:
        if type(item) is not Tensor or is_transformed(item):
            return
        if id(item) not in self._originals and not item.is_inference():
            with NoTorchFunction(), no_dispatch():
                self._originals[id(item)] = item, item.clone(), item._version

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if func == get_data and is_being_recorded(args[0]):
            func = Tensor.detach
        if func == data_setter and is_being_recorded(args[0]):
            with torch.no_grad():
                args[0].set_(args[1].detach())
            return None
        target: Any = args[0] if name[-1:] == "_" and args else None
        rank = target.dim() if _is_fake(target) else None
        if name not in ("__get__", "__getitem__"):
            self._keep_original(kwargs.get("out", target))
        result = func(*args, **kwargs)
        if name != "__get__" or isinstance(result, Tensor):
            self._assignments.note_read((args, kwargs))
        if rank is not None and target.dim() > rank:
            self.changes_of_rank.append(name)
        if func is Tensor.contiguous and result is args[0] and _is_fake(result):
            # Through an alias, so that the graph can tell the result from the operand.
            return aten.contiguous.default(aten.alias.default(result), **kwargs)
        return result


def _is_fake(item: Any) -> bool:
    return isinstance(item, Tensor) and hasattr(item, "fake_mode")


def _remove_helper_nodes(program: ExportedProgram) -> None:
    """The aliases that `_Capturing` adds, and the copies of a buffer onto itself."""
    for module in graphs_in(program.graph_module):
        for node in module.graph.nodes:
            if _is_helper(node):
                node.replace_all_uses_with(node.args[0])
                module.graph.erase_node(node)
        module.recompile()


def _is_helper(node: Any) -> bool:
    if node.target is aten.alias.default:
        return [user.target for user in node.users] == [aten.contiguous.default]
    if node.target is not aten.copy_.default or node.args[0].op != "placeholder":
        return False
    source = node.args[1]
    while isinstance(source, fx.Node) and _IN_PLACE.fullmatch(name_of_target(source)):
        source = source.args[0]
    return source is node.args[0]

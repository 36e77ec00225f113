"""Have torch.export capture a module, and make up for what it loses or spoils."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from ..compat.dispatch import NoTorchFunction, silently
from ..compat.functorch import is_transformed
from ..compat.sizes import name_needed_release
from ..compat.tensors import data_setter, get_data
from ..compat.whole_graphs import is_being_recorded


def captured(program: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    """With its mutations and views as the user wrote them."""
    if isinstance(program, ExportedProgram):
        if args is None and kwargs is None and dynamic_shapes is None:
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
    mode = _Capturing()
    try:
        with mode:
            return torch.export.export(
                program, args, kwargs, dynamic_shapes=dynamic_shapes
            )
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
        mode.undo_writes()


class _Capturing(TorchFunctionMode):
    """torch.export loses track of `Tensor.data`, so that is spelt with operators.

    It fails, without a reason, once an input has more dimensions than it had. And it
    really runs `count.add_(1)` where `count` is neither a parameter nor a buffer.
    """

    def __init__(self) -> None:
        self.changes_of_rank: list[str] = []
        self._originals: dict[int, tuple[Tensor, Tensor, int]] = {}

    def undo_writes(self) -> None:
        with NoTorchFunction(), silently():
            for tensor, original, version in reversed(self._originals.values()):
                if tensor._version != version:
                    tensor.copy_(original)

    def _keep_original(self, item: Any) -> None:
        if type(item) is not Tensor or is_transformed(item):
            return
        if id(item) not in self._originals and not item.is_inference():
            with NoTorchFunction(), silently():
                self._originals[id(item)] = item, item.clone(), item._version

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == get_data and is_being_recorded(args[0]):
            return args[0].detach()
        if func == data_setter and is_being_recorded(args[0]):
            with torch.no_grad():
                args[0].set_(args[1].detach())
            return None
        name = getattr(func, "__name__", "").partition(".")[0]
        target = args[0] if name[-1:] == "_" and args else None
        rank = args[0].dim() if _is_fake(target) else None
        if name not in ("__get__", "__getitem__"):
            self._keep_original((kwargs or {}).get("out", target))
        result = func(*args, **(kwargs or {}))
        if rank is not None and args[0].dim() > rank:
            self.changes_of_rank.append(name)
        return result


def _is_fake(item: Any) -> bool:
    return isinstance(item, Tensor) and hasattr(item, "fake_mode")

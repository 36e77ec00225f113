"""What PyTorch's entry point loads for `torch.compile(backend="gen_functionalization")`."""

from __future__ import annotations

from typing import Any

from .aten import backend

_BACKEND = backend()


# PyTorch sets attributes on what it loads, and pickles it with each compiled model.
def gen_functionalization(graph: Any, example_inputs: Any, **settings: Any) -> Any:
    return _BACKEND(graph, example_inputs, **settings)


gen_functionalization.reset = lambda: _BACKEND.reset()  # type: ignore[attr-defined]

"""Copied into a run's folder as sitecustomize.py, which every Python process imports.

So the program starts as it does without us, and its workers are watched too. Nothing more
happens until the program imports torch, before which it may still set its environment.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

PREFIX_FILE, STARTED_FILE = "prefix", "started"


class _TorchFinder:
    """Finds torch as the other finders do, and starts the watch once it has loaded."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_finding = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            self._watch_after(spec.loader)
        return spec

    def _watch_after(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_watch(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            import_module("gen_functionalization.verify.watch").start(self._folder)

        loader.exec_module = execute_and_watch


def _start() -> None:
    folder = Path(__file__).parent
    sys.path.remove(str(folder))
    # The program may start a Python of another environment, which lacks the generator.
    if (folder / PREFIX_FILE).read_text("utf-8") == sys.prefix:
        (folder / STARTED_FILE).touch()
        sys.meta_path.insert(0, _TorchFinder(folder))
    ours = sys.modules.pop(__name__)
    if find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        import_module(__name__)  # The one that this file hides.


if __name__ == "sitecustomize":
    _start()

"""The passes that a harness can judge, and how a command line names them."""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

MODES = ("mutations", "mutations_and_views")
MODULE = "RegisterFunctionalizationEverything"
NAMES = "stock, python:DIR, register:DIR and cpp:LIBRARY"
_REGISTRATIONS: list[Any] = []

# Called as functionalize(fn, remove=mode).
Functionalize = Callable[..., Callable[..., Any]]


def load(name: str) -> Functionalize:
    """One of NAMES. A library stays loaded, and a module registered, for good."""
    way_in, _, path = name.partition(":")
    if way_in in ("python", "register") and path:
        sys.path.insert(0, path)
        module = importlib.import_module(MODULE)
        if way_in == "python":
            return module.functionalize
        _REGISTRATIONS.append(module.register())
    elif way_in == "cpp" and path:
        torch.ops.load_library(path)
    elif name != "stock":
        raise SystemExit(f"{name!r} is none of {NAMES}")
    return torch.func.functionalize


def generated_module(name: str) -> Any:
    """The module of `python:DIR`, or None for `stock`."""
    if name == "stock":
        return None
    if not name.startswith("python:"):
        raise SystemExit(f"{name!r} is neither stock nor python:DIR")
    sys.path.insert(0, name.removeprefix("python:"))
    return importlib.import_module(MODULE)


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)


def economize() -> None:
    """Quiet, and without what costs time in each compile and changes no result."""
    import torch._dynamo.guards
    import torch._inductor.config

    quieten()
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0  # it flushes the caches
    torch._dynamo.config.run_gc_after_compile = False
    torch._inductor.config.compile_threads = 1


def command_line(doc: str) -> argparse.ArgumentParser:
    """Start a harness's command: a quiet, single-threaded process and common options."""
    quieten()
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("implementation", help=f"one of {NAMES}")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    return parser

"""The passes that a harness can judge, and how a command line names them."""

from __future__ import annotations

import argparse
import importlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

MODES = ("mutations", "mutations_and_views")
MODULE = "RegisterFunctionalizationEverything"

# Called as functionalize(fn, remove=mode).
Functionalize = Callable[..., Callable[..., Any]]


def load(name: str) -> Functionalize:
    """`stock`, `python:DIR` or `cpp:LIBRARY`. A library stays loaded for good."""
    language, _, path = name.partition(":")
    if language == "python" and path:
        sys.path.insert(0, path)
        return importlib.import_module(MODULE).functionalize
    if language == "cpp" and path:
        torch.ops.load_library(path)
    elif name != "stock":
        raise SystemExit(f"{name!r} is none of stock, python:DIR and cpp:LIBRARY")
    return torch.func.functionalize


def command_line(doc: str) -> argparse.ArgumentParser:
    """Start a harness's command: a quiet, single-threaded process and common options."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("implementation", help="stock, python:DIR or cpp:LIBRARY")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    return parser

"""Importing this checks that `compat` can work on the PyTorch that is running.

It comes before `compat`, whose own imports would fail with less to say.
"""

from __future__ import annotations

import ast
import importlib
import importlib.util
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path

import torch

OLDEST, NEWEST_TRIED = (2, 9), (2, 16)
RUNNING = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

# What a name in the source stands for: a module, and the attributes that lead on from it.
_Scope = dict[str, str]
# Operators come and go, and a tensor's public attribute may be a subclass's.
_NOT_PYTORCHS = re.compile(r"torch\.ops\.|torch\.Tensor\.[a-z]")


def missing_names(loads_modules: bool = False) -> dict[str, bool]:
    """What `compat` names and PyTorch lacks, and whether importing `compat` needs it.

    Without `loads_modules`, what only its functions import is left until they run. A name
    that not every release has is reached through `getattr`, which this does not follow.
    """
    folder, scope = Path(__file__).parent, {"torch": "torch"}
    paths = [*folder.glob("compat.py"), *sorted(folder.glob("compat/*.py"))]
    statements = [s for path in paths for s in ast.parse(path.read_bytes()).body]
    # The files take their short names, such as `_C`, from one another.
    for statement in statements * 2:
        scope.update(_bindings(statement, scope))
    missing: dict[str, bool] = {}
    for part in (part for s in statements for part in _parts_of(s)):
        is_function = isinstance(part, ast.FunctionDef)
        for name in filterfalse(_NOT_PYTORCHS.match, _names_in(part, scope)):
            if lack := _first_lacking(name, loads_modules or not is_function):
                missing[lack] = missing.get(lack) or not is_function
    return missing


def _parts_of(statement: ast.stmt) -> list[ast.AST]:
    is_class = isinstance(statement, ast.ClassDef)
    return [*ast.iter_child_nodes(statement)] if is_class else [statement]


def _names_in(statement: ast.AST, outer: _Scope) -> Iterator[str]:
    scope = dict(outer)
    for node in ast.walk(statement):
        if isinstance(node, ast.arg):
            is_tensor = _dotted(node.annotation, outer) == "torch.Tensor"
            scope[node.arg] = "torch.Tensor" if is_tensor else ""
        bindings = _bindings(node, scope)
        scope.update(bindings)
        yield from filter(None, [*bindings.values(), _dotted(node, scope)])


def _bindings(node: ast.AST, scope: _Scope) -> _Scope:
    if isinstance(node, ast.Import):
        found = {a.asname: a.name for a in node.names if a.asname}
    elif isinstance(node, ast.ImportFrom):
        found = {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        found = {ast.unparse(target): _dotted(node.value, scope)}
    else:
        return {}
    return {name: full for name, full in found.items() if full.startswith("torch.")}


def _dotted(node: ast.AST | None, scope: _Scope) -> str:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value, scope)):
        return f"{owner}.{node.attr}" if isinstance(node.ctx, ast.Load) else ""
    return scope.get(node.id, "") if isinstance(node, ast.Name) else ""


def _first_lacking(name: str, loads_modules: bool) -> str | None:
    found, path = torch, "torch"
    for part in name.split(".")[1:]:
        is_package, path = "__path__" in dir(found), f"{path}.{part}"
        if is_package and part not in vars(found) and importlib.util.find_spec(path):
            if not (loads_modules or path in sys.modules):
                return None
            found = importlib.import_module(path)
        elif not hasattr(found, part):
            return path
        else:
            found = getattr(found, part)
            # What a property gives is known only once there is an instance.
            if inspect.isdatadescriptor(found):
                return None
    return None


def _check() -> None:
    if RUNNING < OLDEST:
        message = "These functionalization kernels need PyTorch {}.{} or later, not {}"
        raise ImportError(message.format(*OLDEST, torch.__version__))
    if RUNNING > NEWEST_TRIED and (missing := missing_names()):
        message = (
            f"PyTorch {torch.__version__} lacks {', '.join(sorted(missing))}, which these"
            " functionalization kernels use. They were tried up to {}.{}: upgrade"
            " gen-functionalization, and generate again"
        ).format(*NEWEST_TRIED)
        if any(missing.values()):
            raise ImportError(message)
        warnings.warn(f"{message}. Until then, what needs that fails", stacklevel=2)


_check()

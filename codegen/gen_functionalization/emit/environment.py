"""The Jinja environment, and what a user is told when their template fails."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import jinja2
from jinja2.runtime import Context, Macro

from ..config import EmitOptions
from ..diagnostics import Position
from ..resources import resource_dir

BUILT_IN_PREFIX = "built-in"
_FUNCTIONS = (BuiltinFunctionType, FunctionType, MethodType)


class TemplateFailure(Exception):
    """A template under --templates is faulty, or writes code that is."""

    def __init__(self, message: str, position: Position | None = None) -> None:
        super().__init__(message, position)
        self.message = message
        self.position = position

    def __str__(self) -> str:
        return self.message


class _Context(Context):
    """A template makes thousands of calls, and Jinja would inspect each callee anew."""

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(callee)
        if kwargs.keys() <= {"_loop_vars", "_block_vars"}:
            if kind is Macro:
                return callee(self.eval_ctx, *args)
            if kind in _FUNCTIONS and not hasattr(callee, "jinja_pass_arg"):
                return callee(*args)
        return super().call(callee, *args, **kwargs)


def make_environment(options: EmitOptions) -> jinja2.Environment:
    """A user's template hides the built-in one, which stays reachable under `built-in/`."""
    built_in = jinja2.FileSystemLoader(resource_dir("templates"))
    loaders = [built_in, jinja2.PrefixLoader({BUILT_IN_PREFIX: built_in})]
    if options.templates is not None:
        loaders.insert(0, jinja2.FileSystemLoader(options.templates, "utf-8-sig"))
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # Folding constants costs more time than it saves.
    )
    environment.context_class = _Context
    return environment


@contextmanager
def template_failures(options: EmitOptions) -> Iterator[None]:
    """With no user templates, any error is a bug of ours and keeps its traceback."""
    try:
        yield
    except TemplateFailure:
        raise
    except Exception as error:
        if options.templates is None:
            raise
        message = getattr(error, "message", None) or str(error)
        position = _last_frame_in(options.templates, error)
        raise TemplateFailure(f"{type(error).__name__}: {message}", position) from error


def _last_frame_in(folder: Path, error: Exception) -> Position | None:
    # Jinja rewrites tracebacks so that they show template files and lines.
    position = None
    frame = error.__traceback__
    while frame is not None:
        path = frame.tb_frame.f_code.co_filename
        if Path(path).resolve().is_relative_to(folder.resolve()):
            position = Position(path, frame.tb_lineno)
        frame = frame.tb_next
    return position

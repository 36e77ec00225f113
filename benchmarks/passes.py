"""Run a measurement under each pass, each in a process of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from harness.implementations import Functionalize, load
from harness.isolation import isolated

from .processes import Settings, aten_library, aten_output

Figure = TypeVar("Figure")

LANGUAGES = {"cpp": "C++", "python": "Python"}


def implementation(language: str, settings: Settings) -> str:
    """The name that `harness.implementations.load` takes."""
    path = aten_library(settings) if language == "cpp" else aten_output()
    return f"{language}:{path}"


def under(name: str, measure: Callable[[Functionalize], Figure]) -> Figure:
    return isolated(lambda: measure(load(name)))

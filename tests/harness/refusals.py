"""How a program can end: right, refused, broken, or wrong in silence.

A refusal is an error that names its cause. Any other exception counts as broken.
"""

from __future__ import annotations

import re
import traceback

from .tensors import describe

OUTCOMES = RIGHT, REFUSED, BROKEN, WRONG = "right", "refused", "broken", "wrong"

# What a check that was written for users raises. NotImplementedError is a RuntimeError.
REFUSALS = RuntimeError, ValueError
SLIP_MESSAGES = re.compile("INTERNAL ASSERT|Could not run '|report a bug")


def innermost(error: BaseException) -> BaseException:
    """Dynamo and Inductor wrap the error of a backend."""
    while hasattr(error, "inner_exception"):
        error = error.inner_exception
    return error


def failure(error: BaseException) -> str:
    return f"{'refuses' if is_refusal(error) else 'raises'} {describe(error)}"


def outcome_of(fault: str | None) -> str:
    """Of a fault that `failure` worded, or of a difference; a check may put its name first."""
    if not fault:
        return RIGHT
    verb = re.match(r"(?:\w+: )?(refuses|raises) ", fault)
    return {"refuses": REFUSED, "raises": BROKEN}[verb[1]] if verb else WRONG


def is_refusal(error: BaseException) -> bool:
    """Our runtime raised it on purpose, or it says what functionalization cannot do.

    An operator's own complaint, as about a size or a stride, is no refusal: eager ran the
    same program, so the operator was given something wrong.
    """
    error = innermost(error)
    if not isinstance(error, REFUSALS) or SLIP_MESSAGES.search(str(error)):
        return False
    if "functional" in str(error).partition("\n")[0].lower():
        return True
    frames = traceback.extract_tb(error.__traceback__)
    return any(
        re.search(r"_runtime/|runtime/python/", frame.filename)
        and re.match(r"raise \w+(\.\w+)*\(", frame.line or "")
        for frame in frames[-1:]
    )

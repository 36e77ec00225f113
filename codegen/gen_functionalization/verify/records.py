"""What the command asks of a watched process, and what that process sends back."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The files of one run, in a folder that the command makes.
CLAIMS, RECORDS = "claims.pickle", "records.pickle"
ATEN_MODULE, LIBRARY_MODULE = "_verified_aten", "_verified_library"


class Claim(NamedTuple):
    """What the schema and the rules say of one operator. Arguments go by name.

    `flagged_writes` happen only where the bool argument `flag` is true. With `is_compared`
    it has a generated kernel to hold against eager.
    """

    name: str
    schema: str
    arguments: tuple[str, ...]
    writes: frozenset[str]
    flagged_writes: frozenset[str]
    flag: str | None
    is_view: bool
    is_compared: bool


class Called(NamedTuple):
    """The first call on real tensors, and the operator as the dispatcher has it."""

    schema: str
    fits_schema: bool
    is_composite: bool


class Wrote(NamedTuple):
    """One of `arguments` changed. There are several where they share that memory."""

    arguments: tuple[str, ...]
    is_allowed: bool


class Spared(NamedTuple):
    """An argument that the operator may write to was given, and did not change."""

    argument: str


class Returned(NamedTuple):
    """Result number `result` shares memory with `overlaps`, and is all of `equals`.

    With `is_same_object` it is not even a second tensor on that memory. `given` are the
    arguments that held tensors.
    """

    result: int
    overlaps: tuple[str, ...]
    equals: tuple[str, ...]
    is_same_object: bool
    given: frozenset[str]


class Differed(NamedTuple):
    """The generated kernel against eager. `cause` is "overlap", "metadata" or ""."""

    detail: str
    cause: str = ""


class Unchecked(NamedTuple):
    reason: str


Fact = Called | Wrote | Spared | Returned | Differed | Unchecked


class Record(NamedTuple):
    """`caller` is the `file:line` of the program that made the call."""

    operator: str
    fact: Fact
    caller: str = ""


def append(folder: Path, record: Record) -> None:
    """In one write, at once: processes share the file, and may end without warning."""
    descriptor = os.open(folder / RECORDS, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, pickle.dumps(record))
    finally:
        os.close(descriptor)


def read_all(folder: Path) -> Iterator[Record]:
    with open(folder / RECORDS, "rb") as file:
        while file.peek(1):
            yield pickle.load(file)

"""Start the program in a Python of its own, and collect what was seen there."""

from __future__ import annotations

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..analysis.plan import HiddenMutation, Mutation, Operator, Plan, ViewCall
from ..config import Config
from ..diagnostics import Diagnostics, GenerationError
from ..emit import render
from ..pipeline import make_plan
from ..schema.model import ATEN
from . import records, startup
from .records import Claim, Record


class Outcome(NamedTuple):
    """`failure` completes "the program ...", and is empty if it ran to a clean end."""

    records: list[Record]
    failure: str


def watched_operators(plan: Plan) -> list[Operator]:
    operators = [
        op
        for op in plan.operators
        if op.name.namespace != ATEN and op.rule.skip is None and not op.autogen_of
    ]
    if not operators:
        raise GenerationError.of(
            "no-operators",
            "there is nothing to verify: every operator is aten's, or a rule skips it",
            "give --namespace, if the names in the file have none",
        )
    return operators


def allowed_writes(op: Operator) -> list[str]:
    """The rule `mutates: []` takes back what the schema marks."""
    return [] if op.rule.mutates == () else [*op.mutated, *op.hidden_writes]


def run_watched(
    plan: Plan, operators: list[Operator], program: Sequence[str], *, hides_stdout: bool
) -> Outcome:
    with tempfile.TemporaryDirectory(
        prefix="gen-functionalization-", ignore_cleanup_errors=True
    ) as name:
        folder = Path(name)
        _prepare(folder, plan, [_claim(op) for op in operators])
        path = os.pathsep.join(filter(None, [name, os.environ.get("PYTHONPATH")]))
        status = subprocess.call(
            [sys.executable, *program],
            env={**os.environ, "PYTHONPATH": path},
            stdout=sys.stderr if hides_stdout else None,
            close_fds=False,  # `<(...)` among its arguments is a descriptor.
        )
        failure = ""
        if status:
            how = "exited with status" if status > 0 else "was ended by signal"
            failure = f"{how} {abs(status)}"
        elif not (folder / startup.STARTED_FILE).exists():
            failure = "was not watched, as its Python ignores PYTHONPATH or `site`"
        return Outcome(list(records.read_all(folder)), failure)


def _claim(op: Operator) -> Claim:
    writes = frozenset(allowed_writes(op))
    flagged = frozenset(op.hidden_writes if op.hidden_flag else ())
    has_kernel = isinstance(op.kernel, Mutation | HiddenMutation | ViewCall)
    return Claim(
        str(op.name),
        str(op.schema),
        tuple(argument.name for argument in op.schema.arguments),
        writes - flagged,
        flagged,
        op.hidden_flag,
        is_view=isinstance(op.kernel, ViewCall) or (op.is_view and not op.mutated),
        is_compared=has_kernel or op.decomposition is not None,
    )


def _prepare(folder: Path, plan: Plan, claims: list[Claim]) -> None:
    shutil.copy(startup.__file__, folder / "sitecustomize.py")
    (folder / startup.PREFIX_FILE).write_text(sys.prefix, "utf-8")
    (folder / records.CLAIMS).write_bytes(pickle.dumps(claims))
    (folder / records.RECORDS).touch()
    if any(claim.is_compared for claim in claims):
        aten = make_plan(Config(aten=True), Diagnostics())
        _generate(folder, records.ATEN_MODULE, aten)
        _generate(folder, records.LIBRARY_MODULE, plan)


def _generate(folder: Path, name: str, plan: Plan) -> None:
    options = Config(aten=True, name=name, lang=["python"]).emit_options()
    for path, text in render(plan, options).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, "utf-8")

"""Show what the pass does to one operator, and why, with its kernels.

With no input, it looks in the installed aten. A name with no overload stands for the
default overload, or for all of them if there is none.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from textwrap import indent

from ..analysis.plan import Operator, Plan
from ..config import Config, Language
from ..describe.facts import facts_of
from ..diagnostics import Diagnostics, GenerationError, split_lines, suggest
from ..emit import kernel_text
from ..pipeline import make_plan, template_faults_reported
from ..schema.model import ATEN, Name
from . import console
from .arguments import add_input_arguments, add_rendering_arguments, config_or_aten
from .commands import CLEAN

EXAMPLES = """
  gen-functionalization explain select.int
  gen-functionalization explain mylib::scale_ --yaml ops.yaml --lang python
"""

_TITLES = {"python": "Python kernel", "cpp": "C++ kernel"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", metavar="OP", help="such as add_.Tensor")
    add_input_arguments(parser)
    add_rendering_arguments(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")


def run(arguments: argparse.Namespace, diagnostics: Diagnostics) -> int:
    if arguments.op is None and len(arguments.yaml or ()) > 1:
        arguments.op = arguments.yaml.pop()  # `--yaml` took it for one more file.
    if not arguments.op:
        remedy = "name one, as in `explain add_.Tensor`"
        raise GenerationError.of("bad-option", "there is no operator", remedy)
    config = config_or_aten(arguments)
    plan = make_plan(config, diagnostics)
    operators = _find(arguments.op, plan, config)
    options = config.emit_options()
    with template_faults_reported(diagnostics):
        kernels = [
            {lang: kernel_text(plan, op, lang, options) for lang in options.languages}
            for op in operators
        ]
    pairs = list(zip(operators, kernels, strict=True))
    if arguments.format == "json":
        console.write_json([{**facts_of(op), "kernels": texts} for op, texts in pairs])
    else:
        console.write("\n".join(_describe(*pair, diagnostics) for pair in pairs))
    return CLEAN


def _find(text: str, plan: Plan, config: Config) -> list[Operator]:
    spaces = {op.name.namespace for op in plan.operators}
    text = text.partition("(")[0].strip().removeprefix("torch.ops.")
    head, dot, rest = text.partition(".")
    if dot and head in spaces:
        text = f"{head}::{rest}"
    wanted = Name.parse(text, config.namespace or ATEN)

    def find_in(space: str) -> list[Operator]:
        name = wanted._replace(namespace=space)
        return (
            [op for op in plan.operators if op.name == name]
            or [op for op in plan.operators if op.name._replace(overload="") == name]
            or [
                op
                for op in plan.operators
                if any(variant.schema.name == name for variant in op.variants)
            ]
        )

    found = find_in(wanted.namespace)
    if not found and "::" not in text:
        found = [op for space in sorted(spaces) for op in find_in(space)]
    if found:
        return found
    overloads = [op.name for op in plan.operators]
    if not wanted.overload:
        overloads = [name._replace(overload="") for name in overloads]
    names = {name.local: str(name) for name in overloads}
    remedy = "`list` shows the operators; give --yaml for those of a library"
    remedy = suggest(wanted.local, names, remedy)
    for local, qualified in names.items():
        remedy = remedy.replace(f"`{local}`", f"`{qualified}`")
    raise GenerationError.of("unknown-operator", f"found no operator {text}", remedy)


def _describe(op: Operator, kernels: dict[Language, str], sources: Diagnostics) -> str:
    facts = facts_of(op)
    path, line, _ = op.position
    source_lines = split_lines(sources.sources.get(path, ""))[line - 1 : line]
    variants = [variant["schema"] for variant in facts["variants"]]
    rows: dict[str, Sequence[str | None]] = {
        "source": [f"{path}:{line}", *map(str.strip, source_lines)],
        "autogen of": [facts["autogen_of"]],
        "kind": [op.kind],
        "reason": [op.reason],
        "writes to": [", ".join(op.mutated) + " (metadata)" * op.mutates_metadata],
        "kernel": [op.kernel_reason],
        "functional": [facts["functional"]],
        "copy": [facts["copy"]],
        "inverse": [facts["inverse"]],
        "decomposition": [op.decomposition],
        "variants": variants,
        "leaks": [", ".join(facts["leaks"]) or "none known"],
        "replaced on": [", ".join(op.refunctionalize)],
    }
    lines = [str(op.schema), ""]
    for label, values in rows.items():
        for number, value in enumerate(filter(None, values)):
            lines.append(f"  {'' if number else label + ':':<15}{value}")
    for language, text in kernels.items():
        if text.strip():
            lines += ["", f"{_TITLES[language]}:", indent(text.strip("\n"), "    ")]
    return "\n".join(lines) + "\n"

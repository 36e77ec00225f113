"""Read YAML text through the reader, in the current folder."""

from pathlib import Path
from textwrap import dedent

from gen_functionalization.diagnostics import Diagnostics
from gen_functionalization.reader import read_inputs


class Reading:
    def __init__(self, *files, rules=None, **options):
        paths = [_saved(f"ops{n or ''}.yaml", file) for n, file in enumerate(files)]
        rule_paths = [_saved("rules.yaml", rules)] if rules else []
        diagnostics = Diagnostics()
        self.inputs = read_inputs(paths, diagnostics, rules=rule_paths, **options)
        self.items = diagnostics.items
        self.declared = {str(d.schema.name): d for d in self.inputs.declarations}
        self.rules = {str(name): r.rule for name, r in self.inputs.rules.items()}

    @property
    def problems(self):
        return [f"{item.position} {item.code}" for item in self.items]


def _saved(path, content):
    if isinstance(content, str):
        content = dedent(content).lstrip("\n").encode()
    Path(path).write_bytes(content)
    return path

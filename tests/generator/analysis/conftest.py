import pytest

from gen_functionalization.analysis import analyze
from gen_functionalization.diagnostics import Diagnostics
from harness.reading import Reading


class Analysed:
    def __init__(self, text, ops=(), **options):
        reading = Reading(text, namespace="lib", **options)
        assert not [item for item in reading.items if item.severity == "error"]
        diagnostics = Diagnostics()
        self.plan = analyze(reading.inputs, diagnostics, ops)
        self.problems = diagnostics.items
        self.operators = {op.name.local: op for op in self.plan.operators}
        self.variants = [str(variant.schema) for variant in self.plan.variants.values()]


@pytest.fixture
def analysed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Analysed

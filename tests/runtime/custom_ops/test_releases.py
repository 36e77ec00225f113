"""Outputs of different releases in one process work together, or say which to generate again."""

import importlib
import shutil
import sys
from types import SimpleNamespace

import pytest

from harness.command import ROOT
from harness.custom_stacks import STACKS, fault
from harness.isolation import isolated

RELEASED = ROOT / "tests" / "integration" / "promises" / "released"


@pytest.fixture(scope="module")
def current(generated):
    return generated(
        "Current", [RELEASED / "ops.yaml"], rules=[RELEASED / "rules.yaml"]
    )


@pytest.fixture(params=[RELEASED, RELEASED / "b0b98ab"], ids=["f76a527", "b0b98ab"])
def with_earlier(request, tmp_path):
    """Calls `work(module, check)` in a child that has imported a stored output."""

    def run(work):
        shutil.unpack_archive(request.param / "output.tar.xz", tmp_path)
        sys.path += [str(RELEASED), str(tmp_path)]
        stored, module = map(importlib.import_module, ["stored_ops", "stored_kernels"])

        def check():
            return fault(STACKS["func-mutations"], stored.Program(), stored.make_inputs)

        return work(module, check)

    return lambda work: isolated(lambda: run(work))


def test_they_are_registered_in_either_order(with_earlier, current):
    def work(earlier, check):
        found = []
        for first, second in (earlier, current), (current, earlier):
            with first.register():
                with second.register():
                    found.append(check())
                found.append(check())
        return found

    assert with_earlier(work) == [None] * 4


def test_an_earlier_module_serves_while_aten_is_registered(with_earlier, aten_module):
    def work(earlier, check):
        with earlier.register(), aten_module.register():
            return check()

    assert with_earlier(work) is None


def test_a_later_module_names_the_one_to_generate_again(aten_module, current):
    later = SimpleNamespace(
        library=type("Library", (), {"kernels": {}, "protocol": 3})()
    )
    with pytest.raises(RuntimeError, match=f"Generate {aten_module.__name__} again"):
        aten_module.functionalize(abs, libraries=[later])


def test_an_earlier_pass_that_asks_for_more_is_named(current):
    scope = {"__name__": "old_aten_runtime.python_pass", "library": current.library}
    with pytest.raises(AttributeError, match="Generate old_aten again"):
        exec("library.tracked()", scope)

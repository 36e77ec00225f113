"""Every shape of operator, in each language, under every stack, against eager."""

import functools

import pytest
import torch

from harness.custom_shapes import PROGRAMS, inputs
from harness.custom_stacks import (
    STACKS,
    fault,
    faults,
    faults_in_one_graph,
    function_stacks,
)
from harness.isolation import isolated

COMPILERS = ["aot_eager", "aot_eager-dynamic", "inductor", "inductor-dynamic"]
GRAPH_STACKS = [*COMPILERS, "export"]
# Compilers are slow, so each language gets those that ask most of it.
LEFT_OUT = {"python": ["aot_eager"], "cpp": ["aot_eager-dynamic"]}
# What dynamic shapes add to Inductor is a target at a symbolic offset.
NARROWED = {"inductor-dynamic": ["on_view"]}

# (languages, stacks, program): the start of PyTorch's error. docs/custom-operators.md lists them.
REFUSED = [
    # Dynamo lets no `out=` change its shape.
    ({"python", "cpp"}, COMPILERS, "out_resized", "Unsupported: Shape mismatch"),
    # The compiler's mode takes no mix of fresh and aliased returns, without register().
    ({"cpp"}, COMPILERS, "returns_both", "BackendCompilerFailed"),
    # Inductor fails on a call that returns a tensor and leaves out every optional target.
    ({"cpp"}, ["inductor"], "optional", "InductorError"),
    ({"cpp"}, ["export"], "returns_both", "RuntimeError: Unsupported schema"),
]


def check(language, name):
    """Return the faults, and the refusals that did not happen."""
    refused = {p: e for ls, names, p, e in REFUSED if language in ls and name in names}
    programs = {
        p: PROGRAMS[p] for p in NARROWED.get(name, PROGRAMS) if p not in refused
    }
    run = faults_in_one_graph if name in GRAPH_STACKS else faults
    stack = STACKS[name]
    if (language, name) == ("cpp", "export"):  # it leaves to PyTorch what that can wrap
        stack = functools.partial(stack, variants=False)
    found = run(stack, programs, inputs)
    for program, error in refused.items():
        if not (fault(stack, PROGRAMS[program], inputs) or "").startswith(error):
            found[program] = f"is no longer refused with {error}"
    return found


def stacks(language):
    return [name for name in STACKS if name not in LEFT_OUT[language]]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in GRAPH_STACKS))
        for name in stacks("python")
        if name != "lazy"
    ],
)
def test_python(registered, name):
    assert check("python", name) == {}


def test_python_on_the_lazy_backend(registered):
    assert isolated(lambda: check("python", "lazy")) == {}


@pytest.fixture(scope="module")
def cpp_faults(plain, shapes_library):
    def run():
        torch.ops.load_library(shapes_library)
        return {name: check("cpp", name) for name in stacks("cpp")}

    return isolated(run, timeout=900)


@pytest.mark.slow
@pytest.mark.parametrize("name", stacks("cpp"))
def test_cpp(cpp_faults, name):
    assert cpp_faults[name] == {}


@pytest.mark.parametrize("name", function_stacks(None, "pass"))
@pytest.mark.parametrize("output", ["plain", "decomposed"])
def test_our_pass(request, aten_module, output, name):
    libraries = [request.getfixturevalue(output)]
    functionalize = functools.partial(aten_module.functionalize, libraries=libraries)
    stack = function_stacks(functionalize, "pass")[name]
    assert faults(stack, PROGRAMS, inputs) == {}


def test_without_kernels_pytorch_refuses(plain):
    found = fault(STACKS["func-mutations"], PROGRAMS["returns_itself"], inputs)
    assert "Found a custom (non-ATen) operator" in found

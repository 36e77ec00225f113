"""The harnesses that compare a pass with eager, with the aten library loaded."""

import pytest
import torch
from torch.func import functionalize

from harness import faults, opinfo_sweep, random_programs
from harness.isolation import isolated

pytestmark = pytest.mark.slow

GAPS = opinfo_sweep.GAPS | {
    "as_strided.partial_views write_through": "it writes outside its input, which is refused",
}

# torch.func.functionalize wraps each input by itself, and sees none of the storage
# around it. Those programs are held only to what PyTorch's kernels get right.
BEYOND_THE_WRAPPER = {"aliased_inputs", "set", "strided_inputs"}


def test_known_faults(aten_library, warm):
    def work():
        runs = faults.runs_for_cpp()
        torch.ops.load_library(aten_library)
        return len(runs), faults.faults(functionalize, runs)

    count, found = isolated(work)
    assert (found, count >= 60) == ({}, True)


def test_opinfo_share(loaded):
    opinfo_sweep.operators()
    report = loaded(lambda: opinfo_sweep.sweep(functionalize, share=0.25))
    report.check(GAPS)
    assert report.agreement >= 0.99


@pytest.mark.parametrize(
    ("checks", "count"), [(["layouts", "purity"], 400), (["replay"], 40)]
)
def test_random_programs(loaded, checks, count):
    features = random_programs.FEATURES - BEYOND_THE_WRAPPER
    seeds = range(count)
    assert (
        loaded(lambda: random_programs.failures(functionalize, seeds, features, checks))
        == []
    )


def test_gradients_of_random_programs(loaded):
    # Eager's own gradients are wrong for foreach over aliases, and through unsafe_split.
    features = random_programs.DIFFERENTIABLE - BEYOND_THE_WRAPPER - {"foreach"}
    seeds = [
        seed
        for seed in range(200)
        if "unsafe_split" not in str(random_programs.generate(seed, features))
    ]
    found = loaded(
        lambda: random_programs.failures(functionalize, seeds, features, ["gradients"])
    )
    assert found == []


def test_any_random_program_that_pytorch_gets_right(loaded, remove):
    def failing():
        found = random_programs.failures(functionalize, range(400), modes=[remove])
        return {failure.seed for failure in found}

    ours, pytorchs = loaded(failing), isolated(failing)
    assert ours < pytorchs


def test_it_serves_what_pytorchs_generated_kernels_serve(loaded):
    def served_by(file_name):
        names = set()
        for name in torch._C._dispatch_get_all_op_names():
            lines = torch._C._dispatch_dump(name).splitlines()
            if any(
                line.startswith("Functionalize: ") and file_name in line
                for line in lines
            ):
                names.add(name)
        return names

    pytorchs = isolated(lambda: served_by("RegisterFunctionalization_"))
    assert len(pytorchs) > 1300
    assert pytorchs - loaded(lambda: served_by("gen-functionalization/cpp")) == set()

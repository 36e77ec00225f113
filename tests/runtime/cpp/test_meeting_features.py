"""Programs in which features meet, each in the stack that once told the C++ from eager."""

import pytest
import torch

from harness import fuzz
from harness.isolation import isolated, warm_up
from harness.releases import skip_before
from harness.stacks import Case, written_case

pytestmark = pytest.mark.slow

CASES = {
    "set_ keeps the neg bit": written_case(
        "inputs pass", "v = torch._neg_view(x0[None]); v.set_(x0[1])"
    ),
    "an input grows and shrinks": written_case(
        "inputs pass", "x0.resize_(20).fill_(7); x0.resize_(2)"
    ),
    "in-place view under no_grad": written_case(
        "grad inputs pass", "v = x0.view(-1); with torch.no_grad(): x0.transpose_(0, 0)"
    ),
    "inputs are set to each other": written_case(
        "inputs trace pass", "x0.set_(x1); x1.set_(x0)", inputs=("b0", "b0.clone()[1:]")
    ),
    "pieces under vmap": written_case(
        "vmap inputs pass", "v = x0.unsafe_split(3, -1)[1]; v.neg_()"
    ),
    "detach_ at two levels": written_case(
        "grad grad inputs pass", "x0.detach_(); x0.fill_(3)"
    ),
    "an input is emptied and written": written_case(
        "inputs pass", "x0.set_(); x0.neg_()"
    ),
    "a slice grows and is set elsewhere": written_case(
        "inputs pass", "x0.resize_(8).neg_(); x0.set_()", inputs=("b0[1]",)
    ),
    "a view grows at the end of the storage": written_case(
        "inputs pass", "v = x0[3:].resize_(2).fill_(7)", inputs=("b0[..., -1]",)
    ),
    "detach_ drops a tangent": written_case("dual inputs pass", "x0.detach_()"),
    "the same dtype stops a tangent": written_case(
        "jvp inputs pass", "v = x0.view(torch.float32); v[-1] += 3"
    ),
    "tangent of a scalar": written_case(
        "jvp inputs pass", "v = x0.sum(); v.mul_(1j)", dtype=torch.complex64
    ),
}


def faults_of(cases, library, remove):
    def faults():
        torch.ops.load_library(library)
        verdicts = {
            name: fuzz.fault(torch.func.functionalize, "cpp", Case(*case, remove))
            for name, case in cases.items()
        }
        return {n: v for n, v in verdicts.items() if v.outcome != fuzz.AGREES}

    warm_up()
    return isolated(faults)


def test_each_agrees_with_eager(aten_library, remove):
    assert faults_of(CASES, aten_library, remove) == {}


def test_an_input_that_moves_to_elements_around_it(aten_library):
    source = "v = x0[0]; x0.as_strided_((2,), (2,), 9); v.add_(1)"
    cases = {"moved": written_case("grad inputs pass", source, inputs=("b0[..., -1]",))}
    assert faults_of(cases, aten_library, "mutations") == {}
    refused = faults_of(cases, aten_library, "mutations_and_views")["moved"]
    assert "reaches outside the tensor that it was given" in refused.detail


def test_a_view_as_the_same_dtype_stops_a_gradient_under_vmap(aten_library, remove):
    skip_before("2.13", "eager's vmap has no rule for view(dtype)")
    case = written_case(
        "autograd vmap inputs pass", "v = x0.view(x0.dtype)", dtype=torch.complex64
    )
    assert faults_of({"same dtype": case}, aten_library, remove) == {}

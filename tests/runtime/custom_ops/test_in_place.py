"""Inductor hands a kernel the caller's own memory, as it does without our kernels."""

import pytest
import torch

from harness import custom_shapes
from harness.custom_shapes import inputs, ops
from harness.custom_stacks import STACKS
from harness.isolation import isolated

pytestmark = pytest.mark.slow


def program(whole, viewed, returning, source):
    ops.norm(whole, source)
    ops.norm(viewed[1], source[0])
    ops.negate_(returning)


def addresses_match():
    """Whether each kernel wrote to the address that eager's does."""
    tensors = [*inputs(), *inputs()]
    program(*tensors)
    wanted = custom_shapes.WRITTEN[-3:]
    STACKS["inductor"](program, tensors)
    return [address in custom_shapes.WRITTEN[-3:] for address in wanted]


def test_after_register(registered):
    assert all(addresses_match())


def test_in_inference_mode(registered):
    with torch.inference_mode():
        assert all(addresses_match())


@pytest.mark.parametrize("first", ["load", "register"])
def test_beside_the_cpp(plain, shapes_library, first):
    def run():
        steps = [lambda: torch.ops.load_library(shapes_library), plain.register]
        for step in steps if first == "load" else steps[::-1]:
            step()
        return addresses_match()

    assert all(isolated(run))


def test_the_compiled_code_calls_the_authors_operator(registered):
    from torch._inductor.utils import run_and_get_code

    _, (code,) = run_and_get_code(STACKS["inductor"], ops.norm, inputs())
    assert "torch.ops.shapes.norm.default(" in code and "empty_strided_cpu(" not in code

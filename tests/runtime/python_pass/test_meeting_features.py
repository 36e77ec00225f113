"""Programs in which features meet, each in the stack that once told the pass from eager."""

import pytest
import torch

from harness import fuzz
from harness.stacks import Case, written_case

GRAPH = "autograd inputs trace pass"
SYMBOLIC = "inputs symbolic pass"


CASES = {
    # detach_() of a base reaches its earlier views at the next write.
    "detached base": written_case(
        "grad inputs pass", "v = x0[1]; x0.detach_(); x0.zero_()"
    ),
    "detached, no write": written_case("grad inputs pass", "v = x0[1]; x0.detach_()"),
    "detached, then given a history": written_case(
        "grad inputs pass", "v = x0[1]; w = x0 * 2; x0.detach_(); x0.add_(w)"
    ),
    "detached at two levels": written_case(
        "grad grad inputs pass", "x0.detach_(); x0.fill_(3)"
    ),
    "fill through another dtype": written_case(
        "grad inputs pass",
        "v = x0[None]; x0.view(torch.complex64).expand(2, 4, 2).fill_(7)",
    ),
    # A detached alias in a graph that is differentiated later.
    "own history outlasts a write": written_case(
        GRAPH, "v = x0.view(torch.int32).view(torch.float32); v.copy_(x0); x0.fill_(7)"
    ),
    "second alias has no history": written_case(
        GRAPH, "v = x0.detach(); v.copy_(x0.double()); w = x0.detach()"
    ),
    "base gets no history": written_case(
        GRAPH, "v = x0.detach() * 1; v.detach().mul_(x0)"
    ),
    "alias written in turn": written_case(
        GRAPH,
        "v = x0.detach()[:]; torch._foreach_add_([v, x0], 5); torch._foreach_add_([v, v], 7)",
    ),
    "window of an alias": written_case(
        GRAPH, "v = x0.detach().as_strided((2,), (5,)).mul_(3)"
    ),
    # Inputs with gaps, or that overlap, in such a graph.
    "gaps": written_case(GRAPH, "x0.fill_diagonal_(5)", inputs=("b0[:, :2]",)),
    "gaps and an alias": written_case(
        GRAPH, "x0.detach().fill_diagonal_(5)", inputs=("b0[:, :2]",)
    ),
    "overlap": written_case(
        GRAPH, "x0.mul_(2); x1.add_(1); v = x0 * x1", inputs=("b0[:, :2]", "b0[:, 1:3]")
    ),
    "unused base": written_case(
        GRAPH, "x1.as_strided((2,), (4,)); x1.neg_()", inputs=("b0", "b0[:, :2]")
    ),
    "write between the elements": written_case(
        "inputs trace pass", "x0.as_strided((3,), (1,)).neg_()", inputs=("b0[:, :2]",)
    ),
    "foreach saves an input": written_case(
        GRAPH,
        "torch._foreach_add_([x0], [x1]); x1.add_(1)",
        inputs=("b0", "b0.clone()"),
    ),
    "zero through a neg bit": written_case(
        GRAPH, "torch._neg_view(x0).zero_()", dtype=torch.complex64
    ),
    # Sizes of the example.
    "prefix": written_case(
        SYMBOLIC, "v = x0[:3].data; w = x0.new_ones(x0.shape)", shape=(6,)
    ),
    "equal windows": written_case(
        SYMBOLIC,
        "v = x0[:, 1]; torch._foreach_sub_([v.as_strided(v.shape, v.stride())], [v])",
    ),
    "strides after the write-back": written_case(
        SYMBOLIC, "x0.mul_(2); x0.as_strided((1,), (2,), 2)", inputs=("b0[1:]",)
    ),
    "a written piece taken again": written_case(
        SYMBOLIC,
        "v = x0[:1].view(-1); v.neg_(); torch._foreach_add_([x0, v], -1); w = v[:]",
        shape=(6,),
    ),
    # In-place views, tangents and nesting.
    "conjugate of a reshaped input": written_case(
        "dual inputs pass", "v = x0.conj(); x0.unsqueeze_(1)", dtype=torch.complex64
    ),
    "tangent of an expanded fill": written_case(
        "jvp inputs pass", "x0.expand(3, 4, 4).fill_(-2)"
    ),
    "tangent of a scalar": written_case(
        "jvp inputs pass", "v = x0.sum(); v.mul_(1j)", dtype=torch.complex64
    ),
    "memory format under vmap": written_case(
        "vmap pass grad inputs",
        "x0[-1].fill_(2)",
        shape=(2, 2, 2, 2),
        inputs=("b0.permute(0, 3, 1, 2)",),
    ),
    "window under two passes": written_case(
        "grad inputs pass pass", "v = x0[:, 1:].as_strided((4,), (4,))"
    ),
    "detached after an in-place view": written_case(
        "inputs pass", "v = x0.t(); x0.unsqueeze_(0); x0.detach_()"
    ),
    "saved input under two passes": written_case(
        "autograd inputs pass pass", "v = x0.diagonal(); x0.relu_()"
    ),
    "resized neg view under two passes": written_case(
        "inputs pass pass", "torch._neg_view(x0).resize_(2)", dtype=torch.complex64
    ),
    "resized twice under two passes": written_case(
        "inputs pass pass",
        "torch.neg(x1, out=x0.resize_(0))",
        inputs=("b0.t()", "b0[:2] * 1"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_eager(aten_module, remove, name):
    verdict = fuzz.fault(
        aten_module.functionalize, "python", Case(*CASES[name], remove)
    )
    assert verdict == fuzz.Verdict(fuzz.AGREES)


def test_a_second_window_cannot_read_the_gaps_of_a_hidden_input(functionalize):
    def program(x):
        return x.as_strided((2,), (4,)) + x.as_strided((2,), (2,))

    with pytest.raises(NotImplementedError, match="reaches outside an input"):
        torch.func.grad(lambda b: functionalize(program)(b[:, :2]).sum())(
            torch.ones(4, 4)
        )


def test_asking_a_fake_input_for_its_device_leaves_no_node(traces):
    def program(x):
        torch._foreach_sub_([x], [x])
        return x[:, None] + 1

    graph = traces(program, lambda: (torch.ones(4, 4)[::2],), tracing_mode="symbolic")
    assert "empty_strided" not in graph.code


@pytest.mark.parametrize("is_input", [False, True])
def test_a_later_write_to_what_two_passes_saved_is_noticed(aten_module, is_input):
    functionalize = aten_module.functionalize

    def program(x):
        y = x.exp_() if is_input else x.exp()
        return y, y.diagonal()

    x = torch.ones(2, 2, requires_grad=True).clone()
    saved, diagonal = functionalize(functionalize(program))(x)
    total = diagonal.sum()
    saved.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()

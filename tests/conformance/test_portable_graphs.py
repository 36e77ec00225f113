"""Graphs hold PyTorch's own operators, but for the few that the manual lists."""

import re

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gen_functionalization.analysis import analyze
from gen_functionalization.diagnostics import Diagnostics
from gen_functionalization.reader import read_inputs
from harness.command import ROOT
from harness.faults import calls, impurities
from harness.releases import pinned_torch_only
from harness.tensors import difference


@pinned_torch_only
def test_the_manual_lists_the_operators_that_only_we_define():
    plan = analyze(read_inputs([], Diagnostics(), aten=True), Diagnostics())
    declared = {operator.name for operator in plan.operators}
    ours = {name.base for name in plan.variants if name not in declared}
    section = (ROOT / "docs" / "rules.md").read_text("utf-8").split("only we define")[1]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert ours == set(re.findall(r"`(\w+)`", " ".join(first_cells)))


def batch_norm_inputs():
    torch.manual_seed(0)
    return [torch.rand(4, 3, 2, 2), *torch.rand(4, 3).unbind()]


def test_vendors_batch_norms_become_pytorchs_own(under):
    """The functional forms also have CPU kernels, so native_batch_norm can judge them."""

    def training(op):
        return lambda *tensors: op(*tensors, True, 0.25, 1e-2)[:3]

    def on_new_inputs(fn):
        inputs = [tensor.clone() for tensor in batch_norm_inputs()]
        return fn(*inputs), inputs

    def work(functionalize):
        want, found = on_new_inputs(training(torch.native_batch_norm)), []
        for op in torch.cudnn_batch_norm, torch.miopen_batch_norm:
            graph, _ = on_new_inputs(make_fx(functionalize(training(op))))
            norms = [str(n.target) for n in calls(graph) if "norm" in str(n.target)]
            wrong = difference(on_new_inputs(graph), want)
            found.append((norms, len(impurities(graph, "mutations")), wrong))
        return found

    assert under(work) == [
        (["aten._batch_norm_with_update_functional.default"], 0, None),
        (["aten._native_batch_norm_legit_functional.default"], 0, None),
    ]


def test_the_helper_of_cummax_becomes_cummax(under):
    def program(x):
        values, indices = torch.empty(3), torch.empty(3, dtype=torch.long)
        torch._cummax_helper(x, values, indices, 0)
        return values, indices

    def work(functionalize):
        x = torch.tensor([2.0, 1.0, 3.0])
        graph = make_fx(functionalize(program))(x)
        return "aten.cummax.default" in graph.code, [t.tolist() for t in graph(x)]

    assert under(work) == (True, [[2, 2, 3], [0, 0, 2]])

"""The compiler, export and the lazy backend, with the aten library loaded."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from harness.custom_stacks import compiled, start_lazy, targets_in
from harness.faults import impurities
from harness.isolation import isolated
from harness.models import MODELS, AsModule
from harness.tensors import describe, difference

pytestmark = pytest.mark.slow


def faults_of(stack, makers):
    """How `stack(fn, inputs)` differs from eager, in outputs and in inputs afterwards."""
    found = {}
    for name, make in makers.items():
        (fn, inputs), (_, wanted_inputs) = make(), make()
        try:
            got = stack(fn, inputs), inputs
        except Exception as error:
            found[name] = describe(error)
            continue
        found[name] = difference(
            got, (fn(*wanted_inputs), wanted_inputs), tolerance=1e-4
        )
    return {name: fault for name, fault in found.items() if fault}


@pytest.mark.parametrize(
    ("remove", "tracing_mode"),
    [("mutations", "real"), ("mutations_and_views", "symbolic")],
)
def test_models_trace_to_pure_graphs(loaded, remove, tracing_mode):
    def trace(fn, inputs):
        examples = torch.utils._pytree.tree_map(torch.clone, inputs)
        functional = torch.func.functionalize(fn, remove=remove)
        graph = make_fx(functional, tracing_mode=tracing_mode)(*examples)
        assert impurities(graph, remove) == []
        return graph(*inputs)

    assert loaded(lambda: faults_of(trace, MODELS)) == {}


# Inductor and dynamic shapes are slow, so they get the model that writes most.
@pytest.mark.parametrize(
    ("backend", "dynamic", "names"),
    [("aot_eager", False, MODELS), ("inductor", True, ["adam_step"])],
)
def test_models_compile(loaded, backend, dynamic, names):
    def stack(fn, inputs):
        return compiled(backend, dynamic, fn, inputs)

    assert loaded(lambda: faults_of(stack, {n: MODELS[n] for n in names})) == {}


def test_models_export(loaded):
    def stack(fn, inputs):
        examples = torch.utils._pytree.tree_map(torch.clone, inputs)
        program = torch.export.export(AsModule(fn), examples).run_decompositions()
        return program.module()(*inputs)

    assert loaded(lambda: faults_of(stack, MODELS)) == {}


def test_export_keeps_the_composites_that_it_keeps_without_the_library(loaded):
    def fn(x):
        y = F.layer_norm(F.linear(x, x), (4,))
        y[0].add_(1)
        return F.pad(y.matmul(x)[None], (1, 1), mode="circular")

    def kept():
        program = torch.export.export(AsModule(fn), (torch.ones(4, 4),))
        return list(map(str, targets_in(program.run_decompositions({}).graph_module)))

    with_library = loaded(kept)
    assert with_library == isolated(kept)
    assert {"aten.linear.default", "aten.matmul.default"} <= set(with_library)


def aliasing_outputs(x):
    x.mul_(2)
    return x[1:], x.t()[0]


def written_after_the_view(x):
    row = x[1]
    x.add_(x.t().contiguous().t())
    return row


def retyped_output(x):
    return torch.view_as_complex(x.clone().view(-1, 2)).conj(), x.view(torch.int32)[0]


def through_windows(x):
    x.unfold(1, 1, 2).neg_()
    x[:, :1].expand(-1, 3).fill_(3)
    return x.as_strided((2,), (1,)) + x[1].as_strided((2,), (2,))


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_of_inputs_compile(loaded, dynamic):
    def stack(fn, inputs):
        return compiled("aot_eager", dynamic, fn, inputs)

    layouts = {"offset": lambda x: x[1:], "columns": lambda x: x[:, :4]}
    makers = {
        f"{fn.__name__} {name}": lambda fn=fn, layout=layout: (
            fn,
            (layout(torch.arange(24.0).view(4, 6).clone()),),
        )
        for fn in (
            aliasing_outputs,
            written_after_the_view,
            retyped_output,
            through_windows,
        )
        for name, layout in layouts.items()
    }
    assert loaded(lambda: faults_of(stack, makers)) == {}


def test_a_backends_own_kernel_for_a_composite_is_used(loaded):
    def run():
        library = torch.library.Library("aten", "IMPL")
        library.impl("square", lambda x: x * 0 + 7, "CPU")
        return torch.func.functionalize(torch.square)(torch.ones(2)).tolist()

    assert loaded(run) == [7, 7]


def test_lazy_views_have_eagers_strides_and_values(loaded):
    def fn(x):
        turned, window = x.t(), x.unfold(1, 1, 2)
        turned[1].mul_(2)
        turned.reshape(-1).zero_()
        window.neg_()
        views = [turned, window, x[1:, ::2], x.clone().t_(), x[None].expand(2, -1, -1)]
        layouts = [(v.stride(), v.storage_offset(), v.numel()) for v in views]
        return layouts, [v.cpu().tolist() for v in views]

    def on_lazy():
        start_lazy()
        return fn(torch.arange(12.0).view(3, 4).to("lazy"))

    assert loaded(on_lazy) == fn(torch.arange(12.0).view(3, 4))

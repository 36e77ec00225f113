"""Training, views and custom operators on an XLA device, beside eager on the CPU.

XLA's threads do not survive a fork, so the device is used in children only.
"""

import functools
import re

import pytest
import torch
import torch_xla
from torch_xla.debug import metrics

from gen_functionalization import Config, generate
from harness.command import ROOT, python
from harness.isolation import isolated
from harness.models import ConvNet
from harness.tensors import difference


@pytest.fixture(params=["mutations", "mutations_and_views", "cpp"])
def on_xla(request, aten_module):
    """Calls `work(wrap)` in a child, where `wrap(fn)` is `fn` under our kernels."""
    is_cpp = request.param == "cpp"
    library = is_cpp and request.getfixturevalue("aten_library")

    def child(work):
        if is_cpp:
            torch.ops.load_library(library)
            return work(unchanged)
        return work(functools.partial(aten_module.functionalize, remove=request.param))

    return lambda work: isolated(lambda: child(work))


def unchanged(fn):
    return fn


def train(device, wrap):
    """The weights and buffers after three steps, and how many buffers XLA reused in the last."""
    torch.manual_seed(0)
    model = ConvNet().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    @wrap
    def step(images, labels):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    for size in 4, 4, 5:  # the count is taken when a graph is compiled
        batch = torch.randn(size, 3, 8, 8), torch.randint(5, (size,))
        metrics.clear_all()
        # The engine was started before the device was there, and has no thread for it.
        with torch.autograd.set_multithreading_enabled(False):
            step(*(tensor.to(device) for tensor in batch))
        if device == "xla":
            torch_xla.sync()
    reused = metrics.metric_data("InputOutputAliasCount")
    weights, buffers = model.parameters(), model.buffers()
    weights, buffers = ([t.detach().cpu() for t in each] for each in (weights, buffers))
    return weights, buffers, reused and reused[1]


@functools.cache
def trained_by_stock():
    def work():
        _, buffers, reused = train("xla", unchanged)
        return [buffer.numpy() for buffer in buffers], reused

    return isolated(work)


def test_training_gives_eagers_weights_and_reuses_buffers(on_xla):
    """XLA's batch norm keeps another running variance than eager's, with stock too."""
    stocks_buffers, reused_by_stock = trained_by_stock()

    def work(wrap):
        *got, reused = train("xla", wrap)
        want = [train("cpu", unchanged)[0], [*map(torch.from_numpy, stocks_buffers)]]
        return difference(got, want, tolerance=1e-4), reused

    fault, reused = on_xla(work)
    print(f"XLA reuses {reused:g} buffers, and {reused_by_stock:g} with stock")
    assert fault is None
    assert reused >= reused_by_stock > 0


def fill_through_unfold(x):
    x[1:].unfold(2, 2, 3).fill_(-1)
    return x.unfold(0, 1, 1) * 2


def fill_through_overlapping_windows(x):
    x.view(-1)[3:].unfold(0, 3, 2)[1:3].fill_(-1)


def add_through_as_strided(x):
    x.as_strided((2, 3), (1, 7), 4).add_(100)


def write_through_diagonals(x):
    x.diagonal(1, 0, 1).neg_()
    x.diagonal(-1, 2, 0).mul_(2)
    return x.diagonal(0, 1, 0) + 1


def write_through_a_transpose(x):
    x.transpose(0, 2)[1].neg_()


def differences(wrap, program, views=(...,)):
    def results(device, fn):
        base = torch.arange(30.0).view(2, 3, 5).to(device)
        result = fn(*(base[view] for view in views))
        return base.cpu(), result if result is None else result.cpu()

    return difference(results("xla", wrap(program)), results("cpu", program))


def test_writes_through_views(on_xla):
    programs = [
        fill_through_unfold,
        fill_through_overlapping_windows,
        add_through_as_strided,
        write_through_diagonals,
        write_through_a_transpose,
    ]
    found = on_xla(lambda wrap: {p.__name__: differences(wrap, p) for p in programs})
    assert not any(found.values()), found


def test_inputs_that_alias(on_xla):
    def program(whole, row):
        column = whole[..., 0]
        before = column.clone()
        row.add_(1)
        after = column.clone()
        column.mul_(2)
        return before + after + row[:, 0]

    assert on_xla(lambda wrap: differences(wrap, program, (..., 1))) is None


def test_register_serves_a_custom_operator(tmp_path, monkeypatch):
    schemas = [
        "scale_(Tensor(a!) x, float factor) -> Tensor(a!)",
        "fill(Tensor! out, Tensor x) -> ()",
    ]
    file = tmp_path / "ops.yaml"
    file.write_text("".join(f"- func: on_xla::{schema}\n" for schema in schemas))
    generate(Config(yaml=[file], output=tmp_path, name="OnXla", lang=["python"]))
    monkeypatch.syspath_prepend(tmp_path)

    def program(x):
        torch.ops.on_xla.fill(x[0], torch.ops.on_xla.scale_(x[1], 3.0))
        return x + 1

    def work():
        library = torch.library.Library("on_xla", "DEF")
        kernels = torch.Tensor.mul_, lambda out, x: (out.copy_(x + 1), None)[1]
        for schema, kernel in zip(schemas, kernels, strict=True):
            library.impl(library.define(schema), kernel, "CompositeExplicitAutograd")
        with pytest.raises(RuntimeError, match="alias annotations"):
            differences(unchanged, program)
        __import__("OnXla").register()
        return differences(unchanged, program)

    assert isolated(work) is None


def test_the_manuals_examples(tmp_path):
    page = (ROOT / "docs" / "xla.md").read_text("utf-8")
    (script,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    python("-c", script, cwd=tmp_path)

"""`reinplace` with `libraries=`: derived variants become the author's own operators."""

import copy
import importlib
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gen_functionalization import Config, generate
from harness.implementations import MODES
from harness.reinplacing import assert_same, calls, copies_in, ramp

KERNELS = {
    "put(Tensor! rows, Tensor x) -> ()": lambda rows, x: (rows.add_(x), None)[1],
    "step_(Tensor(a!) x, Tensor y) -> (Tensor(a!), Tensor)": lambda x, y: (
        x.sub_(y),
        y * 2,
    ),
    "mix(Tensor! a, Tensor!? b=None) -> Tensor": lambda a, b=None: a.neg_().sum(),
    "bump(Tensor(a!)[] all) -> ()": lambda every: (torch._foreach_add_(every, 1), None)[
        1
    ],
    "flip_(Tensor(a!) self) -> Tensor(a!)": lambda x: x.neg_(),
    "flip(Tensor self) -> Tensor": lambda x: x.neg(),
    "column(int index, Tensor(a) x) -> Tensor(a)": lambda index, x: x[:, index],
    "halves(Tensor(a -> *) x) -> Tensor(a)[]": lambda x: list(x.chunk(2)),
}
ops = torch.ops.reinplaced


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    definitions = torch.library.Library("reinplaced", "FRAGMENT")
    for schema, kernel in KERNELS.items():
        definitions.impl(
            definitions.define(schema), kernel, "CompositeExplicitAutograd"
        )
    folder = tmp_path_factory.mktemp("reinplaced")
    (folder / "ops.yaml").write_text(
        "".join(f"- func: reinplaced::{s}\n" for s in KERNELS)
    )
    generate(
        Config(
            yaml=[folder / "ops.yaml"],
            output=folder,
            name="Reinplaced",
            lang=["python"],
        )
    )
    sys.path.append(str(folder))
    yield importlib.import_module("Reinplaced")
    sys.path.remove(str(folder))


PROGRAMS = {
    "put": lambda x, y: ops.put(x[1], y[0]),
    "step_": lambda x, y: ops.step_(x, y)[1],
    "mix": lambda x, y: ops.mix(x) + ops.mix(x, y),
    "bump": lambda x, y: ops.bump([x, y]),
    "flip_": lambda x, y: ops.flip_(x[:2]).sum(),
    "column": lambda x, y: ops.column(1, x).add_(1).sum(),
    "halves": lambda x, y: ops.halves(x)[1].mul_(2).sum(),
}


def traced(aten_module, library, function, remove, inputs):
    pure = aten_module.functionalize(function, remove=remove, libraries=[library])
    return make_fx(pure)(*copy.deepcopy(inputs))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("remove", MODES)
def test_own_operator_comes_back(aten_module, library, remove, name):
    inputs = ramp(4, 3), ramp(4, 3)
    graph = traced(aten_module, library, PROGRAMS[name], remove, inputs)
    result = aten_module.reinplace(graph, libraries=[library])
    assert calls(result)[name]
    assert not copies_in(result)
    assert not calls(result)["copy_"]
    assert_same(result, PROGRAMS[name], inputs)


@pytest.mark.parametrize("name", PROGRAMS)
def test_right_without_the_library(aten_module, library, remove, name):
    inputs = ramp(4, 3), ramp(4, 3)
    graph = traced(aten_module, library, PROGRAMS[name], remove, inputs)
    assert_same(aten_module.reinplace(graph), PROGRAMS[name], inputs)


def test_strided_target_in_a_large_base(aten_module, library, remove):
    def function(x, y):
        ops.put(x[1, :, 2], y)

    inputs = ramp(2, 3, 4), ramp(3)
    result = aten_module.reinplace(
        traced(aten_module, library, function, remove, inputs), libraries=[library]
    )
    assert not copies_in(result)
    assert_same(result, function, inputs)

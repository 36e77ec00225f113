"""`reinplace` with `libraries=`: derived variants become the author's own operators."""

import copy
import importlib
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gen_functionalization import Config, generate
from harness.implementations import MODES
from harness.models import AsModule
from harness.reinplacing import assert_same, calls, copies_in, ramp, reasons
from harness.releases import skip_before
from harness.stateful_steps import over_aot_autograd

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
    text = "".join(f"- func: reinplaced::{schema}\n" for schema in KERNELS)
    yield from generated(tmp_path_factory, "Reinplaced", text)


def generated(tmp_path_factory, name, text):
    folder = tmp_path_factory.mktemp(name)
    (folder / "ops.yaml").write_text(text)
    generate(
        Config(yaml=[folder / "ops.yaml"], output=folder, name=name, lang=["python"])
    )
    sys.path.append(str(folder))
    yield importlib.import_module(name)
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


def test_says_which_library_is_missing(aten_module, library, remove):
    graph = traced(
        aten_module, library, PROGRAMS["put"], remove, (ramp(4, 3), ramp(4, 3))
    )
    assert "`libraries`" in reasons(aten_module.reinplace(graph))["put_functional"]


def test_only_the_target_that_is_still_needed_is_copied(aten_module, library, remove):
    def function(x, y):
        ops.bump([x, new := y.clone()])
        return new

    inputs = ramp(4, 3), ramp(4, 3)
    graph = traced(aten_module, library, function, remove, inputs)
    result = aten_module.reinplace(graph, libraries=[library])
    assert copies_in(result) == ["clone"]
    assert_same(result, function, inputs)


def double(x, out=None):
    return torch.mul(x, 2, out=out)


def like_double(x, out=None):
    return torch.empty_like(x) if out is None else out


TAGGED = {
    "inplace": (
        "scale_(Tensor(a!) x, float by) -> Tensor(a!)",
        lambda x, by: x.mul_(by),
    ),
    "out": ("double_to(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", double),
}
OPTIONAL = {
    "declared(Tensor x, Tensor(a!)? out=None) -> Tensor(a!)": "",
    "by_rule(Tensor x, Tensor(a!)? out=None) -> Tensor": "  functionalize: {returns: [out]}\n",
    "undeclared(Tensor x, Tensor(a!)? out=None) -> Tensor": "",
}
outs = torch.ops.reinplaced_outs


@pytest.fixture(scope="module")
def out_library(tmp_path_factory):
    definitions = torch.library.Library("reinplaced_outs", "FRAGMENT")
    lines = []
    for tag, (schema, kernel) in TAGGED.items():
        name = definitions.define(
            schema, tags=[getattr(torch.Tag, tag)] if hasattr(torch.Tag, tag) else []
        )
        definitions.impl(name, kernel, "CompositeExplicitAutograd")
        lines.append(f"- func: reinplaced_outs::{schema}\n")
    for schema, rule in OPTIONAL.items():
        name = definitions.define(schema)
        definitions.impl(name, double, "CPU")
        definitions.impl(name, like_double, "Meta")
        lines.append(f"- func: reinplaced_outs::{schema}\n{rule}")
    yield from generated(tmp_path_factory, "ReinplacedOuts", "".join(lines))


WRITES = {
    "scale_": lambda x, y: outs.scale_(x, 2.0).sum(),
    "scale_ of a part": lambda x, y: outs.scale_(x[1], 2.0) + y[0],
    "double_to": lambda x, y: outs.double_to(y, out=x).sum(),
    "double_to a part": lambda x, y: outs.double_to(y[0], out=x[1]).sum(),
    "double_to a view": lambda x, y: outs.double_to(
        y[0, None], out=x[1].view(1, 3)
    ).sum(),
    "double_to a new tensor": lambda x, y: outs.double_to(y, out=torch.empty_like(y))
    + x,
    "undeclared": lambda x, y: outs.undeclared(y[0], x[1]).sum(),
    "undeclared with no out": lambda x, y: outs.undeclared(y) + x,
}
WITH_LIBRARY = {
    "declared": lambda x, y: outs.declared(y[0], x[1]).sum(),
    "declared with no out": lambda x, y: outs.declared(y) + x,
    "by_rule": lambda x, y: outs.by_rule(y[0], x[1]).add_(1).sum(),
    "by_rule with no out": lambda x, y: outs.by_rule(y) + x,
}


def assert_restored(result, name):
    assert calls(result)[name.split()[0]] == 1
    assert not copies_in(result)
    assert not calls(result)["copy_"]


# AOTAutograd objects to a kernel that returns an argument without saying so.
@pytest.mark.parametrize("name", [name for name in WRITES if name != "undeclared"])
@pytest.mark.usefixtures("out_library")
def test_tagged_and_optional_outs_under_a_compiler(aten_module, name):
    def compiler(graph):
        assert_restored(result := aten_module.reinplace(graph), name)
        return result

    skip_before("2.13", "no tags for in-place and out operators")
    compiled = over_aot_autograd(WRITES[name], compiler)
    assert_same(compiled, WRITES[name], (ramp(4, 3), -ramp(4, 3)))


@pytest.mark.parametrize("name", WRITES | WITH_LIBRARY)
def test_tagged_and_optional_outs_with_their_library(aten_module, out_library, name):
    function, inputs = (WRITES | WITH_LIBRARY)[name], (ramp(4, 3), -ramp(4, 3))
    graph = traced(aten_module, out_library, function, "mutations", inputs)
    result = aten_module.reinplace(graph, libraries=[out_library])
    assert_restored(result, name)
    assert_same(result, function, inputs)


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.usefixtures("out_library")
def test_tagged_and_optional_outs_in_an_export(aten_module, name):
    skip_before("2.13", "no tags for in-place and out operators")
    inputs = ramp(4, 3), -ramp(4, 3)
    program = aten_module.export(AsModule(WRITES[name]), copy.deepcopy(inputs))
    assert_restored(result := aten_module.reinplace(program), name)
    assert_same(result.module(), WRITES[name], inputs)

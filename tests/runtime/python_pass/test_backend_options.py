"""`decompositions=`, `add_back_views` and the `*_copy` functions."""

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from harness import random_programs
from harness.faults import calls, impurities
from harness.models import MODELS
from harness.tensors import difference

aten = torch.ops.aten


def names(graph):
    return {node.target._schema.name[6:] for node in calls(graph)}


def dense(x, weight, bias):
    return torch.addmm(bias, x, weight).addmm_(x, weight)


def batch_norm(x, weight, bias):
    return F.batch_norm(x, weight[0], weight[1], bias, training=True)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, [3], weight[0], bias)


def operands():
    torch.manual_seed(0)
    return torch.randn(4, 3), torch.rand(3, 3), torch.randn(3)


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (dense, aten.addmm),
        (batch_norm, aten.native_batch_norm),
        (layer_norm, aten.native_layer_norm),
    ],
)
def test_decomposition_is_functionalized(functionalize, remove, program, op):
    functional = functionalize(program, decompositions=get_decompositions([op]))
    graph = make_fx(functional)(*operands())
    assert not impurities(graph, remove)
    assert not any(program.__name__ in name or name == "addmm" for name in names(graph))
    got, want = operands(), operands()
    assert difference((graph(*got), got), (program(*want), want)) is None


@pytest.mark.parametrize("name", MODELS)
def test_whole_core_table(functionalize, remove, name):
    (fn, got), want = MODELS[name](), MODELS[name]().inputs
    functional = functionalize(fn, decompositions=core_aten_decompositions())
    assert difference((functional(*got), got), (fn(*want), want)) is None
    assert not impurities(make_fx(functional)(*got), remove)


def test_decomposition_may_decline(functionalize):
    def only_unscaled(bias, a, b, beta=1, alpha=1):
        return (a @ b).add_(bias) if alpha == 1 else NotImplemented

    def graph(alpha):
        def program(x, weight, bias):
            return torch.addmm(bias, x, weight, alpha=alpha)

        table = {aten.addmm.default: only_unscaled}
        return make_fx(functionalize(program, decompositions=table))(*operands())

    assert names(graph(1)) == {"mm", "add"}
    assert names(graph(2)) == {"addmm"}


def test_composite_can_be_a_key(functionalize):
    def by_hand(x, shape, weight=None, bias=None, eps=1e-5, cudnn=True):
        centred = x - x.mean(-1, keepdim=True)
        return (
            centred.div_(centred.square().mean(-1, True).add(eps).sqrt()) * weight
            + bias
        )

    functional = functionalize(layer_norm, decompositions={aten.layer_norm: by_hand})
    assert "native_layer_norm" not in names(make_fx(functional)(*operands()))
    torch.testing.assert_close(functional(*operands()), layer_norm(*operands()))
    assert "native_layer_norm" in names(make_fx(layer_norm)(*operands()))


def test_decomposition_cannot_make_an_alias(functionalize):
    x = torch.ones(2)
    table = {aten.mul.Tensor: lambda a, b: a}
    functionalize(lambda x: (x * 1).zero_(), decompositions=table)(x)
    assert x.tolist() == [1, 1]


@pytest.fixture
def with_views(aten_module):
    def wrap(fn, remove=None):
        copying = aten_module.functionalize(fn, remove="mutations_and_views")
        return aten_module.add_back_views(copying)

    return wrap


def test_views_come_back(with_views):
    def program(x):
        y = x.t().sin()
        y.split(2)[0][1].neg_()
        return y

    graph = make_fx(with_views(program))(torch.ones(3, 3))
    assert {"t", "split", "select"} <= names(graph)
    assert not any(name.endswith("_copy") for name in names(graph))


@pytest.mark.parametrize("is_traced", [False, True])
def test_copy_of_an_input_survives_the_write_back(aten_module, is_traced):
    def program(x):
        old = aten.select_copy(x, 0, 0)
        x.copy_(aten.t_copy(x))
        return old

    fn = aten_module.add_back_views(program)
    fn = make_fx(fn)(torch.ones(2, 2)) if is_traced else fn
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert fn(x).tolist() == [1, 2]
    assert x.tolist() == [[1, 3], [2, 4]]


def test_results_do_not_show_the_strides_of_views(aten_module):
    def program(x):
        torch.manual_seed(0)
        product = aten.t_copy(x) * 2
        window = aten.as_strided_copy(product, [2], [1])
        return torch.rand_like(aten.t_copy(x)), product.view(-1), window

    x = torch.rand(3, 4)
    torch.testing.assert_close(aten_module.add_back_views(program)(x), program(x))


def test_random_programs_keep_their_results(with_views):
    modes = ["mutations_and_views"]
    features = random_programs.FEATURES
    assert random_programs.failures(with_views, range(120), features, [], modes) == []


def grid():
    return torch.arange(24.0).view(2, 3, 4).transpose(0, 1)


def complex_grid():
    return torch.complex(grid(), grid() + 1)


COPIES = {
    "_conj_copy": lambda: [complex_grid()],
    "_neg_view_copy": lambda: [grid()],
    "_reshape_alias_copy": lambda: [grid(), [24], [1]],
    "_test_autograd_multiple_dispatch_view_copy": lambda: [torch.ones(2, 2)],
    "alias_copy": lambda: [grid()],
    "as_strided_copy": lambda: [grid(), [2, 2], [3, 1], 1],
    "ccol_indices_copy": lambda: [torch.eye(3).to_sparse_csc()],
    "col_indices_copy": lambda: [torch.eye(3).to_sparse_csr()],
    "crow_indices_copy": lambda: [torch.eye(3).to_sparse_csr()],
    "detach_copy": lambda: [grid()],
    "diagonal_copy": lambda: [grid()],
    "expand_copy": lambda: [grid(), [2, 3, 2, 4]],
    "lift_fresh_copy": lambda: [grid()],
    "permute_copy": lambda: [grid(), [2, 0, 1]],
    "row_indices_copy": lambda: [torch.eye(3).to_sparse_csc()],
    "select_copy.int": lambda: [grid(), 1, -1],
    "slice_copy.Tensor": lambda: [grid(), 2, 1],
    "split_copy.Tensor": lambda: [grid(), 2],
    "split_with_sizes_copy": lambda: [grid(), [1, 3], 2],
    "squeeze_copy": lambda: [grid()[:1]],
    "squeeze_copy.dim": lambda: [grid()[:1], 0],
    "squeeze_copy.dims": lambda: [grid()[:1, :1], [0, 1]],
    "t_copy": lambda: [grid()[0]],
    "transpose_copy.int": lambda: [grid(), 0, 2],
    "unbind_copy.int": lambda: [grid()],
    "unfold_copy": lambda: [grid(), 2, 2, 1],
    "unsqueeze_copy": lambda: [grid(), 1],
    "view_as_complex_copy": lambda: [grid()[..., :2]],
    "view_as_real_copy": lambda: [complex_grid()],
    "view_copy": lambda: [grid(), [-1]],
    "view_copy.dtype": lambda: [grid(), torch.int16],
}


@pytest.mark.parametrize("name", COPIES)
def test_copy_function_matches_pytorchs(aten_module, name):
    base, _, overload = name.partition(".")
    arguments = COPIES[name]()
    got = getattr(aten_module, name.replace(".", "_"))(*arguments)
    want = getattr(getattr(aten, base), overload or "default")(*arguments)
    torch.testing.assert_close(got, want, check_stride=True)


@pytest.mark.parametrize("view", ["_indices", "_values", "indices", "values"])
def test_copy_function_that_pytorch_cannot_run(aten_module, view):
    sparse = torch.eye(3).to_sparse()
    got, alias = getattr(aten_module, f"{view}_copy")(sparse), getattr(sparse, view)()
    assert torch.equal(got, alias)
    assert got.data_ptr() != alias.data_ptr()


def test_every_view_has_a_copy_function(aten_module):
    copies = [view.copy.name[6:] for view in aten_module.library.views.values()]
    assert all(callable(getattr(aten_module, n.replace(".", "_"))) for n in copies)
    assert set(COPIES) <= set(copies)


def test_copy_that_pytorch_lacks_is_defined(aten_module):
    base = torch.arange(6.0)
    with aten_module.register():
        got = aten.slice_inverse_copy(base[2:4], base, 0, 2, 4)
    assert got.tolist() == base.tolist()
    assert got.data_ptr() != base.data_ptr()


@pytest.mark.parametrize("view", [torch.t, lambda x: x[:, ::2], lambda x: x.t() * 2])
def test_a_custom_kernel_gets_eagers_strides_with_views_added_back(aten_module, view):
    with torch.library._scoped_library("added_back", "DEF") as library:
        library.define("strides(Tensor x) -> Tensor")
        library.impl("strides", lambda x: torch.tensor(x.stride()), "CPU")
        pure = aten_module.functionalize(
            lambda x: torch.ops.added_back.strides(view(x)),
            remove="mutations_and_views",
        )
        x = torch.ones(2, 3)
        assert tuple(aten_module.add_back_views(pure)(x)) == view(x).stride()

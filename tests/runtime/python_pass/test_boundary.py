"""What crosses the edge of the pass: inputs, outputs, captures, escapes and errors."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _python_dispatch

from harness.tensors import difference


def matrix():
    return (torch.arange(6.0).view(2, 3).clone(),)


def test_pytrees_in_and_out(agrees):
    def program(tree, scale):
        tree["a"][0].mul_(scale)
        return {"sum": tree["a"][0] + tree["b"], "rest": (None, 3, "text")}

    agrees(program, lambda: ({"a": [torch.ones(2)], "b": torch.ones(2)}, 3))


def test_changes_to_containers_reach_the_caller(agrees):
    def program(cache, log):
        cache["keys"].append(cache["keys"][0] * 2)
        cache["count"] = cache["count"] + 1
        log.append(len(cache))

    agrees(program, lambda: ({"keys": [torch.ones(2)], "count": torch.zeros(())}, []))


def test_containers_and_sizes_keep_their_identity(functionalize):
    items = [torch.ones(2)]
    assert functionalize(lambda items: items)(items) is items
    assert functionalize(lambda x: (x.shape, x + 1))(items[0])[0].numel() == 2


def test_changes_to_containers_under_a_transform(agrees):
    def around(fn):
        def outer(x):
            cache = {"keys": [x]}
            fn(cache)
            return cache

        return torch.vmap(outer)

    agrees(lambda cache: cache["keys"].append(cache["keys"][0] * 2), matrix, around)


def test_input_that_is_also_captured(functionalize):
    (x,) = matrix()
    optimizer = torch.optim.SGD([x], lr=1)

    def program(parameter):
        parameter.t_()
        parameter.grad, parameter.tag = torch.ones(3, 2), "seen"
        optimizer.step()
        return x.shape, x.tolist()

    assert functionalize(program)(x) == ((3, 2), [[-1, 2], [0, 3], [1, 4]])
    assert (x.tag, x.grad.sum()) == ("seen", 6)


def test_modules_made_inside_come_out_ordinary(functionalize):
    module = functionalize(lambda: nn.Linear(2, 2))()
    assert [type(p) for p in module.parameters()] == [nn.Parameter] * 2
    lazy = nn.LazyLinear(2)
    torch.testing.assert_close(functionalize(lazy)(*matrix()), lazy(*matrix()))


def test_stored_input_is_a_plain_alias(functionalize):
    kept, (x,) = [], matrix()
    functionalize(kept.append)(x)
    assert (type(kept[0]), kept[0].data_ptr()) == (torch.Tensor, x.data_ptr())


def test_conjugate_inputs_that_overlap(agrees):
    def inputs():
        base = torch.randn(4, dtype=torch.complex64).conj()
        return base[:3], base[1:]

    agrees(lambda a, b: (b.add_(1j), a + 0), inputs)


def test_storages_on_one_array(agrees, functionalize):
    def inputs():
        array = numpy.zeros(3)
        return torch.from_numpy(array), torch.from_numpy(array[1:])

    def program(a, b):
        return a.add_(1).sum() + b

    agrees(program, inputs)
    with pytest.raises(NotImplementedError, match="shares memory"):
        make_fx(functionalize(program))(*inputs())


def test_outputs_alias_as_in_eager(functionalize):
    def program(x):
        y = x.add_(1).t() * 2
        return x, x[1], y, y[0]

    (x,) = matrix()
    itself, row, y, y_row = functionalize(program)(x)
    assert itself is x
    assert y.stride() == (1, 3)
    row.zero_()
    y_row.zero_()
    assert x.tolist() == [[1, 2, 3], [0, 0, 0]]
    assert y.tolist() == [[0, 0], [4, 10], [6, 12]]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.t(),
        lambda x: x.view(6).unfold(0, 5, 1),
        lambda x: x[:, :1].expand(2, 3),
        lambda x: x.view(1, 3, 2, 1).permute(0, 2, 3, 1),
    ],
    ids=["transposed", "equal_strides", "broadcast", "channels_last"],
)
def test_results_have_eagers_strides(agrees, view):
    def program(x):
        results = view(x).clone(), view(x) + 1, torch.cat([view(x)] * 2), view(x).sum(0)
        return [result.flatten()._is_view() for result in results]

    agrees(program, matrix)


def test_assigning_a_number_to_repeated_elements(agrees, functionalize):
    def assign(view):
        view[:2] = 7

    agrees(lambda x: assign(x.view(6).unfold(0, 3, 1)), matrix)
    agrees(lambda x: x.fill_(x[0, 1]), matrix)
    agrees(lambda x: (view := x.expand(2, 2, 3)).copy_(view) + 0, matrix)
    if torch.__version__ >= "2.15":  # it fills, where earlier releases copy
        agrees(lambda x: assign(x.expand(2, 2, 3)), matrix)
        return
    with pytest.raises(RuntimeError, match="more than one element"):
        functionalize(lambda x: assign(x.expand(2, 2, 3)))(*matrix())


def test_unwritten_input_keeps_its_version(functionalize):
    x, y = torch.ones(2), torch.ones(2)
    functionalize(lambda x, y: x.add_(y))(x, y)
    assert (x._version, y._version) == (1, 0)


METADATA_CHANGES = {
    "transpose": lambda t: t.t_().add_(torch.arange(2.0)),
    "grow": lambda t: t.resize_(8)[5:].fill_(9),
    "shrink": lambda t: t.resize_(2).neg_(),
    "set": lambda t: t.set_(t.detach() * 2).add_(1),
    "set_storage": lambda t: t.set_(t.untyped_storage(), 1, (2,), (2,)).neg_(),
    "assign_data": lambda t: setattr(t, "data", t.data[0] * 5),
    "assign_dtype": lambda t: setattr(t, "data", t.data.double() + 1),
    "write_data": lambda t: t.data[1].mul_(2),
}


@pytest.mark.parametrize("kind", ["input", "parameter", "intermediate"])
@pytest.mark.parametrize("change", METADATA_CHANGES.values(), ids=METADATA_CHANGES)
def test_metadata_changes(agrees, change, kind):
    def program(x):
        t = x + 0 if kind == "intermediate" else x
        old_row = t[0]
        change(t)
        return t + 0, old_row + 0, t.shape, t.stride()

    def inputs():
        (x,) = matrix()
        return (nn.Parameter(x, requires_grad=False) if kind == "parameter" else x,)

    agrees(program, inputs)


def test_training_step_with_a_real_optimizer(functionalize):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(4, 8, bias=False),
            nn.BatchNorm1d(8),
            nn.ReLU(True),
            nn.Linear(8, 1),
        )
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return loss.detach()

        losses = [wrap(step)(torch.randn(5, 4)) for _ in range(3)]
        gradients = [parameter.grad for parameter in model.parameters()]
        return (
            losses,
            gradients,
            dict(model.state_dict()),
            optimizer.state_dict()["state"],
        )

    got = train(functionalize)
    assert difference(got, train(lambda fn: fn)) is None
    assert type(got[3][0]["exp_avg"]) is torch.Tensor


def test_packed_sequences_read_their_lengths(agrees):
    rnn = nn.LSTM(3, 2)

    def program(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(rnn(packed)[0])

    agrees(program, lambda: (torch.randn(4, 2, 3), torch.tensor([2, 4])))


@pytest.mark.parametrize("held_as", [torch.clone, torch.detach, nn.Parameter, torch.t])
def test_host_reads_see_current_values(agrees, held_as):
    def program(x):
        x[0].add_(10)
        copy.copy(x).data.add_(1)
        return (
            x.tolist(),
            x[0, 1].item(),
            x.numpy().tolist(),
            numpy.asarray(x).tolist(),
            f"{x[0, 0]:.1f} {x.detach()} {x.data!r}",
            copy.deepcopy(x).tolist(),
            torch.from_dlpack(x).tolist(),
            torch.tensor([x[0, 0], x[1, 1]]),
            torch.Tensor([x[0, 0]]),
            pickle.loads(pickle.dumps(x)).tolist(),
            x.tensor_split(x.argmax(1).sub_(1), 1),
        )

    agrees(program, lambda: (held_as(*matrix()).requires_grad_(False),))


def test_array_follows_the_tensor_and_refuses_writes(functionalize):
    def program(x):
        array = x.numpy()[0]
        x.add_(1)
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 5
        return array.tolist()

    assert functionalize(program)(*matrix()) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(
    "round_trip", [torch.from_dlpack, lambda x: torch.from_numpy(x.numpy())]
)
def test_tensor_on_lent_memory_follows_and_refuses_writes(functionalize, round_trip):
    def program(x):
        row = round_trip(x)[0]
        x.add_(1)
        seen = row.tolist()
        with pytest.raises(NotImplementedError, match="tensor that it came from"):
            row.zero_()
        return seen

    assert functionalize(program)(*matrix()) == [1, 2, 3]


def test_write_reaches_a_numpy_array(functionalize):
    array = numpy.zeros(2, dtype="float32")
    functionalize(lambda x: torch.from_numpy(array).add_(x))(torch.ones(2))
    assert array.tolist() == [1, 1]


@pytest.mark.parametrize("method", ["data_ptr", "apply_", "share_memory_"])
def test_raw_memory_is_refused(functionalize, method):
    arguments = [abs] if method == "apply_" else []
    with pytest.raises(NotImplementedError, match=method):
        functionalize(lambda x: getattr(x, method)(*arguments))(*matrix())


def test_export_of_a_raw_pointer_raises(functionalize):
    with pytest.raises(RuntimeError, match="data pointer"):
        functionalize(lambda x: torch.from_dlpack(torch.to_dlpack(x * 2)))(*matrix())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_escaped_tensors_stay_right(functionalize, requires_grad):
    kept = []

    def program(x):
        y = x * 2
        kept.extend([y, y[1]])
        y.add_(1)

    x = matrix()[0].requires_grad_(requires_grad)
    functionalize(program)(x)
    y, row = kept
    assert row.tolist() == [7, 9, 11]
    row.mul_(2)
    assert y.tolist() == [[1, 3, 5], [14, 18, 22]]
    assert functionalize(lambda: y[0].neg_() + row)().tolist() == [13, 15, 17]
    assert y[0].tolist() == [-1, -3, -5]
    if requires_grad:
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[-2] * 3, [4] * 3]


def dispatch_state():
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        repr(torch._C._dispatch_tls_local_include_set()),
        repr(torch._C._dispatch_tls_local_exclude_set()),
        torch._C._functorch.get_dynamic_layer_stack_depth(),
        _python_dispatch.is_in_torch_dispatch_mode(),
        [vars(cls).get("apply") for cls in torch.autograd.Function.__mro__],
    )


@pytest.mark.parametrize("around", [lambda fn: fn, torch.vmap], ids=["plain", "vmap"])
def test_an_error_leaves_eagers_state_and_nothing_else(functionalize, around):
    def program(x):
        x.add_(1)
        x.view(7)

    before, (x,) = dispatch_state(), matrix()
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        around(functionalize(program))(x)
    assert dispatch_state() == before
    assert x.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_threads_run_their_own_passes(functionalize):
    barrier, before = threading.Barrier(3), dispatch_state()

    def program(x):
        barrier.wait()
        x[0].add_(1)
        barrier.wait()
        return x.sum()

    inputs = [torch.full((2, 2), float(i)) for i in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert [s.item() for s in pool.map(functionalize(program), inputs)] == [
            2,
            6,
            10,
        ]
    assert dispatch_state() == before


def test_program_may_use_threads(agrees):
    def program(x):
        x.mul_(2)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda i: x[i].add_(i + 1), range(2)))
        return x + 0

    agrees(program, matrix)


def writes_a_row(x):
    y = torch.nn.functional.linear(x, x).t()
    y[0].add_(1)
    x.narrow(1, 0, 2).mul_(y)
    return y.reshape(-1)


def test_inference_mode_on_either_side(agrees):
    agrees(writes_a_row, matrix, around=torch.inference_mode())
    agrees(writes_a_row, torch.inference_mode()(matrix), around=torch.inference_mode())
    assert agrees(torch.inference_mode()(writes_a_row), matrix).is_inference()


def test_autocast_on_either_side(agrees):
    autocast = torch.autocast("cpu", torch.bfloat16)
    assert agrees(writes_a_row, matrix, around=autocast).dtype is torch.bfloat16
    assert agrees(autocast(writes_a_row), matrix).dtype is torch.bfloat16


def test_nested_with_itself_and_with_pytorchs(agrees, traces, functionalize):
    def stock(fn):
        return torch.func.functionalize(fn)

    def program(x):
        x[0].add_(1)
        return x.t() * 2

    for other in (functionalize, stock):
        agrees(other(program), matrix)
        agrees(program, matrix, around=other)
    traces(functionalize(program), matrix)


def test_nested_pass_grows_an_input(agrees, functionalize):
    grown = agrees(functionalize(lambda x: x.resize_(4, 4).fill_(7)), matrix)
    assert grown.tolist() == [[7] * 4] * 4


def test_aliased_inputs_of_a_nested_pass(agrees, functionalize):
    inner = functionalize(lambda a, b: a.add_(1).sum() + b)
    agrees(lambda x: inner(x[:, :2], x[:, 1:]), matrix)


def test_aliased_inputs_under_vmap_are_refused(functionalize):
    (x,) = matrix()
    with pytest.raises(NotImplementedError, match="shares memory"):
        torch.vmap(functionalize(lambda a, b: a.add_(1) + b))(x, x)


def test_dead_tensors_are_freed_without_the_collector(functionalize):
    class Recorder(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            values.append(weakref.ref(result))
            return result

    def program(x):
        for _ in range(20):
            x = x * 2
            x[0].add_(1)
        return sum(reference() is not None for reference in values)

    values = []
    gc.disable()
    try:
        with Recorder():
            assert functionalize(program)(*matrix()) <= 4
    finally:
        gc.enable()


def test_subclass_inputs(functionalize):
    class OnlyAType(torch.Tensor):
        pass

    class WithBehaviour(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return super().__torch_function__(*args, **kwargs)

    double = functionalize(lambda x: x.add_(1) * 2)
    assert double(torch.ones(1).as_subclass(OnlyAType)).tolist() == [4]
    with pytest.raises(NotImplementedError, match="WithBehaviour"):
        double(torch.ones(1).as_subclass(WithBehaviour))


def test_unknown_mutation_names_the_way_out(functionalize):
    library = torch.library.Library("boundary_test", "DEF")
    library.define("bump_(Tensor(a!) x) -> ()")
    library.impl("bump_", lambda x: None, "CPU")
    with pytest.raises(NotImplementedError, match=r"boundary_test::bump_.*libraries="):
        functionalize(torch.ops.boundary_test.bump_)(torch.ones(1))


def test_bad_options_are_named(aten_module):
    with pytest.raises(ValueError, match="mutations_and_views"):
        aten_module.functionalize(abs, remove="views")
    with pytest.raises(TypeError, match="libraries="):
        aten_module.functionalize(abs, libraries=[torch])
    with pytest.raises(TypeError, match="decompositions="):
        aten_module.functionalize(abs, decompositions={"addmm": abs})


def test_an_in_place_view_of_a_viewed_input_under_two_passes(aten_module, remove):
    def program(x):
        row = x.fill_(3)[0]
        x.unsqueeze_(-2)
        return row.add_(1)

    inner = aten_module.functionalize(program, remove=remove)
    got, want = torch.zeros(4, 4), torch.zeros(4, 4)
    assert torch.equal(aten_module.functionalize(inner)(got), program(want))
    assert torch.equal(got, want)


def test_an_in_place_view_of_an_input_with_a_history_under_two_passes(aten_module):
    def program(x):
        return x.t_().mul_(torch.arange(3.0)).sum()

    twice = aten_module.functionalize(aten_module.functionalize(program))
    leaf = torch.rand(3, 4, requires_grad=True)
    got, want = (torch.autograd.grad(f(leaf.clone()), leaf) for f in (twice, program))
    torch.testing.assert_close(got, want)

"""Choosing operators, undoing, and living with each pass."""

import functools
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F

from harness import strict_backend
from harness.backend_runs import LAZY
from harness.isolation import isolated
from harness.strict_backend import KEY, Leak, to_cpu, to_device

aten = torch.ops.aten
IMAGES = torch.arange(16.0).view(1, 4, 2, 2)


def on_strict_backend(test):
    @functools.wraps(test)
    def run(**fixtures):
        def work():
            strict_backend.install()
            try:
                test(**fixtures)
            except pytest.fail.Exception as failure:
                raise AssertionError(failure) from None

        isolated(work)

    return run


def shuffles_right():
    got = to_cpu(F.pixel_shuffle(to_device(IMAGES), 2))
    return torch.equal(got, F.pixel_shuffle(IMAGES, 2))


@on_strict_backend
def test_undo_brings_the_leak_back(aten_module):
    with aten_module.refunctionalize(KEY) as installed:
        assert "aten::pixel_shuffle" in installed.ops
        assert shuffles_right()
    installed.undo()
    with pytest.raises(Leak):
        shuffles_right()


@on_strict_backend
def test_kernels_outlive_a_dropped_result_and_a_second_call(aten_module):
    aten_module.refunctionalize(torch._C.DispatchKey.PrivateUse1)
    gc.collect()
    aten_module.refunctionalize(KEY).undo()
    assert shuffles_right()


@pytest.mark.parametrize(
    "ops",
    [
        ["aten::pixel_shuffle"],
        ["aten.pixel_shuffle.default"],
        "pixel_shuffle",
        [aten.pixel_shuffle.default],
        aten.pixel_shuffle,
    ],
    ids=str,
)
@on_strict_backend
def test_only_the_named_operators_are_covered(aten_module, ops):
    assert aten_module.refunctionalize(KEY, ops).ops == ("aten::pixel_shuffle",)
    assert shuffles_right()
    with pytest.raises(Leak):
        torch.rot90(to_device(IMAGES))


@on_strict_backend
def test_own_kernel_stays_unless_it_is_named(aten_module):
    library = torch.library.Library("aten", "IMPL")
    library.impl("pixel_shuffle", lambda x, factor: x.clone(), KEY)
    assert "aten::pixel_shuffle" not in aten_module.refunctionalize(KEY).ops
    with aten_module.refunctionalize(KEY, ["pixel_shuffle"]):
        assert shuffles_right()
    assert F.pixel_shuffle(to_device(IMAGES), 2).shape == IMAGES.shape


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("select_copy.int", "the backend must implement it"),
        ("slice_scatter", "the backend must implement it"),
        ("add_.Tensor", "before a backend sees them"),
        ("transpose.int", "before a backend sees them"),
        ("matmul", "no CompositeExplicitAutograd kernel"),
        ("pixel_shufle", "is no operator"),
    ],
)
def test_unfit_operator_is_refused_and_nothing_is_installed(aten_module, name, why):
    with pytest.raises(ValueError, match=why):
        aten_module.refunctionalize(KEY, ["rot90", name])
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::rot90", KEY)


@pytest.mark.parametrize("key", ["lazy", "Functionalize", "AutogradLazy"])
def test_key_must_be_a_backends(aten_module, key):
    with pytest.raises(ValueError, match="not the dispatch key of a backend"):
        aten_module.refunctionalize(key)


@on_strict_backend
def test_kernel_that_leads_back_to_itself_raises_and_leaves_no_state(aten_module):
    aten_module.refunctionalize(KEY, ["fill.Scalar", "pixel_shuffle"])
    keys = torch._C._dispatch_tls_local_exclude_set()
    with pytest.raises(RuntimeError, match=r"fill\.Scalar leads back"):
        aten.fill.Scalar(to_device(IMAGES), 1)
    assert torch._C._dispatch_tls_local_exclude_set() == keys
    assert shuffles_right()


@pytest.mark.parametrize("python_pass", [False, True])
@on_strict_backend
def test_below_a_functionalized_program(aten_module, python_pass):
    def program(x):
        y = F.group_norm(x, 2)
        y[0, 1:].mul_(2)
        return torch.stack([F.pixel_shuffle(y, 2)] * 2).repeat(1, 2, 1, 1, 1)

    aten_module.refunctionalize(KEY)
    functionalize = (aten_module if python_pass else torch.func).functionalize
    got = functionalize(program, remove="mutations_and_views")(to_device(IMAGES))
    torch.testing.assert_close(to_cpu(got), program(IMAGES))


@on_strict_backend
def test_reapplied_views_above_do_not_reach_the_backend(aten_module):
    aten_module.refunctionalize(KEY)
    x = strict_backend.wrap(to_device(IMAGES))
    torch._enable_functionalization(reapply_views=True)
    got = F.pixel_shuffle(x, 2)
    assert torch._C._functionalization_reapply_views_tls()
    torch._disable_functionalization()
    assert torch.equal(to_cpu(got), F.pixel_shuffle(IMAGES, 2))


@on_strict_backend
def test_in_inference_mode(aten_module):
    aten_module.refunctionalize(KEY)
    with torch.inference_mode():
        got = torch.block_diag(*to_device([IMAGES[0, 0], IMAGES[0, 1]]))
    assert torch.equal(to_cpu(got), torch.block_diag(IMAGES[0, 0], IMAGES[0, 1]))


def test_lazy_factories_still_start_the_pass(aten_module):
    def work():
        LAZY.install()
        aten_module.refunctionalize("Lazy")
        x = torch.ones(2, 2, device="lazy")
        x[0].add_(1)
        return x.cpu().tolist()

    assert isolated(work) == [[2, 2], [1, 1]]


def test_warns_when_the_backend_is_not_initialized_yet(aten_module):
    def work():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            aten_module.refunctionalize("Lazy")
        return [str(warning.message) for warning in caught]

    (message,) = isolated(work)
    assert "call refunctionalize after initializing it" in message

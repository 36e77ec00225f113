"""Compare a backend that has no views with the CPU, forward and backward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from . import aten_calls, strict_backend
from .isolation import Crash, isolated, isolated_map
from .models import ConvNet
from .recorded_calls import Call
from .tensors import describe, difference, faithful_copy, tensors_in

ON_THE_HOST = ("high", "lengths")
UNINITIALISED = ("aten::empty_permuted", "aten::new_empty_strided")


class Backend(NamedTuple):
    key: str
    device: str
    install: Callable[[], object]
    move: Callable[[torch.Tensor], torch.Tensor]
    running: Callable[[], Any]


def _install_lazy() -> None:
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


CPU = Backend("CPU", "cpu", list, torch.clone, contextlib.nullcontext)
LAZY = Backend(
    "Lazy", "lazy", _install_lazy, lambda t: t.to("lazy"), contextlib.nullcontext
)
STRICT = Backend(
    strict_backend.KEY,
    strict_backend.DEVICE,
    strict_backend.install,
    lambda tensor: strict_backend.wrap(strict_backend.to_device(tensor)),
    strict_backend.pass_enabled,
)


# Gaps of the lazy backend that later releases have closed. `F.group_norm` has none.
GAPS_OF_OLDER_LAZY = {}
if torch.__version__ < "2.13":
    GAPS_OF_OLDER_LAZY["aten::native_group_norm"] = (
        "its own Autograd kernel gives the mean and the deviation no gradient"
    )


class Case(NamedTuple):
    fn: Callable[..., Any]
    call: Call
    has_values: bool = True


def _to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type == LAZY.device:
        return tensor.detach().cpu()
    return strict_backend.to_cpu(tensor)


def _run(case: Case, backend: Backend, backward: bool) -> Any:
    call = {
        name: (
            value
            if name in ON_THE_HOST
            else tree_map_only(torch.Tensor, backend.move, value)
        )
        for name, value in faithful_copy(case.call).items()
    }
    if "device" in call or not tensors_in(call):
        call["device"] = torch.device(backend.device)
    leaves = [t for t in tensors_in(call) if t.is_floating_point()] if backward else []
    for leaf in leaves:
        leaf.requires_grad_()
    torch.default_generator.manual_seed(0)
    # The engine has no thread for a device that is set up from Python.
    with backend.running(), torch.autograd.set_multithreading_enabled(False):
        results = case.fn(**call)
        if backward:
            loss = sum(t.sin().sum() for t in tensors_in(results) if t.requires_grad)
            results = torch.autograd.grad(loss, leaves, allow_unused=True)
    return tree_map_only(torch.Tensor, _to_cpu, results)


def fault(cases: list[Case], backend: Backend) -> str | None:
    """The first difference from the CPU. Backward is run where the CPU can run it."""
    for case in cases:
        for backward in (False, True):
            direction = "backward" if backward else "forward"
            try:
                want = _run(case, CPU, backward)
            except Exception as error:
                if backward and "fork" not in str(error):
                    continue
                raise
            try:
                got = _run(case, backend, backward)
            except Exception as error:
                return f"{direction}: {describe(error)}"
            if found := difference(got, want, values=case.has_values, tolerance=1e-3):
                return f"{direction}: {found}"
    return None


@functools.cache
def operator_cases(name: str) -> list[Case]:
    op = aten_calls.operator(name)
    calls = aten_calls.calls_for(op, 6)
    assert calls, f"{name} needs an entry in listed_calls.py"
    return [Case(op, call, name not in UNINITIALISED) for call in calls]


def leak_cases() -> dict[str, list[Case]]:
    return {n: operator_cases(n) for n in strict_backend.listed_in("aten_leaks.yaml")}


def program_cases() -> dict[str, list[Case]]:
    """Functions that users call, which reach the leaks through composites."""
    torch.manual_seed(0)
    model = ConvNet(norm=functools.partial(nn.GroupNorm, 2))

    def convolutional(state: Any, images: torch.Tensor) -> torch.Tensor:
        return torch.func.functional_call(model, state, (images,))

    images, points = torch.randn(2, 4, 4, 4), torch.randn(30, 3)
    affine = {"weight": torch.randn(4), "bias": torch.randn(4)}
    weights = {"state": dict(model.state_dict()), "images": torch.randn(2, 3, 8, 8)}
    return {
        "group_norm": [Case(F.group_norm, {"input": images, "num_groups": 2} | affine)],
        "pixel_shuffle": [
            Case(F.pixel_shuffle, {"input": images, "upscale_factor": 2})
        ],
        "cdist": [
            Case(torch.cdist, {"x1": points[:n], "x2": torch.randn(4, 3), "p": p})
            for n, p in ((30, 2), (5, 2), (5, 1))
        ],
        "conv_net": [Case(convolutional, weights)],
    }


def faults(
    cases: dict[str, list[Case]], backend: Backend, prepare: Callable[[], object]
) -> dict[str, str]:
    """In a process of its own: install the backend, call `prepare`, and run the cases."""

    def judge(names: list[str]) -> dict[str, str]:
        found = isolated_map(lambda name: fault(cases[name], backend), names, 60)
        return {
            name: text.message if isinstance(text, Crash) else text
            for name, text in zip(names, found, strict=True)
            if text
        }

    def work() -> dict[str, str]:
        backend.install()
        prepare()
        # The lazy backend raises an error again in the next case, so confirm each alone.
        suspects = judge(list(cases))
        return {name: text for each in suspects for name, text in judge([each]).items()}

    return isolated(work)

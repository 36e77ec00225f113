"""Call a custom operator so that autograd learns what it did, or learns that it cannot tell.

A kernel that is written with PyTorch's operators records its own history, which is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import owner_of, share_version
from ..compat.dispatch import has_python_key, mode_count
from ..compat.functorch import is_transformed
from ..compat.wrapper import share_memory
from ..core.arguments import is_differentiable, map_tensors, tensors_in
from ..core.geometry import Geometry, geometry_of
from ..wrapper.history import substituted
from .derivatives import mark_underivable, needs_history


def counting_writes(run: Callable[[], Any], targets: Sequence[Tensor]) -> Any:
    """Autograd notices by a tensor's version that a value it saved has changed."""
    versions = [(t, t._version) for t in targets if not t.is_inference()]
    results = run()
    if uncounted := [t for t, version in versions if t._version == version]:
        torch.autograd.graph.increment_version(uncounted)
    return results


def call_mutation(
    name: str, run: Callable[[], Any], inputs: list[Tensor], targets: list[Tensor]
) -> Any:
    """What a kernel changed or returned behind autograd's back gets a history that raises."""
    before = [(t, t.grad_fn, t._version, t.detach().clone()) for t in targets]
    results = run()
    fresh = [
        tensor
        for tensor in tensors_in(results)
        if is_differentiable(tensor) and not any(tensor is t for t in inputs)
    ]
    has_recorded = needs_history(fresh) or any(
        t.grad_fn is not b for t, b, *_ in before
    )
    for target, history, version, old in before:
        # A kernel that autograd can follow may keep a buffer out of it on purpose.
        is_seen = target.grad_fn is not history or (
            has_recorded and target._version != version
        )
        # Libraries declare writes that they seldom make.
        if can_record(target) and not (is_seen or torch.equal(target.detach(), old)):
            mark_underivable(name, target, inputs)
    for tensor in fresh:
        if not needs_history([tensor]) and not (has_recorded and len(fresh) > 1):
            mark_underivable(name, tensor, inputs)
    return results


def is_parameter(tensor: Tensor) -> bool:
    """Its history cannot change: writing to it is an optimizer's step."""
    owner = owner_of(tensor)
    return owner.is_leaf and owner.requires_grad


def can_record(tensor: Tensor) -> bool:
    return is_differentiable(tensor) and not (
        tensor.is_inference() or is_parameter(tensor)
    )


def call_view(name: str, run: Callable[[], Any], inputs: list[Tensor]) -> Any:
    """Autograd takes a view that it has not seen for `as_strided`, which it knows."""

    def tracked(output: Tensor) -> Tensor:
        if any(output is tensor for tensor in inputs):
            return output
        base = next((t for t in inputs if share_memory(t, output)), None)
        if base is not None and _is_recorded(base, output):
            return output
        if base is not None and reads_like(base, output):
            return _as_view_of(base, output)
        sources = inputs if base is None else [base]
        is_known = not is_differentiable(output) or needs_history([output])
        if not is_known and needs_history(sources):
            mark_underivable(name, output, sources)
        return output

    return map_tensors(tracked, run())


def geometry_after(name: str, run: Callable[[Tensor], Any], base: Tensor) -> Geometry:
    """What the in-place view `run` would make of `base`."""
    probe = base.detach()
    run(probe)
    if not reads_like(base, probe):
        raise NotImplementedError(
            f"{name} changes more than the sizes and strides of a tensor that requires"
            " grad. Register an Autograd kernel for it, or call it on a detached tensor."
        )
    return geometry_of(probe)


def _is_recorded(base: Tensor, view: Tensor) -> bool:
    """Whether the kernel made the alias with PyTorch's views, or detached it on purpose."""
    if view.is_inference():
        return True
    if not view._is_view():
        return not base.is_inference() and share_version(base, view)
    is_cut_off = torch.is_grad_enabled() and view.requires_grad and not view.grad_fn
    return not is_cut_off


def reads_like(base: Tensor, view: Tensor) -> bool:
    return geometry_of(base).element_type == geometry_of(view).element_type


def _as_view_of(base: Tensor, view: Tensor) -> Tensor:
    if is_transformed(base) or not (mode_count() or has_python_key(base)):
        return geometry_of(view).view_of(base)
    # Only autograd is to see this call.
    with substituted(torch.ops.aten.as_strided.default, lambda *_: view):
        return base.as_strided(view.shape, view.stride(), view.storage_offset())

"""A call of each variant that is derived from tests/custom_ops/shapes.yaml."""

import functools

import torch

from .custom_shapes import inputs, ops

_ARGUMENTS = {
    "norm_functional": lambda x, y: (x, y),
    "shift_functional": lambda x, y: (x,),
    "scale_functional": lambda x, y: (x.t(), 3.0),
    "accumulate_functional": lambda x, y: (x, y),
    "step_functional": lambda x, y: (x, y),
    "mix_functional": lambda x, y: (x[:, ::2], 2, y[:, :3]),
    "observe_functional": lambda x, y: (x, None, y),
    "add_to_all_functional": lambda x, y: ([x, y], torch.ones(4, 6)),
    "drain_functional": lambda x, y: (x,),
    "square_functional.out": lambda x, y: (x,),
    "record_functional": lambda x, y: (x, y, True),
    "triple_functional": lambda x, y: (x,),
    "heads_copy": lambda x, y: (x, 2),
    "heads_scatter": lambda x, y: (x, y.view(2, 4, 3), 2),
    "column_copy": lambda x, y: (1, x),
    "column_scatter": lambda x, y: (x, y[:, 0], 1),
    "halves_copy": lambda x, y: (x,),
    "halves_scatter": lambda x, y: (x, y[:2]),
    "even_odd_copy": lambda x, y: (x,),
    "even_odd_scatter": lambda x, y: (x, y[:, :3]),
    "windows_copy": lambda x, y: (x,),
    "windows_scatter": lambda x, y: (x[:, :2], y[:, None, :2]),
    "swap_axes_copy": lambda x, y: (x,),
    "swap_axes_scatter": lambda x, y: (x, y.t()),
    "row_copy": lambda x, y: (x, 1),
}
_KEYWORDS = {
    "square_functional.out": {"out": torch.empty(0)},
    "halves_scatter": {"output": 1},
    "even_odd_scatter": {"output": 1},
}


def _overload(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(ops, base), overload or "default")


def _sample(name):
    op = functools.partial(_overload(name), **_KEYWORDS.get(name, {}))
    return op, _ARGUMENTS[name](*inputs())


SAMPLES = {name: functools.partial(_sample, name) for name in _ARGUMENTS}

# Their kernels work on memory, so that asking for a gradient raises.
_OPAQUE = ("norm_functional", "shift_functional", "record_functional")


# Tracing with dynamic shapes is slow, so one variant of each role stands for the others.
_TRACED = ("step_functional", "heads_copy", "halves_scatter")
_CHECKS = ("test_schema", "test_autograd_registration", "test_faketensor")


def opcheck(name, with_gradients=True):
    needs_gradient = with_gradients and name not in _OPAQUE
    tensors = [tensor.requires_grad_(needs_gradient) for tensor in inputs()]
    arguments = _ARGUMENTS[name](*tensors)
    checks = [*_CHECKS, "test_aot_dispatch_dynamic"] if name in _TRACED else _CHECKS
    op, keywords = _overload(name), _KEYWORDS.get(name)
    return torch.library.opcheck(op, arguments, keywords, test_utils=checks)

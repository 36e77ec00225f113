"""Calls that OpInfo never makes and that a schema cannot suggest.

A call is keyed by family, and each overload takes the names that it knows.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import ones, rand, tensor, zeros

from .recorded_calls import Call


def _pairs(*names: str) -> Call:
    return {name: [rand(3), rand(2, 2)] for name in names}


def _optimizer(*states: str) -> list[Call]:
    call = _pairs("self", "grads", *states) | {
        "state_steps": [tensor(1.0), tensor(1.0)],
        **dict.fromkeys(("beta1", "beta2", "momentum"), 0.9),
        **dict.fromkeys(("weight_decay", "lr_decay", "eps", "dampening"), 0.01),
        **dict.fromkeys(("maximize", "nesterov", "is_first_step"), False),
        "amsgrad": True,
    }
    return [call | {"lr": 0.1}, call | {"lr": tensor(0.1)}]


def _adam() -> list[Call]:
    return _optimizer("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")


def _with_one_tensor() -> list[Call]:
    lists = _pairs("self")
    others = (tensor(2.0), 2.0, [2.0, 3.0], _pairs("other")["other"])
    return [lists | dict.fromkeys(("other", "scalar", "scalars"), x) for x in others]


def _spaced() -> list[Call]:
    ends = (1.0, tensor(1.0)), (2.0, tensor(2.0))
    return [{"start": a, "end": b, "steps": 4} for a in ends[0] for b in ends[1]]


def _masked_assignment() -> list[Call]:
    """`x[mask] = x[0]` takes a path of its own, which allows that overlap."""
    return [{"self": rand(4), "indices": [rand(4) < 0.5], "values": rand(())}]


def _batch_norm() -> list[Call]:
    vectors = ("weight", "bias", "running_mean", "running_var")
    call = {name: rand(3) for name in vectors} | {"input": rand(4, 3, 2)}
    return [call | {"training": True, "momentum": 0.1, "eps": 1e-5}]


def _grid_sampler() -> list[Call]:
    images = {"input": rand(2, 3, 4, 4), "grad_output": rand(2, 3, 2, 2)}
    modes = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": False}
    return [images | modes | {"grid": rand(2, 2, 2, 2)}]


def _upsample_backward() -> list[Call]:
    sizes = {"output_size": [4, 4], "input_size": [1, 2, 2, 2]}
    return [sizes | {"grad_output": rand(1, 2, 4, 4), "align_corners": False}]


def _pad3d_backward() -> list[Call]:
    call = {"grad_output": rand(1, 2, 5, 5, 5), "self": rand(1, 2, 3, 3, 3)}
    return [call | {"padding": [1] * 6}]


def _slow_conv2d() -> list[Call]:
    tensors = {"self": rand(1, 2, 4, 4), "weight": rand(3, 2, 2, 2), "bias": rand(3)}
    geometry = {"kernel_size": [2, 2], "stride": [1, 1], "padding": [0, 0]}
    backward = {"grad_output": rand(1, 3, 3, 3), "output_mask": [True] * 3}
    return [tensors | geometry | backward]


_LISTED: dict[str, Callable[[], list[Call]]] = {
    "_amp_foreach_non_finite_check_and_unscale": lambda: [
        _pairs("self") | {"found_inf": zeros(1), "inv_scale": rand(1)}
    ],
    "_amp_update_scale": lambda: [
        {"self": ones(1), "growth_tracker": zeros(1).int(), "found_inf": zeros(1)}
        | {"scale_growth_factor": 2, "scale_backoff_factor": 0.5, "growth_interval": 1}
    ],
    "_batch_norm_no_update": _batch_norm,
    "_compute_linear_combination": lambda: [
        {"input": rand(3, 2), "coefficients": rand(4, 3)}
    ],
    "_convert_indices_from_coo_to_csr": lambda: [
        {"self": tensor([0, 1, 1]), "size": 2}
    ],
    "_convert_indices_from_csr_to_coo": lambda: [
        {"crow_indices": tensor([0, 1, 3]), "col_indices": tensor([1, 0, 1])}
    ],
    "_foreach_add": _with_one_tensor,
    "_foreach_div": _with_one_tensor,
    "_foreach_mul": _with_one_tensor,
    "_fused_adagrad": lambda: _optimizer("state_sums"),
    "_fused_adam": _adam,
    "_fused_adamw": _adam,
    "_fused_sgd": lambda: _optimizer("momentum_buffer_list"),
    "_grid_sampler_2d_cpu_fallback": _grid_sampler,
    "_index_put_impl": _masked_assignment,
    "_int_mm": lambda: [{"self": ones(4, 8).char(), "mat2": ones(8, 8).char()}],
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_nnpack_spatial_convolution": lambda: [
        {"input": rand(1, 2, 4, 4), "weight": rand(3, 2, 2, 2), "bias": rand(3)}
        | {"padding": [0, 0], "stride": [1, 1]}
    ],
    "_pack_padded_sequence": lambda: [
        {"input": rand(3, 3, 2), "lengths": tensor([3, 2, 1]), "batch_first": True}
    ],
    "_slow_conv2d_backward": _slow_conv2d,
    "_slow_conv2d_forward": _slow_conv2d,
    "_upsample_bicubic2d_aa_backward": _upsample_backward,
    "_upsample_lanczos2d_aa_backward": _upsample_backward,
    "affine_grid_generator": lambda: [
        {"theta": rand(2, 2, 3), "size": [2, 1, 3, 4], "align_corners": False},
        {"theta": rand(2, 3, 4), "size": [2, 1, 2, 3, 2], "align_corners": True},
    ],
    "conv_tbc": lambda: [
        {"self": rand(5, 2, 3), "weight": rand(2, 3, 4), "bias": rand(4), "pad": 1}
    ],
    "index_put": _masked_assignment,
    "linspace": _spaced,
    "logspace": _spaced,
    "randint_like": lambda: [
        {"self": rand(2, 3), "high": high, "low": 1, "generator": None}
        for high in (5, tensor(5))
    ],
    "std": lambda: [{"self": rand(4, 5), "dim": [1]}],
    "var": lambda: [{"self": rand(4, 5), "dim": [1]}],
    "reflection_pad3d_backward": _pad3d_backward,
    "replication_pad3d_backward": _pad3d_backward,
}


def listed_calls(family: str) -> list[Call]:
    return _LISTED.get(family, list)()

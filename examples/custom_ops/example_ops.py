"""Defines the operators of yaml/native_functions.yaml. The first import compiles the C++."""

import os
import sysconfig
from pathlib import Path

import torch
from torch.utils.cpp_extension import load

# The build needs ninja, which is only on PATH in an activated environment.
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
load("example_ops", [str(Path(__file__).with_suffix(".cpp"))], is_python_module=False)

library = torch.library.Library("example", "FRAGMENT")


def define(schema):
    def add(kernel):
        library.impl(library.define(schema), kernel, "CompositeExplicitAutograd")
        return kernel

    return add


@define("scale_(Tensor(a!) self, float factor) -> Tensor(a!)")
def scale_(tensor, factor):
    return tensor.mul_(factor)


@define("_ncf_unsqueeze(Tensor(a) self, int ndim) -> Tensor(a)")
def ncf_unsqueeze(per_channel, ndim):
    """Line a vector up with the channels of an (N, C, ...) tensor."""
    (channels,) = per_channel.shape
    return per_channel.view(1, channels, *[1] * (ndim - 2))


@define(
    "_ncf_view(Tensor(a) self, int[] input_shape, int normalized_ndim) -> Tensor(a)"
)
def ncf_view(statistics, input_shape, normalized_ndim):
    """Line layer norm's statistics up with the input that they are of."""
    leading = input_shape[: len(input_shape) - normalized_ndim]
    return statistics.view([*leading, *[1] * normalized_ndim])

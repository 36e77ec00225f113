"""Define the operators, load the built library, and print a graph with no mutation."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

library = torch.library.Library("cache", "FRAGMENT")
library.define("scale_(Tensor(a!) x, float factor) -> Tensor(a!)")
library.define("write_row(Tensor(a!) cache, int row, Tensor value) -> ()")


def write_row(cache, row, value):
    cache[row] = value


library.impl("scale_", lambda x, factor: x.mul_(factor), "CompositeExplicitAutograd")
library.impl("write_row", write_row, "CompositeExplicitAutograd")
torch.ops.load_library("build/libcache_kernels.so")


def step(value):
    cache = torch.zeros(2, 3)
    torch.ops.cache.write_row(cache, 1, value)
    return torch.ops.cache.scale_(cache, 2.0)


functional = torch.func.functionalize(step)
print(make_fx(functional)(torch.ones(3)).code)
print(functional(torch.ones(3)).tolist())

"""The operators of ops.yaml, and a program that calls each."""

import torch

ops = torch.ops.stored
library = torch.library.Library("stored", "FRAGMENT")


def _put(cache, row):
    cache[0] = row


def _count(calls, x):
    calls.add_(1)
    return x * calls


for schema, kernel in {
    "scale_(Tensor(a!) x, float factor) -> Tensor(a!)": torch.Tensor.mul_,
    "put(Tensor! cache, Tensor row) -> ()": _put,
    "count(Tensor calls, Tensor x) -> Tensor": _count,
    "heads(Tensor(a) x, int count) -> Tensor(a)": lambda x, count: x.view(count, -1),
    "tail(Tensor(a) x) -> Tensor(a)": lambda x: x[1:],
}.items():
    library.impl(library.define(schema), kernel, "CompositeExplicitAutograd")


def make_inputs():
    return torch.arange(6.0).view(3, 2).clone(), torch.ones(2), torch.zeros(())


class Program(torch.nn.Module):
    def forward(self, cache, row, calls):
        ops.put(ops.tail(cache), row)
        ops.scale_(cache[2], 3.0)
        return ops.count(calls, cache)

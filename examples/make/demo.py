"""Load the built library, and run a mutating operator under functionalization."""

import torch

torch.ops.load_library("build/libcounting.so")


@torch.library.custom_op("counting::bump", mutates_args=["counts"])
def bump(counts: torch.Tensor, step: int) -> None:
    counts += step


def count_first(counts):
    counts = counts.clone()
    bump(counts[:1], 5)
    return counts


print(torch.func.functionalize(count_first)(torch.tensor([1, 2])).tolist())

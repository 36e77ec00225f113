"""Functionalize a decoding step that uses every operator of the example library.

Usage: python examples/custom_ops/demo.py [FOLDER WITH THE GENERATED MODULE]
"""

import importlib
import sys
from pathlib import Path

import example_ops  # noqa: F401 (defines the operators)
import torch
from torch.fx.experimental.proxy_tensor import make_fx

GENERATED = Path(__file__).resolve().parents[2] / "generated" / "example"
ops = torch.ops.example


def decode(cache, token, slots, gains, offsets):
    """`cache` holds the keys and the values, for two heads."""
    query = torch.empty_like(token)
    ops.rms_norm(query, token)
    ops.kv_cache_write(cache[0], cache[1], query, token, slots)
    heads = ops.split_heads(query, 2)
    ops.scale_(heads[1], 0.5)
    scores = heads @ ops.split_heads(cache[0], 2).mT
    scores = scores[None] * ops._ncf_unsqueeze(gains, 4)
    return scores + ops._ncf_view(offsets, [1, 2, 1, 4], 2)


def inputs():
    torch.manual_seed(0)
    cache, token = torch.randn(2, 4, 6), torch.randn(1, 6)
    return cache, token, torch.tensor([2]), torch.randn(2), torch.randn(2)


def compare(function):
    """With eager, in the result and in the cache afterwards."""
    ours, eagers = inputs(), inputs()
    torch.testing.assert_close((function(*ours), ours), (decode(*eagers), eagers))


def main():
    sys.path.insert(0, sys.argv[1] if len(sys.argv) > 1 else str(GENERATED))
    generated = importlib.import_module("RegisterFunctionalizationEverything")
    functional = torch.func.functionalize(decode)
    try:
        functional(*inputs())
    except RuntimeError as error:
        print(f"Before register(): {str(error).partition('. ')[0]}")

    generated.register()
    compare(functional)
    compare(torch.compile(decode, backend="aot_eager", fullgraph=True))
    print("After register(), it agrees with eager:")
    print(make_fx(functional)(*inputs()).code)


if __name__ == "__main__":
    main()

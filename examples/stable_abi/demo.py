"""Functionalize an extension on the stable ABI, with the Python module alone.

Usage: python examples/stable_abi/demo.py FOLDER
"""

import importlib
import sys
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.cpp_extension import load

from gen_functionalization import Config, generate

HERE = Path(__file__).resolve().parent
# With this, the headers refuse whatever a later PyTorch than 2.10 might change.
STABLE = "-DTORCH_TARGET_VERSION=0x020a000000000000"


def running_total(totals, part):
    torch.ops.stable_ops.accumulate(totals[1], part)
    return totals.sum(0)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    sources, options = [str(HERE / "ops.cpp")], {"build_directory": str(folder)}
    load("stable_ops", sources, [STABLE], is_python_module=False, **options)
    generate(
        Config(
            yaml=[HERE / "ops.yaml"],
            output=folder,
            name="stable_kernels",
            lang=["python"],
        )
    )
    sys.path.insert(0, str(folder))
    importlib.import_module("stable_kernels").register(export_variants=False)

    functional = torch.func.functionalize(running_total)
    graph = make_fx(functional)(torch.ones(2, 3), torch.ones(3))
    compiled = torch.compile(running_total, backend="aot_eager", fullgraph=True)
    for function in running_total, functional, graph, compiled:
        totals = torch.ones(2, 3)
        print(function(totals, torch.arange(3.0)).tolist(), totals[1].tolist())
    print(graph.code)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

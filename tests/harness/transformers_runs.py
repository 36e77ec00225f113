"""Real models through `export` and `backend`: forward, a training step, and decoding.

PYTHONPATH=tests python -m harness.transformers_runs python:generated/aten

Every result, gradient and buffer has to agree with eager. An exported graph, and one for
`--compiler strict`, has to be free of mutations, views and dead nodes. The last line counts
the graphs that the backend hands to stock untouched.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import nn

from .graph_checks import StrictCompiler, flaws_in
from .implementations import economize, generated_module
from .isolation import Crash, isolated_map
from .tensors import describe, difference
from .transformers_models import ARCHITECTURES, BATCH, Decoding, build

VIEWS = "mutations_and_views"

# Gives the model as an entry runs it, from examples of its arguments.
Entry = Callable[..., nn.Module]


def forward(name: str, entry: Entry) -> Any:
    model, inputs, _ = build(name)
    with torch.no_grad():
        return entry(model, (), inputs)(**inputs).logits


def training(name: str, entry: Entry) -> Any:
    """With dropout, so the random numbers have to agree as well."""
    model, inputs, labels = build(name)
    inputs = {**inputs, "labels": labels}
    run = entry(model.train(), (), inputs)
    torch.manual_seed(1)
    loss = run(**inputs).loss
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return loss, gradients, list(model.buffers()), run(**inputs).loss


def decoding(name: str, entry: Entry) -> Any:
    """A prompt of three tokens, and then three steps of one."""
    model = Decoding(build(name).model)
    tokens = torch.arange(3, 3 + BATCH * 3).view(BATCH, 3)
    with torch.no_grad():
        logits = [model(tokens)]
        run = entry(model, (tokens[:, :1].clone(),), {})
        for _ in range(3):
            logits.append(run(logits[-1][:, -1:].argmax(-1)))
    return logits, list(model.buffers())


JOBS = {"forward": forward, "training": training, "decoding": decoding}


def entries(module: Any, compiler: str) -> dict[str, Entry]:
    def exported(model: nn.Module, args: Any, kwargs: Any) -> nn.Module:
        program = module.export(model, args, kwargs, remove=VIEWS)
        assert not (flaws := flaws_in(program.graph_module, VIEWS)), flaws[0]
        return program.module()

    def compiled(model: nn.Module, args: Any, kwargs: Any) -> Any:
        torch._dynamo.reset()
        backend = module.backend(StrictCompiler(), remove=VIEWS)
        backend = backend if compiler == "strict" else module.backend(compiler)
        return torch.compile(model, backend=backend)

    return {"export": exported, "backend": compiled}


def fault(name: str, job: str, entry: Entry) -> str | None:
    wanted = JOBS[job](name, lambda model, args, kwargs: model)
    try:
        return difference(JOBS[job](name, entry), wanted)
    except Exception as error:
        return f"raises {describe(getattr(error, 'inner_exception', error))}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("implementation", help="python:DIR")
    parser.add_argument(
        "--only", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--compiler", default="aot_eager", help="a backend, or strict")
    options = parser.parse_args()
    economize()
    ways = entries(generated_module(options.implementation), options.compiler)
    runs = [
        (name, job, way)
        for name in options.only
        for job in options.jobs
        if job != "decoding" or ARCHITECTURES[name].kind == "decoder"
        for way in ways
    ]

    def work(run: tuple[str, str, str]) -> tuple[str | None, Counter[str]]:
        routes = torch._dynamo.utils.counters["gen_functionalization"]
        routes.clear()
        return fault(*run[:2], ways[run[2]]), Counter(routes)

    failed, graphs = 0, Counter[str]()
    for (name, job, way), each in zip(runs, isolated_map(work, runs), strict=True):
        why, routes = (each.message, Counter()) if isinstance(each, Crash) else each
        failed += why is not None
        graphs += routes
        mended = f"; graphs mended: {routes['mended']}" if routes["mended"] else ""
        print(f"{name:11} {job:9} {way:8} {why or 'agrees'}{mended}", flush=True)
    print(f"{len(runs) - failed}/{len(runs)} agree with eager")
    print(
        f"{graphs['untouched']} graphs went to stock untouched, {graphs['mended']} were mended"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

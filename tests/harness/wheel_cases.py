"""The test cases that ship in the torch wheel, through `backend` and `export`.

PYTHONPATH=tests python -m harness.wheel_cases python:generated/aten --only 'hop_db/*'

Results, gradients, and what a call did to inputs and state have to be eager's. Stock runs
only the cases that we fail, and the exit status is 1 if it gets one of those right.
"""

from __future__ import annotations

import argparse
import copy
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from torch import nn
from torch._export.db.examples import all_examples
from torch.testing._internal.autograd_function_db import autograd_function_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.testing._internal.custom_op_db import custom_op_db
from torch.testing._internal.hop_db import hop_db
from torch.utils._pytree import tree_map_only

from .implementations import economize, generated_module
from .isolation import Crash, isolated_map
from .refusals import innermost
from .tensors import describe, difference, tensors_in

# Called as entry(model, args, kwargs, dynamic_shapes); gives the model as it will be run.
Entry = Callable[..., Callable[..., Any]]
RIGHT, BEHIND = "right", "FAIL where stock is right"
BOTH, NO_ANSWER = "fail with stock too", "fail in eager"


class Case(NamedTuple):
    name: str
    run: Callable[[Entry], Any]
    exports: bool = True


class Calling(nn.Module):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


def _fresh(tree: Any) -> Any:
    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, fresh, tree)


def _observed(
    model: nn.Module, args: Any, kwargs: Any, entry: Entry, dynamic_shapes: Any = None
) -> Any:
    run = entry(model, *_fresh((tuple(args), kwargs)), dynamic_shapes)
    args, kwargs = _fresh((args, kwargs))
    torch.manual_seed(1)
    result = run(*args, **kwargs)
    sources = [*tensors_in((args, kwargs)), *model.parameters()]
    if outputs := [t for t in tensors_in(result) if t.requires_grad]:
        torch.autograd.backward(outputs, [torch.rand_like(t) for t in outputs])
    # A compiled graph gives zeros for a gradient that eager leaves out.
    gradients = [
        torch.zeros_like(t) if t.grad is None else t.grad
        for t in sources
        if t.requires_grad
    ]
    return result, gradients, tensors_in((args, kwargs)), list(model.buffers())


def export_db(_: int) -> Iterator[Case]:
    def run(example: Any, entry: Entry) -> Any:
        inputs = example.example_args, example.example_kwargs
        model = copy.deepcopy(example.model)
        return _observed(model, *inputs, entry, example.dynamic_shapes)

    for name, example in all_examples().items():
        yield Case(name, functools.partial(run, example))


def op_infos(infos: list[Any], samples: int) -> Iterator[Case]:
    for info in infos:
        if torch.float32 not in info.supported_dtypes("cpu"):
            continue
        for grad in {False, bool(info.supports_autograd)}:
            found = info.sample_inputs("cpu", torch.float32, requires_grad=grad)
            for index, sample in enumerate(islice(found, samples)):
                inputs = (sample.input, *sample.args), sample.kwargs
                name = f"{info.full_name}/{index}{'/gradients' * grad}"
                yield Case(
                    name, functools.partial(_observed, Calling(info.op), *inputs)
                )


def modules(samples: int) -> Iterator[Case]:
    def run(info: Any, sample: Any, training: bool, entry: Entry) -> Any:
        made, called = sample.constructor_input, sample.forward_input
        args, kwargs = copy.deepcopy((made.args, made.kwargs))
        torch.manual_seed(0)
        model = info.module_cls(*args, **kwargs).train(training)
        if info.is_lazy:
            model(*called.args, **called.kwargs)
        return _observed(model, called.args, called.kwargs, entry)

    for info in module_db:
        for training in (True, False)[: 1 + info.train_and_eval_differ]:
            found = info.module_inputs_func(
                info, "cpu", torch.float32, requires_grad=True, training=training
            )
            called = (sample for sample in found if sample.forward_input)
            for index, sample in enumerate(islice(called, samples)):
                name = f"{info.name}/{index}{'' if training else '/eval'}"
                yield Case(name, functools.partial(run, info, sample, training))


def optimizers(samples: int) -> Iterator[Case]:
    def run(info: Any, settings: dict[str, Any], entry: Entry) -> Any:
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(3, n)) for n in (2, 4)]
        optimizer = info.optim_cls(parameters, **copy.deepcopy(settings))

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            loss = sum((p - 1).square().sum() for p in parameters)
            loss.backward()
            return loss

        arguments = [closure] * info.step_requires_closure
        step = entry(lambda: optimizer.step(*arguments), (), {}, None)
        for _ in range(2):
            closure()
            for p in parameters if info.only_supports_sparse_grads else ():
                p.grad = p.grad.to_sparse()
            step()
        return parameters, tensors_in([optimizer.state[p] for p in parameters])

    for info in optim_db:
        kinds = {"": {}, "/foreach": {"foreach": True}, "/fused": {"fused": True}}
        for index, sample in enumerate(info.optim_inputs_func("cpu")[:samples]):
            for kind, more in kinds.items():
                if not more.keys() <= set(info.supported_impls):
                    continue
                name = f"{info.name}/{index}{kind}"
                settings = {**sample.kwargs, **more}
                yield Case(name, functools.partial(run, info, settings), exports=False)


DATABASES: dict[str, Callable[[int], Iterator[Case]]] = {
    "ExportDB": export_db,
    "hop_db": functools.partial(op_infos, hop_db),
    "autograd_function_db": functools.partial(op_infos, autograd_function_db),
    "custom_op_db": functools.partial(op_infos, custom_op_db),
    "module_db": modules,
    "optim_db": optimizers,
}


def entry_of(module: Any, way: str) -> Entry:
    """`module` is a generated one, or None for stock."""

    def exported(model: nn.Module, args: Any, kwargs: Any, shapes: Any) -> nn.Module:
        if module:
            return module.export(model, args, kwargs, dynamic_shapes=shapes).module()
        program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
        return program.run_decompositions({}).module()

    def compiled(model: Any, *_: Any) -> Any:
        torch._dynamo.reset()
        return torch.compile(model, backend=module.backend(way) if module else way)

    return exported if way == "export" else compiled


def judge(module: Any, case: Case, way: str) -> tuple[str, str]:
    def fault(entry: Entry) -> str | None:
        try:
            return difference(case.run(entry), want, tolerance=1e-3)
        except Exception as error:
            return f"raises {describe(innermost(error))}"

    try:
        want = case.run(lambda model, *_: model)
    except Exception as error:
        return NO_ANSWER, describe(error)
    if not (ours := fault(entry_of(module, way))):
        return RIGHT, ""
    if stocks := fault(entry_of(None, way)):
        return BOTH, f"{ours}; stock: {stocks}"
    return BEHIND, ours


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("implementation", help="python:DIR")
    add("--ways", nargs="+", default=["aot_eager", "export"], help="or inductor")
    add("--only", nargs="+", default=["*"], metavar="GLOB", help="of DATABASE/CASE")
    add("--samples", type=int, default=2, help="of each operator, module or optimizer")
    add("--verbose", action="store_true", help="also list what stock or eager fails")
    options = parser.parse_args()
    economize()
    torch._inductor.config.fallback_random = True  # draws eager's numbers
    module = generated_module(options.implementation)
    torch.compile(torch.neg, backend="aot_eager")(torch.ones(1))  # its imports, once
    behind = 0
    for database, cases in DATABASES.items():
        if not any(fnmatchcase(database, glob.split("/")[0]) for glob in options.only):
            continue
        torch.manual_seed(0)
        runs = [
            (case, way)
            for case in cases(options.samples)
            if any(fnmatchcase(f"{database}/{case.name}", g) for g in options.only)
            for way in options.ways
            if case.exports or way != "export"
        ]
        counts = {way: Counter[str]() for _, way in runs}
        found = isolated_map(lambda run: judge(module, *run), runs)
        for (case, way), each in zip(runs, found, strict=True):
            outcome, why = (BEHIND, each.message) if isinstance(each, Crash) else each
            counts[way][outcome] += 1
            if outcome == BEHIND or (why and options.verbose):
                print(f"  {database}/{case.name} [{way}] {outcome}: {why}", flush=True)
        for way, count in counts.items():
            cells = (f"{count[o]} {o}" for o in (RIGHT, BEHIND, BOTH, NO_ANSWER))
            print(f"{database:20} {way:9} {', '.join(cells)}", flush=True)
            behind += count[BEHIND]
    return 1 if behind else 0


if __name__ == "__main__":
    sys.exit(main())

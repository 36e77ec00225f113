"""Run the programs of known_faults.py under a pass, and compare with eager.

PYTHONPATH=tests python -m harness.faults python:generated/aten

The Python pass has to get all of them right. The C++ kernels run inside PyTorch's tensor
wrapper, so they may refuse a program whose fault lies in the wrapper itself.
"""

import inspect
import re
import sys
from collections import Counter
from fnmatch import fnmatchcase

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from . import purity
from .implementations import MODES, command_line, load
from .isolation import Crash, isolated_map, warm_up
from .known_faults import CASES
from .refusals import OUTCOMES, RIGHT, failure, outcome_of

RUNS = [(name, mode) for name in CASES for mode in MODES]
KINDS_OF_KERNELS = {
    "expand", "foreach_alias", "hidden_mutation", "inplace_check", "leak", "no_kernel",
    "out_check", "out_dtype", "unannotated_view", "unfold",
}  # fmt: skip
UNTRACEABLE_KINDS = {"captured", "host_read", "sparse"}
WRITE_BACKS = {"aten::copy_", "aten::as_strided_", "aten::resize_", "aten::set_"}
NODES_PER_EAGER_NODE = 4


def kind_of(fn):
    return re.search(r"# (\w+):", inspect.getsource(fn)).group(1)


def run(fn, make_inputs):
    inputs = make_inputs()
    torch.manual_seed(0)
    return tree_leaves(fn(*inputs)), inputs


def differs(got, want):
    if not isinstance(want, torch.Tensor):
        return got != want
    if type(got) is not type(want) or (got.dtype, got.shape) != (
        want.dtype,
        want.shape,
    ):
        return True
    got, want = (
        t.detach().to_dense().resolve_conj().resolve_neg() for t in (got, want)
    )
    return not torch.allclose(got, want, equal_nan=True, atol=1e-6)


def calls(graph_module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    return [n for n in graph_module.graph.nodes if hasattr(n.target, "_schema")]


def is_write_back(node):
    if node.op == "placeholder":
        return True
    schema = getattr(node.target, "_schema", None)
    return (
        schema is not None
        and schema.name in WRITE_BACKS
        and is_write_back(node.args[0])
    )


def impurities(graph_module, mode):
    """The operators of a traced graph that `mode` promises to remove."""
    return [
        node.target
        for node in calls(graph_module)
        if (purity.mutates(node.target, node.args) and not is_write_back(node))
        or (mode == "mutations_and_views" and purity.is_view(node.target))
    ]


def replays(graph, fn, make_inputs):
    """The graph must do the work itself, on inputs that it was not traced with."""

    def other_inputs():
        inputs = make_inputs()
        for tensor in inputs:
            if tensor.is_floating_point() or tensor.is_complex():
                tensor.detach().mul_(2)
        return inputs

    got, got_inputs = run(torch.no_grad()(graph), other_inputs)
    want, want_inputs = run(fn, other_inputs)
    return not any(map(differs, [*got, *got_inputs], [*want, *want_inputs]))


def graph_fault(functional, fn, make_inputs, mode):
    graph = make_fx(functional, _error_on_data_dependent_ops=False)(*make_inputs())
    if not replays(graph, fn, make_inputs):
        return "the traced graph differs from eager on other inputs"
    if left := impurities(graph, mode):
        return f"{left[0]} is left in the graph"
    nodes = calls(graph)
    if kind_of(fn) == "graph_growth":
        limit = NODES_PER_EAGER_NODE * len(calls(make_fx(fn)(*make_inputs())))
        if len(nodes) > limit:
            return f"{len(nodes)} nodes, more than {limit}"
    return None


def case_fault(functionalize, fn, make_inputs, mode):
    functional = functionalize(fn, remove=mode)
    try:
        want, want_inputs = run(fn, make_inputs)
    except RuntimeError:
        try:
            run(functional, make_inputs)
        except NotImplementedError:
            return "raises NotImplementedError, where eager has an error of its own"
        except RuntimeError:
            return None
        return "no error, where eager raises"
    got, got_inputs = run(functional, make_inputs)
    if len(got) != len(want) or any(map(differs, got, want)):
        return "wrong output"
    for a, b in zip(got_inputs, want_inputs, strict=True):
        if differs(a, b) or (not b.is_sparse and a.stride() != b.stride()):
            return "wrong input afterwards"
    if kind_of(fn) in UNTRACEABLE_KINDS:
        return None
    return graph_fault(functional, fn, make_inputs, mode)


def fault(functionalize, name, mode):
    """Judge one run in this process. None means that it agrees with eager."""
    fn, make_inputs = CASES[name]
    try:
        return case_fault(functionalize, fn, make_inputs, mode)
    except Exception as error:
        refused = kind_of(fn) == "sparse" and type(error) is NotImplementedError
        return None if refused and "Could not run" not in str(error) else failure(error)


def faults(functionalize, runs=RUNS):
    """Map each failing run to its fault. Some of these programs crash a faulty pass."""
    warm_up()
    found = {}
    for run_ in runs:  # a child for each, so that no run sees what another left behind
        (result,) = isolated_map(lambda r: fault(functionalize, *r), [run_], timeout=60)
        if result:
            is_crash = isinstance(result, Crash)
            found[run_] = f"raises {result.message}" if is_crash else result
    return found


def main():
    parser = command_line(__doc__)
    parser.add_argument("--cases", default="*", metavar="GLOB")
    options = parser.parse_args()
    runs = [
        r for r in RUNS if fnmatchcase(r[0], options.cases) and r[1] in options.modes
    ]
    found = faults(load(options.implementation), runs)
    for (name, mode), text in found.items():
        print(f"{kind_of(CASES[name][0])}: {name} [{mode}]: {text}")
    counts = Counter(map(outcome_of, found.values()))
    counts[RIGHT] = len(runs) - len(found)
    print(f"Of {len(runs)} runs,", ", ".join(f"{counts[o]} {o}" for o in OUTCOMES))
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())

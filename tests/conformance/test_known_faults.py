"""The programs that PyTorch's own pass gets wrong, and their neighbours."""

import torch

from harness import faults
from harness.known_faults import CASES
from harness.refusals import BROKEN, REFUSED, outcome_of

# numpy() of PyTorch's wrapper reads memory without calling an operator.
REACHES_NO_KERNEL = "numpy_after_view_write"


def test_known_faults(way_in, under):
    # register() hands over to the Python pass, so a share shows that it does.
    runs = faults.RUNS[:: 5 if way_in == "register" else 1]
    found = under(lambda functionalize: faults.faults(functionalize, runs))
    stocks = faults.faults(torch.func.functionalize, found) if way_in == "cpp" else {}

    def lies_in_the_wrapper(run):
        if run[0] == REACHES_NO_KERNEL:
            return found[run] == stocks[run]
        outcome, kind = outcome_of(found[run]), faults.kind_of(CASES[run[0]][0])
        is_loud = outcome == REFUSED or (
            outcome == BROKEN and found[run] == stocks[run]
        )
        return is_loud and kind not in faults.KINDS_OF_KERNELS

    allowed = set(filter(lies_in_the_wrapper, stocks))
    assert {run: text for run, text in found.items() if run not in allowed} == {}

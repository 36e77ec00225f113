"""The out= forms of aten_outs.yaml, which do more than store a functional result."""

import torch
from torch import empty, ones, zeros

from harness.implementations import MODES
from harness.tensors import difference, error_difference

aten = torch.ops.aten


def ramp(*shape):
    return torch.linspace(1, 9, torch.Size(shape).numel()).view(shape).clone()


def input_is_written_afterwards(x):
    result = torch.conj_physical(x, out=empty(0))
    x.add_(1)
    return result


def out_is_written_afterwards(x):
    return torch.conj_physical(x, out=empty(2, 3)).add_(1)


def range_into_a_strided_view(x):
    torch.arange(6, out=x.t())


def scaled_product(x):
    a, scale = torch.full((16, 16), 1.125).to(torch.float8_e4m3fn), torch.tensor(1.1)
    return torch._scaled_mm(a, a.t(), scale, scale, out=empty(16, 16).bfloat16())


def generated_form_is_contiguous(x):
    out = aten.relu.out(x.t(), out=empty(0))
    out.flatten().zero_()
    return out


PROGRAMS = {
    "input is written afterwards": input_is_written_afterwards,
    "out is written afterwards": out_is_written_afterwards,
    "arange keeps a shape": lambda x: torch.arange(6, out=x) + 0,
    "arange resizes another": lambda x: torch.arange(4, out=x) + 0,
    "arange into a strided view": range_into_a_strided_view,
    "linspace keeps a shape": lambda x: torch.linspace(0, 1, 6, out=x) + 0,
    "logspace keeps a shape": lambda x: torch.logspace(0, 1, 6, out=x) + 0,
    "range keeps a shape": lambda x: torch.range(1, 6, out=x) + 0,
    "normal fills a larger out": lambda x: torch.normal(x[0], 2.0, out=zeros(4, 3)),
    "normal draws in out's dtype": lambda x: torch.normal(x, x, out=x.double()),
    "var does not overflow": lambda x: torch.var((x * 900).half(), 1, out=empty(2)),
    "mean adds in out's dtype": lambda x: torch.mean(
        (x / 7).half(), None, out=empty(())
    ),
    "nansum adds in out's dtype": lambda x: torch.nansum(
        torch.tensor([1000.25, -1000, 0.3]), 0, out=empty(()).half()
    ),
    "any into bytes": lambda x: torch.any(x > 5, 1, out=empty(2, dtype=torch.uint8)),
    "all of bytes into bools": lambda x: torch.all(x.byte(), 1, out=empty(2).bool()),
    "all into floats is refused": lambda x: torch.all(x > 5, 1, out=empty(2)),
    "out on another device is refused": lambda x: torch.neg(
        x, out=empty(2, 3, device="meta")
    ),
    "the dtype comes from out": scaled_product,
    "a generated form is contiguous": generated_form_is_contiguous,
    "it adds to out": lambda x: torch._compute_linear_combination(
        x, ones(4, 2), out=ones(4, 3)
    ),
}


def outcome(fn):
    torch.manual_seed(0)
    x = ramp(2, 3)
    try:
        return (fn(x), x), None
    except Exception as error:
        return None, error


def fault(functional, program):
    (got, error), (want, eagers_error) = outcome(functional), outcome(program)
    return error_difference(error, eagers_error) or difference(
        got, want, tolerance=1e-6
    )


def test_out_forms(under):
    def faults(functionalize):
        return {
            (name, mode): found
            for name, program in PROGRAMS.items()
            for mode in MODES
            if (found := fault(functionalize(program, remove=mode), program))
        }

    refused = [name for name, program in PROGRAMS.items() if outcome(program)[1]]
    assert refused == [name for name in PROGRAMS if name.endswith("is refused")]
    assert under(faults) == {}

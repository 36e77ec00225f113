"""A user's names and strings stay text, in both languages."""

from pathlib import Path

import pytest
import yaml

from support.command import NAME, gen, python

TEXT = '*/ {{ x }} {% y %} """ \'\'\' \\ ??/ )" \u00e9\n#'
LITERAL = (
    '"' + TEXT.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
)
SCHEMAS = [
    "lambda(Tensor(a!) from, int template, int new, *, int ctx=1, int aten=2) -> ()",
    "names(Tensor(a!) torch, int lambda, int lambda_, int ops, int runtime=3) -> ()",
    f"text(Tensor(a!) x, str note={LITERAL}) -> ()",
    "a.b(Tensor(a!) x) -> ()",
    "a_b(Tensor(a!) x) -> ()",
    "register(Tensor(a!) x) -> ()",
    "NULL(Tensor(a!) errno, int[] EOF=[1,2]) -> ()",
]

PROGRAM = f"""
import sys, torch

def adding(amount):
    def kernel(x, *arguments, **keywords):
        x.add_(amount(*arguments, **keywords))
    return kernel

kernels = [
    lambda template, new, ctx=1, aten=2: template + 10 * new + 100 * ctx + 1000 * aten,
    lambda first, second, third, last=3: first + 10 * second + 100 * third + last,
    lambda note={TEXT!r}: sum(note.encode()),
    lambda: 1,
    lambda: 2,
    lambda: 3,
    lambda numbers=(1, 2): sum(numbers),
]
library = torch.library.Library("odd", "DEF")
for schema, kernel in zip({SCHEMAS!r}, kernels, strict=True):
    library.define(schema)
    library.impl(schema.partition("(")[0], adding(kernel), "CompositeExplicitAutograd")
if sys.argv[1] == "python":
    from generated import {NAME}
    {NAME}.register()
else:
    torch.ops.load_library("generated/lib{NAME}.so")

def program(x):
    x, odd = x.clone(), torch.ops.odd
    getattr(odd, "lambda")(x[0], 1, 2, ctx=3)
    odd.names(x[1], 4, 5, 6)
    odd.text(x[2])
    odd.a.b(x[3])
    odd.a_b(x[4])
    odd.register(x[5])
    odd.NULL(x[6])
    return x
print(torch.func.functionalize(program)(torch.zeros(7, dtype=torch.long)).tolist())
"""


@pytest.mark.parametrize(
    "language", ["python", pytest.param("cpp", marks=pytest.mark.slow)]
)
def test_awkward_names_and_strings(ops, language):
    ops.write_text(yaml.safe_dump([{"func": schema} for schema in SCHEMAS]))
    gen("build" if language == "cpp" else "generate", "--yaml", ops, "--namespace=odd")
    Path("program.py").write_text(PROGRAM, encoding="utf-8")
    expected = [2321, 657, sum(TEXT.encode()), 1, 2, 3, 3]
    assert python("program.py", language).stdout == f"{expected}\n"
    python("-m", "black", "--check", f"generated/{NAME}.py")

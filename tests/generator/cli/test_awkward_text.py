"""A user's names and strings stay text, in both languages."""

from pathlib import Path

import pytest
import yaml

from harness.command import NAME, gen, python, times, touched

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
    torch.ops.load_library(sys.argv[1])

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


WORDS = ("--yaml", "ops.yaml", "--namespace", "odd")
PRINTED = f"{[2321, 657, sum(TEXT.encode()), 1, 2, 3, 3]}\n"


@pytest.fixture(autouse=True)
def awkward_library(ops):
    ops.write_text(yaml.safe_dump([{"func": schema} for schema in SCHEMAS]))
    Path("program.py").write_text(PROGRAM, encoding="utf-8")


def test_in_python():
    gen(*WORDS)
    assert python("program.py", "python").stdout == PRINTED
    python("-m", "black", "--check", f"generated/{NAME}.py")


@pytest.mark.slow
@pytest.mark.long
def test_in_cpp_which_build_compiles_once():
    words, env = (*WORDS, "-o", "my $out"), {"CXXFLAGS": "-O0 -Werror"}
    library = gen("build", *words, env=env).stdout.splitlines()[-1]
    assert library == f"my $out/lib{NAME}.so"
    assert python("program.py", library).stdout == PRINTED
    before = times("my $out", "*o")
    gen("build", *words, env=env)
    assert (len(before), touched("my $out", before, "*o")) == (2, [])
    gen(*words, "--check")

"""ExecuTorch lowers a program with a mutable custom operator to the same bytes."""

import pytest
import torch

exir = pytest.importorskip("executorch.exir", reason="`make libraries` installs it")

UPDATE = "update(Tensor row, Tensor(a!) cache) -> Tensor"
UPDATE_OUT = "update.out(Tensor row, Tensor(a!) cache, *, Tensor(b!) out) -> Tensor(b!)"


def update(row, cache):
    cache[0] = row
    return row + 1


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 3))

    def forward(self, row):
        return torch.ops.lowered.update(row, self.cache) + self.cache.sum(0)


def lowered():
    program = torch.export.export(Decoder(), (torch.ones(3),))
    edge = exir.to_edge(
        program, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False)
    )
    return edge.to_executorch()


def test_lowering(module_from, tmp_path):
    library = torch.library.Library("lowered", "FRAGMENT")
    library.impl(library.define(UPDATE), update, "CompositeExplicitAutograd")
    library.define(UPDATE_OUT)
    schemas = tmp_path / "ops.yaml"
    schemas.write_text(f"- func: lowered::{UPDATE}\n- func: lowered::{UPDATE_OUT}\n")
    module = module_from("lowered_kernels", schemas)
    wanted = lowered()
    with module.register():
        found = lowered()
    operators = found.executorch_program.execution_plan[0].operators
    assert "lowered::update" in [op.name for op in operators]
    assert found.buffer == wanted.buffer

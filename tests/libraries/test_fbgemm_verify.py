"""An owner's path on a real library: dump, verify, generate. `make libraries` runs it."""

import importlib
import json
import os
from pathlib import Path

import pytest
import torch

from harness.command import ROOT, gen
from harness.tensors import difference

pytest.importorskip("fbgemm_gpu", reason="`make libraries` installs it")
ops = torch.ops.fbgemm


def ranges():
    output = torch.empty(0, dtype=torch.long)
    result = ops.lengths_range_out(output, torch.tensor([2, 3]))
    result.add_(10)
    return output + 0, result + 0


def lookup():
    indices, state = torch.tensor([2, 3]), torch.zeros(2, 32, dtype=torch.long)
    locations = torch.zeros(2, dtype=torch.int)
    result = ops.lxu_cache_lookup(indices, state, lxu_cache_locations_output=locations)
    result.add_(10)
    return locations + 0, result + 0, ops.lxu_cache_lookup(indices, state).shape[0]


def jagged():
    dense = torch.arange(24.0).view(2, 3, 4).requires_grad_()
    offsets = torch.tensor([0, 2, 5])
    values, (same,) = ops.dense_to_jagged(dense, [offsets])
    (gradient,) = torch.autograd.grad(values.square().sum(), dense)
    same.add_(1)
    return values.detach(), gradient, offsets + 0


PROGRAMS = (ranges, lookup, jagged)


def test_verify_finds_the_false_schemas_and_its_rules_mend_them(
    aten_module, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    gen("dump", "--import", "fbgemm_gpu", "--namespace", "fbgemm", "-o", "ops.yaml")

    def faults(*options, status):
        words = ("verify", "--yaml", "ops.yaml", "--format", "json", *options)
        found = json.loads(gen(*words, "--", __file__, status=status).stdout)
        return [finding for finding in found if not finding["is_note"]]

    found = faults(status=1)
    assert [(finding["name"], finding["kind"]) for finding in found] == [
        ("fbgemm::dense_to_jagged", "undeclared-alias"),
        ("fbgemm::lengths_range_out", "undeclared-write"),
        ("fbgemm::lengths_range_out", "undeclared-alias"),
        ("fbgemm::lxu_cache_lookup", "undeclared-alias"),
    ]
    rows = [finding["rule"] for finding in found]
    Path("rules.yaml").write_text("\n".join(["version: 1", "rules:", *rows]))
    assert faults("--rules", "rules.yaml", status=0) == []

    gen(
        "--yaml",
        "ops.yaml",
        "--rules",
        "rules.yaml",
        "--name",
        "FbgemmMended",
        "-o",
        ".",
    )
    importlib.invalidate_caches()
    libraries = [importlib.import_module("FbgemmMended")]
    for program in PROGRAMS:
        for remove in ("mutations", "mutations_and_views"):
            functional = aten_module.functionalize(
                program, remove=remove, libraries=libraries
            )
            assert difference(functional(), program()) is None, program.__name__


if __name__ == "__main__":
    for each in PROGRAMS:
        each()

"""Find the dtype policy under which a mutation's kernel comes closest to eager."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from gen_functionalization.analysis.plan import Mutation
from harness.aten_calls import operator
from harness.recorded_calls import Call
from harness.tensors import difference, faithful_copy, tensors_in

from .mutation_calls import (
    functional_results,
    mutations,
    retyped,
    seeded,
    with_outs,
    working_calls,
)
from .rule_files import RuleFile, stated, under_key

TARGETS = (
    torch.bool,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
)
# float32 inputs count most, because most programs use them.
INPUT_WEIGHTS = {torch.float32: 4, torch.float64: 1, torch.int64: 1, torch.complex64: 1}
COSTS = {"wrong values": 6, "needless error": 3, "missing error": 1}


def candidates() -> list[str]:
    return [name for name in mutations() if name not in stated("dtype")]


def derive(name: str) -> str | None:
    """The policy, if it beats the default."""
    costs = {
        policy: sum(COSTS[fault] * weight for fault, weight in faults.items())
        for policy, faults in faults_by_policy(name).items()
    }
    best = min(costs, key=costs.__getitem__)
    return best if costs[best] < costs[mutations()[name].writes[0].dtype] else None


def faults_by_policy(name: str) -> dict[str, Counter[str]]:
    op, mutation = operator(name), mutations()[name]
    policies = ["same", "cast", "any"]
    if any(source.argument == "dtype" for source in mutation.sources):
        policies.insert(0, "argument")
    if _gives_truth_values(name):
        policies.insert(1, "truth")
    faults: dict[str, Counter[str]] = {policy: Counter() for policy in policies}
    for call, weight in _probes(name):
        want = faithful_copy(call)
        try:
            seeded(op, want)
        except Exception:
            want = None
        for policy in policies:
            if fault := _fault(_written(mutation, call, policy), want, mutation):
                faults[policy][fault] += weight
    return faults


@functools.cache
def _gives_truth_values(name: str) -> bool:
    first = mutations()[name].writes[0].argument
    targets = tensors_in([call.get(first) for call in working_calls(name, 1)])
    return any(target.dtype == torch.bool for target in targets)


def _fault(got: list[Any] | None, want: Call | None, mutation: Mutation) -> str | None:
    if want is None:
        return None if got is None else "missing error"
    if got is None:
        return "needless error"
    wanted = tensors_in([want.get(write.argument) for write in mutation.writes])
    # Only a choice of accumulator is judged by values: elsewhere all policies give the
    # same ones, and some are random or uninitialised.
    accumulates = any(source.argument == "dtype" for source in mutation.sources)
    tolerance = 1e-2 if wanted[0].dtype == torch.float16 else 1e-4
    if accumulates and difference(got, wanted, tolerance=tolerance):
        return "wrong values"
    return None


def _written(mutation: Mutation, call: Call, policy: str) -> list[Any] | None:
    """What the kernel writes under `policy`, or None if it raises."""
    try:
        results = functional_results(mutation, call, policy == "argument")
    except Exception:
        return None
    written = []
    for write in mutation.writes:
        targets = tensors_in(call.get(write.argument))
        for target, result in zip(
            targets, tensors_in(results[write.result]), strict=False
        ):
            castable = policy == "cast" and torch.can_cast(result.dtype, target.dtype)
            castable |= policy == "truth" and target.dtype in (torch.bool, torch.uint8)
            if not (result.dtype == target.dtype or castable or policy == "any"):
                return None
            written.append(result.to(target.dtype))
    return written


def _probes(name: str) -> Iterator[tuple[Call, int]]:
    written = [write.argument for write in mutations()[name].writes]
    weights = INPUT_WEIGHTS
    dtypes = (*TARGETS, torch.uint8) if _gives_truth_values(name) else TARGETS
    if any(source.argument == "dtype" for source in mutations()[name].sources):
        weights = weights | {torch.float16: 1}  # its rounding shows the accumulator
    for sample in working_calls(name, 4):
        natural = next(
            (t.dtype for t in tensors_in(sample) if t.is_floating_point()), None
        )
        for dtype, weight in weights.items() if natural else [(None, 1)]:
            with contextlib.suppress(Exception):
                call = with_outs(name, retyped(sample, natural, dtype))
                first = tensors_in([call.get(key) for key in written])[0].dtype
                targets = {key: call[key] for key in written if key in call}
                for target in dtypes:
                    yield call | retyped(targets, first, target), weight


FILE = RuleFile(
    ("dtype",),
    "aten_dtypes.yaml",
    "Which dtypes eager lets a written tensor have, where that differs from the default.",
    candidates,
    under_key("dtype", derive),
)

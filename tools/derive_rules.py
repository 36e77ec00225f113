"""Derive the dtype, overlap, out= and leak rules in yaml/ by running eager.

python -m tools.derive_rules            rewrite the files
python -m tools.derive_rules --check    compare, and exit 1 if a row is stale
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from harness.isolation import Crash, seeded_share

from . import dtype_rules, leak_rules, out_rules, overlap_rules
from .rule_files import Rows, RuleFile, probe_each

FILES = {
    "dtypes": dtype_rules.FILE,
    "overlaps": overlap_rules.FILE,
    "outs": out_rules.FILE,
    "leaks": leak_rules.LEAKS,
    "primitives": leak_rules.PRIMITIVES,
}


def derive(file: RuleFile, names: Sequence[str]) -> Rows:
    """An operator whose eager kernel crashes on a probe gets no row."""
    rows = {}
    for name, found in probe_each(file.derive, names).items():
        if isinstance(found, Crash):
            print(f"{file.name}: cannot probe {name}: {found.message}", file=sys.stderr)
        elif found is not None:
            rows[name] = found
    return rows


def stale_rows(file: RuleFile, share: float = 1.0, seed: int = 0) -> list[str]:
    """Derive that share of the listed operators, and of the others, again."""
    listed, candidates = file.read(), file.candidates()
    names = seeded_share([n for n in candidates if n in listed], share, seed)
    names += seeded_share([n for n in candidates if n not in listed], share, seed)
    derived = derive(file, names)
    return [
        f"{file.name}: {name} has {listed.get(name)}, but eager says {derived.get(name)}"
        for name in sorted({*names, *(listed.keys() - candidates)})
        if listed.get(name) != derived.get(name)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    stale = []
    for file in map(FILES.__getitem__, options.only):
        if options.check:
            stale += stale_rows(file)
        else:
            file.write(derive(file, file.candidates()))
    for line in stale:
        print(line)
    return 1 if stale else 0


if __name__ == "__main__":
    sys.exit(main())

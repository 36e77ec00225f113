"""Random programs of the writes that models make, through Inductor.

PYTHONPATH=tests python -m harness.ordinary_writes python:generated/aten stock --seeds 0:100

Few of these trouble functionalization. They meet what Inductor does afterwards: it puts writes
back in place, and computes each value as late as it can.
"""

import argparse
import importlib
import random
import re
import sys
from collections import Counter

import torch
import torch._inductor.config

from .implementations import economize, generated_module
from .refusals import OUTCOMES, RIGHT, failure, outcome_of
from .tensors import difference


@torch.library.custom_op("ordinary::blend", mutates_args=["x"])
def blend(x: torch.Tensor, y: torch.Tensor) -> None:
    x.copy_(x * 2 + y)


# Every tensor is 4x4. T is one of them, W one that may be transposed, V a new value, P a part
# with the same shape throughout a statement, D a dimension and N a number.
VALUES = """(T*2) (T+T) (T*1) T.clone() T.flip(D) T.t().clone() (T@eye) T.roll(1,D) T[order]
    (T-T.amax(0)) T.cumsum(D) torch.cat([T[2:],T[:2]]) torch.zeros_like(T) T.sort(1).values
    torch.ones(4,4).cumsum(0) torch.where(mask,T,T) T[1].repeat(4,1) T.tril() T.long().float()
    torch.stack(T.unbind(1)) torch.nn.functional.pad(T[:,1:],(0,1)) T.clamp(-9,9)"""
STATEMENTS = """WP.copy_(VP) WP.add_(VP) WP.fill_(N) W[two]=V[:2] W[:,two]=V[:,:2] W[two]+=N
    W[two,two]=N W[mask]=N W[T>N]=N W[mask[0]]=N W[1][mask[0]]=N W.masked_fill_(mask,N)
    W.index_add_(D,order,V) W.index_copy_(0,two,V[2:]) W.index_fill_(1,two,N)
    W.scatter_(1,order.expand(4,4)[:,:2],V) W.scatter_add_(0,two[:,None].expand(2,4),V)
    W.scatter_reduce_(0,two[:,None].expand(2,4),V,'amax') W.index_put_((two,),V[:2],True)
    W.copy_(V) a.copy_(V) b.copy_(V) W.add_(V) W.mul_(2) W.zero_() W.clamp_(-5,5) W.tril_()
    W.fill_diagonal_(N) W.cumsum_(0) W.masked_scatter_(mask,V) W.addmm_(V,eye)
    blend(W,V) blend(W,eye) blend(WP,VP) blend(WP,VP) torch._foreach_add_([W],[V])
    torch.add(V,1,out=T) out.append(V) out.append(T.sum(0)) out.append(TP.clone())
    out.append(T[1,1]*2)"""
PARTS = (
    ("[0]", "[2]", "[:,1]", "[:,3]", ".diagonal()"),
    ("[:2]", "[1:3]", "[::2]", "[:,2:].t()", "[:,1:3].t()"),
)


def generate(seed):
    rng, names, lines = random.Random(seed), ["a", "b"], []

    def filled(text, parts):
        choices = {
            "T": names + names[-1:] * 2,
            "W": ["T"] * 4 + ["T.t()"],
            "V": VALUES.split(),
            "P": parts,
            "D": "01",
            "N": [*map(str, range(-9, 9))],
        }
        return re.sub(
            "[WVPD]|[TN](?![a-z])",
            lambda m: filled(rng.choice(choices[m[0]]), parts),
            text,
        )

    for number in range(rng.randint(4, 9)):
        is_new = rng.random() < 0.25
        text = f"v{number}=V" if is_new else rng.choice(STATEMENTS.split())
        lines.append(filled(text, rng.choice(PARTS)))
        names += [f"v{number}"] * is_new
    uses = "{}", "{}", "{}@eye", "{}+1"
    return lines + [f"out.append({rng.choice(uses).format(v)})" for v in names[2:]]


def inputs():
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randperm(16, generator=generator).view(4, 4) for _ in range(3))
    indices = torch.tensor([3, 1]), torch.tensor([2, 0, 3, 1])
    return [a - 5.0, 8.0 - b, c > 7, *indices, torch.eye(4).roll(1, 0)]


def outcome(lines, backend):
    """None if eager refuses the program."""
    names = {"torch": torch, "blend": blend}
    body = "\n    ".join(["out = []", *lines, "return out"])
    exec(f"def program(a, b, mask, two, order, eye):\n    {body}", names)
    try:
        wanted = names["program"](*(eagers := inputs())), eagers
    except (RuntimeError, NameError):
        return None
    torch._dynamo.reset()
    try:
        got = torch.compile(names["program"], backend=backend)(*(own := inputs())), own
    except Exception as error:
        return outcome_of(failure(error))
    return outcome_of(difference(got, wanted))


def shrunk(lines, backend, kind):
    for number in reversed(range(len(lines))):
        if outcome(shorter := lines[:number] + lines[number + 1 :], backend) == kind:
            lines = shorter
    return lines


def report(implementation, seeds):
    """Whether all programs are right, or the implementation is stock."""
    module, counts = generated_module(implementation), Counter()
    backend = module.backend() if module else "inductor"
    for seed in seeds:
        # A forward pass that has a backward pass is not reordered.
        torch._inductor.config.reorder_for_locality = seed % 3 > 0
        if module:
            name = f"{module.runtime.__name__}.graphs.hazards.inductor"
            importlib.import_module(name).LARGE_BYTES = 0 if seed % 2 else 1 << 30
        counts[kind := outcome(generate(seed), backend)] += 1
        if module and kind not in (RIGHT, None):
            lines = shrunk(generate(seed), backend, kind)
            print(f"seed {seed} {kind}:", *lines, sep="\n    ", flush=True)
    print(implementation, ", ".join(f"{counts[kind]} {kind}" for kind in OUTCOMES))
    return not module or counts.keys() <= {RIGHT, None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("implementations", nargs="+", help="python:DIR, stock, or both")
    parser.add_argument("--seeds", default="0:100", metavar="FIRST:END")
    options = parser.parse_args()
    economize()
    seeds = range(*map(int, options.seeds.split(":")))
    met = [report(each, seeds) for each in options.implementations]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())

"""The statements of random aliasing programs, by feature.

A proposal may be invalid: the generator runs it, and drops what eager refuses or does
not define.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch


class Step(NamedTuple):
    """One line. `writes` pairs each written variable with those read to write it.

    constant: stores one value, so the target may overlap itself. elementwise: may read
    the very elements that it writes. general: may read none of them. resizing: may
    read nothing in the target's storage. `unfilled` is resized and not written, so its
    storage must not grow.
    """

    source: str
    writes: tuple[tuple[str, tuple[str, ...]], ...] = ()
    how: Literal["constant", "elementwise", "general", "resizing"] = "elementwise"
    unfilled: str | None = None


class Draw:
    """What a proposal works with: a chosen variable `x`, and a name for its result."""

    def __init__(
        self, rng: random.Random, variables: dict[str, torch.Tensor], new: str
    ) -> None:
        self.rng, self.variables, self.new = rng, variables, new
        names = list(variables)
        self.x = rng.choice(names[-2:] if rng.random() < 0.5 else names)
        self.tensor = variables[self.x]
        self.shape = tuple(self.tensor.shape)

    def define(self, suffix: str) -> Step:
        return Step(f"{self.new} = {self.x}{suffix}")

    def write(self, source: str, *reads: str, how: str = "elementwise") -> Step:
        return Step(source, ((self.x, reads),), how)

    def one(self, *choices: object) -> object:
        return self.rng.choice(choices)

    def number(self) -> int:
        return self.rng.choice((-3, -2, -1, 1, 2, 3, 5, 7))

    def dim(self) -> int:
        rank = max(len(self.shape), 1)
        return self.rng.randrange(-rank, rank)

    def size(self, dim: int) -> int:
        return max(self.shape[dim], 1) if self.shape else 1

    def other(self) -> str:
        """Mostly a variable that broadcasts to `x`."""
        names = list(self.variables)
        fitting = [n for n in names if n != self.x and self._fits(self.variables[n])]
        return self.rng.choice(fitting if fitting and self.chance(0.85) else names)

    def _fits(self, other: torch.Tensor) -> bool:
        pairs = zip(reversed(other.shape), reversed(self.shape), strict=False)
        return other.dim() <= len(self.shape) and all(a in (1, b) for a, b in pairs)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def factors(self) -> tuple[int, ...]:
        """Another shape with as many elements."""
        left, sizes = self.tensor.numel(), []
        for _ in range(self.rng.randrange(3) if left else 0):
            sizes.append(self.one(*(n for n in range(1, left + 1) if left % n == 0)))
            left //= sizes[-1]
        return (*sizes, -1 if self.chance(0.3) else left)

    def small_shape(self) -> tuple[int, ...]:
        return tuple(self.rng.randint(1, 4) for _ in range(self.rng.randint(1, 2)))

    def geometry(self, of: torch.Tensor) -> tuple[tuple, tuple, int]:
        """Sizes, strides and an offset that mostly lie within the storage of `of`."""
        sizes = self.small_shape()
        strides = tuple(self.one(0, 1, 1, 2, 3, 4) for _ in sizes)
        extent = 1 + sum((n - 1) * s for n, s in zip(sizes, strides, strict=True))
        room = of.untyped_storage().nbytes() // of.element_size() - extent
        return sizes, strides, self.rng.randint(0, max(room, 0))


Proposal = Callable[[Draw], Step]
PROPOSALS: dict[str, list[Proposal]] = defaultdict(list)


def feature(name: str, weight: int = 1) -> Callable[[Proposal], Proposal]:
    def register(proposal: Proposal) -> Proposal:
        PROPOSALS[name] += [proposal] * weight
        return proposal

    return register


@feature("views", 2)
def select(d: Draw) -> Step:
    dim = d.dim()
    return d.define(f".select({dim}, {d.rng.randrange(-d.size(dim), d.size(dim))})")


@feature("views", 3)
def subscript(d: Draw) -> Step:
    def part(size: int) -> str:
        start = d.rng.randrange(max(size, 1))
        stop = d.rng.randint(start + (not d.chance(0.05)), size + 1)
        return d.one(":", f"{start}:{stop}", f"{start}::2", f":{stop}", "-2:", "None")

    return d.define(f"[{', '.join(map(part, d.shape[: d.one(1, 2)])) or '...'}]")


@feature("views", 2)
def reorder(d: Draw) -> Step:
    order = tuple(d.rng.sample(range(len(d.shape)), len(d.shape)))
    pair = f"({d.dim()}, {d.dim()})"
    return d.define(
        d.one(f".permute({order})", f".transpose{pair}", f".movedim{pair}", ".t()")
    )


@feature("views", 2)
def regroup(d: Draw) -> Step:
    squeezes = (".squeeze()", f".squeeze({d.dim()})", f".unsqueeze({d.dim()})")
    return d.define(f".view({d.factors()})" if d.chance(0.6) else d.one(*squeezes))


@feature("views")
def diagonal(d: Draw) -> Step:
    return d.define(f".diagonal({d.one(-1, 0, 0, 1)}, {d.dim()}, {d.dim()})")


@feature("detach")
def detach(d: Draw) -> Step:
    return d.define(".detach()")


@feature("data")
def data(d: Draw) -> Step:
    return d.define(".data")


@feature("expand")
def expand(d: Draw) -> Step:
    sizes = [d.one(1, 2, 3) if size == 1 else d.one(size, -1) for size in d.shape]
    return d.define(f".expand({(*d.one((), (1,), (2,), (3,)), *sizes)})")


@feature("unfold")
def unfold(d: Draw) -> Step:
    dim = d.dim()
    return d.define(
        f".unfold({dim}, {d.rng.randint(1, d.size(dim))}, {d.one(1, 2, 3)})"
    )


@feature("multi_output", 2)
def pieces(d: Draw) -> Step:
    dim = d.dim()
    cut = d.rng.randint(1, d.size(dim))
    call = d.one(
        f".unbind({dim})",
        f".split({cut}, {dim})",
        f".split([{cut}, {d.size(dim) - cut}], {dim})",
        f".chunk(2, {dim})",
        f".tensor_split(2, {dim})",
        f".unsafe_split({cut}, {dim})",
    )
    if d.chance(0.5):
        return Step(f"{d.new}, *_, {d.new}_last = {d.x}{call}")
    return d.define(f"{call}[{d.one(0, 1, -1)}]")


@feature("reshape", 2)
def view_or_copy(d: Draw) -> Step:
    reshape = f".reshape({d.factors()})"
    return d.define(d.one(reshape, reshape, ".contiguous()", ".flatten()"))


@feature("as_strided")
def as_strided(d: Draw) -> Step:
    return d.define(f".as_strided{d.geometry(d.tensor)[: d.one(2, 3, 3)]}")


@feature("conj_neg", 2)
def conj_neg(d: Draw) -> Step:
    if d.chance(0.2):
        return Step(f"{d.new} = torch._neg_view({d.x})")
    if d.chance(0.2):
        name = "view_as_real" if d.tensor.is_complex() else "view_as_complex"
        return Step(f"{d.new} = torch.{name}({d.x})")
    if not d.tensor.is_complex():
        return d.define(".resolve_neg()")
    return d.define(d.one(".conj()", ".conj()", ".real", ".imag", ".resolve_conj()"))


@feature("view_dtype")
def view_dtype(d: Draw) -> Step:
    # Floats are never read as integers: eager does not define the sign of a zero.
    if d.tensor.is_floating_point() or d.tensor.is_complex():
        return d.define(f".view(torch.{d.one('float32', 'complex64')})")
    return d.define(f".view(torch.{d.one('int16', 'int32', 'int64')})")


@feature("inplace_views", 2)
def inplace_view(d: Draw) -> Step:
    squeezes = ("squeeze_()", f"squeeze_({d.dim()})", f"unsqueeze_({d.dim()})")
    return Step(
        f"{d.x}.{d.one('t_()', f'transpose_({d.dim()}, {d.dim()})', *squeezes)}"
    )


@feature("as_strided_")
def as_strided_(d: Draw) -> Step:
    return Step(f"{d.x}.as_strided_{d.geometry(d.tensor)}")


@feature("resize")
def resize(d: Draw) -> Step:
    shape = d.small_shape()
    if math.prod(shape) <= d.tensor.numel() and d.chance(0.7):
        return Step(f"{d.x}.resize_({shape})", unfilled=d.x)
    return Step(f"{d.x}.resize_({shape}).fill_({d.number()})")


@feature("resize")
def resized_out(d: Draw) -> Step:
    other = d.one(*d.variables)
    return d.write(f"torch.neg({other}, out={d.x}.resize_(0))", other, how="resizing")


@feature("set")
def set_(d: Draw) -> Step:
    alike = [n for n, t in d.variables.items() if t.dtype == d.tensor.dtype]
    return Step(f"{d.x}.set_({d.one('', *alike, *alike)})")


@feature("pure", 3)
def pure(d: Draw) -> Step:
    same_dtype = f".sum({d.dim()}, dtype={d.tensor.dtype})"
    return d.define(d.one(".clone()", " * 2", f" + {d.other()}", same_dtype))


@feature("mutations", 3)
def scalar_update(d: Draw) -> Step:
    turn = "mul_(1j)" if d.tensor.is_complex() else "neg_()"
    return d.write(f"{d.x}.{d.one(f'add_({d.number()})', 'mul_(2)', turn)}")


@feature("mutations", 2)
def fill(d: Draw) -> Step:
    call = d.one(f"fill_({d.number()})", f"fill_({d.number()})", "zero_()")
    return d.write(f"{d.x}.{call}", how="constant")


@feature("mutations", 3)
def tensor_update(d: Draw) -> Step:
    other = d.other()
    return d.write(f"{d.x}.{d.one('add_', 'sub_', 'mul_', 'copy_')}({other})", other)


@feature("mutations")
def assignment(d: Draw) -> Step:
    where = d.one("0", "-1", "1:", "::2", "..., 0", "[0]")
    return d.write(f"{d.x}[{where}] {d.one('=', '+=')} {d.number()}")


@feature("mutations")
def scan(d: Draw) -> Step:
    return d.write(f"{d.x}.cumsum_({d.dim()})")


@feature("out", 2)
def out(d: Draw) -> Step:
    a, b = d.other(), d.other()
    shape = f"{a}.expand({d.x}.shape)"
    if d.chance(0.3):
        source = f"torch.cumsum({shape}, {d.dim()}, out={d.x})"
        return d.write(source, a, how="general")
    return d.write(f"torch.add({shape}, {b}, out={d.x})", a, b)


@feature("foreach")
def foreach(d: Draw) -> Step:
    second, other = d.one(*d.variables), d.other()
    targets = f"[{d.x}, {second}]"
    if d.chance(0.5):
        source = f"torch._foreach_add_({targets}, {d.number()})"
        return Step(source, ((d.x, ()), (second, ())))
    source = f"torch._foreach_add_({targets}, [{other}, {second}])"
    return Step(source, ((d.x, (other,)), (second, ())))

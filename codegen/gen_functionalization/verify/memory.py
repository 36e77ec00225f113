"""Tensors as bytes at addresses: what a call changed, and what its results share.

Bytes show writes that move no version counter, and hold a NaN equal to itself.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.python.compat.bindings import _C
from ..runtime.python.compat.dispatch import key_set
from ..runtime.python.compat.tensors import storage_key
from ..runtime.python.core.geometry import Geometry, geometry_of

# A copy of a larger tensor could exhaust the program's memory.
LARGEST_COPY = 1 << 30

_WRAPPER_BITS = key_set(
    ["Python", "Functionalize", "FuncTorchBatched", "FuncTorchGradWrapper"]
).raw_repr()
_COMPRESSED = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class Part(NamedTuple):
    """The memory of a strided tensor. It keeps the storage, which a call may take away."""

    storage: torch.UntypedStorage
    geometry: Geometry

    @classmethod
    def of(cls, tensor: Tensor) -> Part:
        return cls(tensor.untyped_storage(), geometry_of(tensor))

    @property
    def is_allocated(self) -> bool:
        end = self.geometry.span[1]
        return not self.geometry.is_empty and end <= self.storage.nbytes()

    @property
    def start(self) -> int:
        return self.storage.data_ptr() + self.geometry.span[0]

    def equals(self, other: Part) -> bool:
        return self.start == other.start and self.geometry.same_layout(other.geometry)

    def overlaps(self, other: Part) -> bool:
        """By address, as several storages may lie on one NumPy array."""
        if self.storage.device != other.storage.device:
            return False
        shift = other.storage.data_ptr() - self.storage.data_ptr()
        return self.geometry.in_bytes().shares_elements(other.geometry.in_bytes(shift))

    def bytes_on(self, storage: torch.UntypedStorage, shift: int = 0) -> Tensor:
        """Its bytes in that storage, `shift` further on. A repeated element is taken once."""
        flat = self.geometry.in_bytes(shift)
        size = [
            n if step else 1 for n, step in zip(flat.size, flat.stride, strict=True)
        ]
        return tensor_on(storage, flat.reshaped(size, flat.stride, flat.offset))


def tensor_on(storage: torch.UntypedStorage, geometry: Geometry) -> Tensor:
    blank = torch.empty(0, dtype=geometry.dtype, device=storage.device)
    return blank.set_(storage, geometry.offset, geometry.size, geometry.stride)


def is_readable(tensor: Tensor) -> bool:
    """Whether it has values of its own now, unlike a fake, lazy or wrapping tensor."""
    if _C._dispatch_keys(tensor).raw_repr() & _WRAPPER_BITS:
        return False
    if tensor.is_cuda:  # While a graph is captured, no kernel runs.
        return not torch.cuda.is_current_stream_capturing()
    return tensor.is_cpu or tensor.device.type not in ("meta", "lazy", "xla")


def parts_of(tensor: Tensor) -> list[Part]:
    """One, or several for a sparse tensor, or none for a layout that hides its memory."""
    if tensor.is_nested:
        return [Part.of(piece) for piece in tensor.unbind()]
    if tensor.layout is torch.strided:
        return [Part.of(tensor)]
    return [Part.of(getattr(tensor, p)()) for p in _COMPRESSED.get(tensor.layout, ())]


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class Snapshot:
    """One tensor of the argument `name`, as it was before a call."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor
        self.parts = parts_of(tensor)
        self.capacity = sum(part.storage.nbytes() for part in self.parts)
        self.copies = [_copy_of(part) for part in self.parts]

    @property
    def nbytes(self) -> int:
        return sum(copy.numel() for copy in self.copies if copy is not None)

    @property
    def is_too_large(self) -> bool:
        pairs = zip(self.parts, self.copies, strict=True)
        return any(copy is None and part.is_allocated for part, copy in pairs)

    def has_moved(self) -> bool:
        """Whether it has other sizes, strides or memory than before."""
        now = self.parts_now()
        return len(now) != len(self.parts) or not all(map(_is_same, now, self.parts))

    def is_rearranged(self) -> bool:
        """Whether it became another view of the same values, as by `t_()`."""
        kept = storages_of(self.tensor) == {storage_key(p.storage) for p in self.parts}
        return kept and self.nbytes > 0 and self.has_moved() and not self.has_changed()

    def has_changed(self, apart_from: Iterable[Snapshot] = ()) -> bool:
        """Whether some byte of it differs that none of those others holds."""
        others = [p for each in apart_from for p in (*each.parts, *each.parts_now())]
        return any(
            _differs(part, copy, others)
            for part, copy in zip(self.parts, self.copies, strict=True)
            if copy is not None
        )

    def parts_now(self) -> list[Part]:
        return parts_of(self.tensor)

    def overlaps(self, other: Snapshot) -> bool:
        return any(a.overlaps(b) for a in self.parts for b in other.parts)


def storages_of(tensor: Tensor) -> set[int]:
    return {storage_key(part.storage) for part in parts_of(tensor)}


def _is_same(a: Part, b: Part) -> bool:
    is_there = storage_key(a.storage) == storage_key(b.storage)
    return is_there and a.geometry.same_elements(b.geometry)


def _copy_of(part: Part) -> Tensor | None:
    if not part.is_allocated:
        return None
    data = part.bytes_on(part.storage)
    return data.clone() if data.numel() <= LARGEST_COPY else None


def _differs(part: Part, before: Tensor, others: list[Part]) -> bool:
    if not part.is_allocated:
        return True
    now = part.bytes_on(part.storage)
    if torch.equal(now, before):
        return False
    covering = [other for other in others if other.overlaps(part)]
    if not covering:
        return True
    if any(other.equals(part) for other in covering):
        return False
    spans = [
        (each.storage.data_ptr(), each.geometry.span) for each in (part, *covering)
    ]
    start = min(address + span[0] for address, span in spans)
    end = max(address + span[1] for address, span in spans)
    marks = torch.zeros(end - start, dtype=torch.uint8, device=now.device)

    def marks_of(each: Part) -> Tensor:
        return each.bytes_on(marks.untyped_storage(), each.storage.data_ptr() - start)

    for other in covering:
        marks_of(other).fill_(1)
    covered = marks_of(part)
    return bool(((now != before) & (covered == 0)).any())

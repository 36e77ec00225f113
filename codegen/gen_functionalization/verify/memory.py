"""Tensors as bytes at addresses: what a call changed, and what its results share.

Bytes show writes that move no version counter, and hold a NaN equal to itself.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.python.compat.tensors import storage_key

# A copy of a larger tensor could exhaust the program's memory.
LARGEST_COPY = 1 << 30

_COMPRESSED = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class Place(NamedTuple):
    """Where a strided tensor lies. It keeps the storage, which a call may take away."""

    storage: torch.UntypedStorage
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Place:
        size, offset = tuple(tensor.shape), int(tensor.storage_offset())
        return cls(
            tensor.untyped_storage(), tensor.dtype, size, tensor.stride(), offset
        )

    @property
    def length(self) -> int:
        """The bytes from its first element to the end of its last."""
        if 0 in self.size:
            return 0
        steps = zip(self.size, self.stride, strict=True)
        return (1 + sum((n - 1) * step for n, step in steps)) * self.dtype.itemsize

    @property
    def start(self) -> int:
        return self.storage.data_ptr() + self.offset * self.dtype.itemsize

    @property
    def is_allocated(self) -> bool:
        end = self.offset * self.dtype.itemsize + self.length
        return self.length > 0 and end <= self.storage.nbytes()

    @property
    def layout(self) -> tuple[Any, ...]:
        steps = [s for n, s in zip(self.size, self.stride, strict=True) if n > 1]
        return self.dtype, self.size, steps

    def equals(self, other: Place) -> bool:
        return self.layout == other.layout and self.start == other.start

    def overlaps(self, other: Place) -> bool:
        """By their ranges of addresses, so interleaved tensors overlap too."""
        if self.storage.device != other.storage.device:
            return False
        end = min(self.start + self.length, other.start + other.length)
        return max(self.start, other.start) < end

    def bytes_in(self, storage: torch.UntypedStorage, start: int) -> Tensor:
        """Its bytes, were it to start there. A repeated element is taken once."""
        width = self.dtype.itemsize
        size = [
            n if step else 1 for n, step in zip(self.size, self.stride, strict=True)
        ]
        stride = [step * width for step in self.stride]
        blank = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return blank.set_(storage, start, [*size, width], [*stride, 1])

    def bytes_on(self, storage: torch.UntypedStorage) -> Tensor:
        return self.bytes_in(storage, self.offset * self.dtype.itemsize)


def places_of(tensor: Tensor) -> list[Place]:
    """One, or several for a sparse tensor, or none for a layout that hides its memory."""
    if tensor.is_nested:
        return [Place.of(piece) for piece in tensor.unbind()]
    if tensor.layout is torch.strided:
        return [Place.of(tensor)]
    return [Place.of(getattr(tensor, p)()) for p in _COMPRESSED.get(tensor.layout, ())]


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class Snapshot:
    """One tensor of the argument `name`, as it was before a call."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor
        self.places = places_of(tensor)
        self.capacity = sum(place.storage.nbytes() for place in self.places)
        self.copies = [_copy_of(place) for place in self.places]

    @property
    def nbytes(self) -> int:
        return sum(copy.numel() for copy in self.copies if copy is not None)

    @property
    def is_too_large(self) -> bool:
        pairs = zip(self.places, self.copies, strict=True)
        return any(copy is None and place.is_allocated for place, copy in pairs)

    def has_moved(self) -> bool:
        """Whether it has other sizes, strides or memory than before."""
        return _identities(places_of(self.tensor)) != _identities(self.places)

    def is_rearranged(self) -> bool:
        """Whether it became another view of the same values, as by `t_()`."""
        kept = storages_of(self.tensor) == {storage_key(p.storage) for p in self.places}
        return kept and self.nbytes > 0 and self.has_moved() and not self.has_changed()

    def has_changed(self, apart_from: Iterable[Snapshot] = ()) -> bool:
        """Whether some byte of it differs that none of those others holds."""
        others = [p for each in apart_from for p in (*each.places, *each.places_now())]
        return any(
            _differs(place, copy, others)
            for place, copy in zip(self.places, self.copies, strict=True)
            if copy is not None
        )

    def places_now(self) -> list[Place]:
        return places_of(self.tensor)

    def overlaps(self, other: Snapshot) -> bool:
        return any(a.overlaps(b) for a in self.places for b in other.places)


def storages_of(tensor: Tensor) -> set[int]:
    return {storage_key(place.storage) for place in places_of(tensor)}


def _identities(places: list[Place]) -> list[Any]:
    return [(storage_key(p.storage), p.offset, p.layout) for p in places]


def _copy_of(place: Place) -> Tensor | None:
    if not place.is_allocated:
        return None
    data = place.bytes_on(place.storage)
    return data.clone() if data.numel() <= LARGEST_COPY else None


def _differs(place: Place, before: Tensor, others: list[Place]) -> bool:
    if not place.is_allocated:
        return True
    now = place.bytes_on(place.storage)
    if torch.equal(now, before):
        return False
    covering = [other for other in others if other.overlaps(place)]
    if not covering:
        return True
    if any(other.equals(place) for other in covering):
        return False
    start = min(each.start for each in (place, *covering))
    end = max(each.start + each.length for each in (place, *covering))
    marks = torch.zeros(end - start, dtype=torch.uint8, device=now.device)
    for other in covering:
        other.bytes_in(marks.untyped_storage(), other.start - start).fill_(1)
    covered = place.bytes_in(marks.untyped_storage(), place.start - start)
    return bool(((now != before) & (covered == 0)).any())

"""A strided view of memory, whatever object it came from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Memory(NamedTuple):
    """A strided view of memory, which stays allocated while `owner` is held."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    dtype: str  # as NumPy and torch spell it, such as "bfloat16"
    read_only: bool
    owner: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def contiguous(self) -> bool:
        packed = packed_strides(self.shape, self.itemsize)
        axes = zip(self.shape, self.strides, packed, strict=True)
        return all(stride == wanted for size, stride, wanted in axes if size > 1)

    @property
    def extent(self) -> range:
        """The addresses from its first byte to its last, if it has any."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        below, both = sum(reach for reach in reaches if reach < 0), sum(reaches)
        return range(self.address + below, self.address + both - below + self.itemsize)

    @property
    def repeats(self) -> bool:
        """Whether elements may share bytes, as after broadcasting."""
        reach = self.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False


def spans(views: Sequence[Memory]) -> list[tuple[range, list[int]]]:
    """Group views that interleave: each group's addresses and positions. Empty ones are in none."""
    extents = {number: view.extent for number, view in enumerate(views) if 0 not in view.shape}
    groups: list[tuple[range, list[int]]] = []
    for number, span in sorted(extents.items(), key=lambda entry: entry[1].start):
        members: list[int] = []
        if groups and span.start < groups[-1][0].stop:
            earlier, members = groups.pop()
            span = range(earlier.start, max(earlier.stop, span.stop))
        members.append(number)
        groups.append((span, members))
    return groups


def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

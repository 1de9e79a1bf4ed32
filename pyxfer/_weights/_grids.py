"""From strided blocks on two sides to grids. This is arithmetic only."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pyxfer._weights._boxes import Numbers, repeat, runs

_FEW_PIECES = 64  # a field for each of so many costs less than another transfer


class Side(NamedTuple):
    """Where some blocks lie: each one's region, its first element's offset, and its strides."""

    region: Numbers
    base: Numbers
    strides: Numbers

    def take(self, which: Any) -> Side:
        return Side(*(column[which] for column in self))


class Blocks(NamedTuple):
    """Each has a piece of `length` bytes for every index of its `shape`."""

    length: Numbers
    shape: Numbers
    local: Side
    remote: Side

    def take(self, which: Any) -> Blocks:
        sides = self.local.take(which), self.remote.take(which)
        return Blocks(self.length[which], self.shape[which], *sides)

    def merged(self) -> Blocks:
        """Grow the pieces along the axes that are contiguous on both sides."""
        length, shape, rows = self.length.copy(), self.shape.copy(), np.arange(len(self.length))
        for axis in np.argsort(self.remote.strides, axis=1).T:
            here, there = self.local.strides[rows, axis], self.remote.strides[rows, axis]
            factor = np.where((here == length) & (there == length), shape[rows, axis], 1)
            length *= factor
            shape[rows, axis] //= factor
        return self._replace(length=length, shape=shape)

    def spelled_out(self) -> tuple[Blocks, Numbers]:
        """A block for each piece, and which block that came from."""
        which, turns = repeat(self.shape.prod(axis=1))
        pieces = self.take(which)
        for axis in reversed(range(self.shape.shape[1])):
            turns, index = np.divmod(turns, pieces.shape[:, axis])
            for side in pieces.local, pieces.remote:
                side.base[:] += index * side.strides[:, axis]
        return pieces, which


def packed_like(strides: Numbers, shape: Numbers, itemsizes: Numbers) -> Numbers:
    """Strides with no gaps, for axes in the order that `strides` has them."""
    order = np.argsort(abs(strides), axis=1)
    sizes, packed = np.take_along_axis(shape, order, axis=1), np.empty_like(shape)
    np.put_along_axis(packed, order, sizes.cumprod(axis=1) // sizes * itemsizes[:, None], axis=1)
    return packed


def grids(blocks: Blocks, groups: Numbers) -> Iterator[tuple[int, Numbers, int]]:
    """Yield a group, rows of pyxfer_field, and a count n: the indexes on both sides are 0 to n - 1.

    Each block's longest axis goes to the indexes, and blocks with as many share a grid.
    """
    blocks, rows = blocks.merged(), np.arange(len(groups))
    ascends = (blocks.local.strides >= 0) & (blocks.remote.strides >= 0)
    sizes = np.where(ascends, blocks.shape, 1)  # a field's stride has no sign
    axes = sizes.argmax(axis=1)
    counts, pieces = sizes[rows, axes], blocks.shape.prod(axis=1)
    for run in runs(groups, counts):
        if pieces[run].sum() <= _FEW_PIECES:
            counts[run] = 1
    blocks.shape[rows, axes] //= counts
    fields, which = blocks.spelled_out()
    counts, groups, columns = counts[which], groups[which], list[Numbers]()
    for side in fields.local, fields.remote:
        columns += side.region, side.base, side.strides[np.arange(len(which)), axes[which]]
    table = np.column_stack([*columns, fields.length])
    table[counts == 1, 2::3] = 0
    for run in runs(groups, counts):
        yield int(groups[run[0]]), table[run], int(counts[run[0]])

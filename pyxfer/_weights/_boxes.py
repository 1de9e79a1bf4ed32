"""Boxes of tensors' elements: cutting them, and sharing them out. This is arithmetic only.

A box's corners are indexes into the full tensor. All boxes of one list have equally many axes: a
tensor with fewer gets more of size 1.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
Holding = tuple[Numbers, Numbers]  # the corners of what one rank has of each tensor

_CUTS_FOR_EACH_HOLDER = 8
_ROUND_SIZE = 256


class Boxes(NamedTuple):
    tensor: Numbers  # its number at the destination
    chunk: Numbers  # the unit in which the destination counts what has come
    start: Numbers
    stop: Numbers

    @property
    def shape(self) -> Numbers:
        return self.stop - self.start

    def nbytes(self, itemsizes: Numbers) -> Numbers:
        return np.asarray(self.shape.prod(axis=1) * itemsizes[self.tensor])

    def take(self, which: Any) -> Boxes:
        return Boxes(*(column[which] for column in self))

    def encode(self) -> bytes:
        return np.column_stack(self).tobytes()


def decode(record: bytes, axes: int) -> Boxes:
    table = np.frombuffer(record, np.int64).reshape(-1, 2 + 2 * axes)
    return Boxes(table[:, 0], table[:, 1], table[:, 2 : 2 + axes], table[:, 2 + axes :])


def join(lists: Sequence[Boxes]) -> Boxes:
    return Boxes(*map(np.concatenate, zip(*lists, strict=True)))


def with_axes(table: Numbers, axes: int, fill: int) -> Numbers:
    return np.pad(
        table[:, :axes], ((0, 0), (0, max(axes - table.shape[1], 0))), constant_values=fill
    )


def repeat(counts: Numbers) -> tuple[Numbers, Numbers]:
    """Each position as often as its count says, and which of those times it is."""
    positions = np.repeat(np.arange(len(counts)), counts)
    return positions, np.arange(len(positions)) - (np.cumsum(counts) - counts)[positions]


def runs(*keys: NDArray[Any]) -> Iterator[Numbers]:
    """The positions that have equal keys, in the order of the first key and then the others."""
    if len(order := np.lexsort(keys[::-1])):
        changes = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
        yield from np.split(order, np.flatnonzero(changes) + 1)


def split(boxes: Boxes, itemsizes: Numbers, most: int) -> Boxes:
    """Cut boxes, along their first axes where that will do, until none has over `most` bytes."""
    for axis in range(boxes.start.shape[1]):
        sizes = boxes.shape[:, axis]
        steps = np.maximum(most // (boxes.nbytes(itemsizes) // sizes), 1)
        counts = -(-sizes // steps)
        which, turns = repeat(counts)
        boxes, steps = boxes.take(which), steps[which]
        boxes.start[:, axis] += turns * steps
        boxes.stop[:, axis] = np.minimum(boxes.stop[:, axis], boxes.start[:, axis] + steps)
    return boxes


def chunks(holding: Holding, itemsizes: Numbers, size: int) -> Boxes:
    """All that a rank holds, in chunks of about `size` bytes.

    An arrival has a bit for each unit that divides all its pieces. So tensors of odd sizes, such as
    scalars, get chunks of their own.
    """
    start, stop = holding
    sizes, lists, first = (stop - start).prod(axis=1) * itemsizes, [], 0
    for is_odd in False, True:
        tensors = np.flatnonzero((sizes > 0) & ((sizes % _ROUND_SIZE > 0) == is_odd))
        whole = Boxes(tensors, tensors, start[tensors], stop[tensors])
        nbytes = (boxes := split(whole, itemsizes, _rounded(size // 4))).nbytes(itemsizes)
        lists.append(boxes._replace(chunk=first + (np.cumsum(nbytes) - nbytes) // size))
        first = -(-int(nbytes.sum()) // size)
    return join(lists)


def _rounded(size: int) -> int:
    return max(size // 4096, 1) * 4096


def _cut_out(boxes: Boxes, holding: Holding) -> tuple[Boxes, Boxes]:
    """What lies within the holding, and what does not."""
    start = np.maximum(boxes.start, holding[0][boxes.tensor])
    stop = np.minimum(boxes.stop, holding[1][boxes.tensor])
    meets = (start < stop).all(axis=1)
    inside, outside = boxes.take(meets), [boxes.take(~meets)]
    start, stop = start[meets], stop[meets]
    for axis in range(start.shape[1]):
        below = inside.take(has_below := inside.start[:, axis] < start[:, axis])
        above = inside.take(has_above := inside.stop[:, axis] > stop[:, axis])
        below.stop[:, axis], above.start[:, axis] = start[has_below, axis], stop[has_above, axis]
        inside.start[:, axis], inside.stop[:, axis] = start[:, axis], stop[:, axis]
        outside += below, above
    return inside, join(outside)


def share(
    boxes: Boxes, itemsizes: Numbers, holdings: Sequence[Holding]
) -> tuple[list[Boxes], Boxes]:
    """Give each element to one rank that holds it. Returns each rank's boxes, and nobody's."""
    cells = [boxes.take(slice(0))]
    # The smallest first, so that larger ranks hold those cells too, and can take a share of them.
    for holding in sorted(holdings, key=lambda one: int((one[1] - one[0]).prod(axis=1).sum())):
        inside, boxes = _cut_out(boxes, holding)
        cells.append(inside)
    found = join(cells)
    if not len(found.tensor):
        return [found] * len(holdings), boxes
    is_shared = _holders(found, holdings).sum(axis=0) > 1
    shared = found.take(is_shared)
    most = int(shared.nbytes(itemsizes).sum()) // (_CUTS_FOR_EACH_HOLDER * len(holdings))
    found = join([found.take(~is_shared), split(shared, itemsizes, _rounded(most))])

    holders, nbytes = _holders(found, holdings), found.nbytes(itemsizes)
    turn = np.zeros(len(nbytes), np.int64)
    for run in runs(*np.packbits(holders, axis=0)):  # equal parts for ranks that hold the same
        some, count = nbytes[run], holders[:, run[0]].sum()
        turn[run] = (np.cumsum(some) - some / 2) * count // some.sum()
    shares = []
    for holds in holders:
        shares.append(found.take(holds & (turn == 0)))
        turn -= holds
    return shares, boxes


def _holders(boxes: Boxes, holdings: Sequence[Holding]) -> NDArray[np.bool_]:
    """For each rank and box, whether that rank holds all of it."""
    return np.array(
        [
            ((start[boxes.tensor] <= boxes.start) & (stop[boxes.tensor] >= boxes.stop)).all(axis=1)
            for start, stop in holdings
        ]
    )

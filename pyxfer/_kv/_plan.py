"""From two layouts and two lists of pages to one grid. This is arithmetic only."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyxfer._errors import InvalidError
from pyxfer._kv._layout import Layout, Part

Words = NDArray[np.uint64]

_FIELD_COST = 32  # a generous price for a field, in pieces


class _Axis(NamedTuple):
    name: str
    size: int
    local_stride: int
    remote_stride: int


class _Fields(NamedTuple):
    unit: int  # tokens for each pair of indexes
    table: Words  # rows of pyxfer_field, layer after layer
    starts: list[int]  # each layer's first row, then the end


class _Grid(NamedTuple):
    table: Words  # rows of pyxfer_field
    local_indexes: Words
    remote_indexes: Words

    @property
    def pieces(self) -> int:
        return len(self.table) * len(self.local_indexes)

    def spelled_out(self) -> Words:
        """Return a field for each piece."""
        rows = np.repeat(self.table[:, None], len(self.local_indexes), axis=1)
        rows[..., 1] += rows[..., 2] * self.local_indexes
        rows[..., 4] += rows[..., 5] * self.remote_indexes
        return rows.reshape(-1, 7)


class Plan:
    """How bytes move between two caches. Making one refuses layouts that do not fit."""

    def __init__(self, local: Layout, remote: Layout) -> None:
        self.local, self.remote = local, remote
        self.layers = _shared_layers(local, remote)
        self._pairs = [
            (local.layers[n - local.layer_numbers[0]], remote.layers[n - remote.layer_numbers[0]])
            for n in self.layers
        ]
        for number, pair in zip(self.layers, self._pairs, strict=True):
            _check_layer(number, *pair)
        self._heads = _shared_heads(local, remote)
        self._fields: dict[int, _Fields] = {}

    def grid(
        self,
        pages: NDArray[np.int64],
        remote_pages: NDArray[np.int64],
        tokens: range,
        layers: range,
    ) -> _Grid:
        """`layers` lie within `self.layers`."""
        even = self._even_grid(pages, remote_pages, tokens, layers)
        # A partly filled page makes all pieces small. Where that multiplies them, move the whole
        # pages and the ragged ends each in their own unit, with a field for every piece.
        if len(spans := self._spans(tokens)) > 1:
            grids = [self._even_grid(pages, remote_pages, span, layers) for span in spans]
            if _FIELD_COST * sum(grid.pieces for grid in grids) <= even.pieces:
                zero = np.zeros(1, np.uint64)
                return _Grid(np.concatenate([grid.spelled_out() for grid in grids]), zero, zero)
        return even

    def ranges(
        self, pages: NDArray[np.int64], tokens: range, layers: range, addresses: dict[int, int]
    ) -> tuple[Words, Words]:
        """The addresses, in order, and the lengths of the local pieces, given the regions'."""
        starts, lengths = [], []
        for span in self._spans(tokens):
            table, indexes, _ = self._even_grid(pages, pages, span, layers)
            bases = table[:, 1] + np.array([addresses[key] for key in table[:, 0].tolist()], "u8")
            starts.append((bases[:, None] + table[:, 2:3] * np.sort(indexes)).ravel())
            lengths.append(np.repeat(table[:, 6], len(indexes)))
        joined = np.concatenate(starts)
        order = np.argsort(joined, kind="stable")  # which is quick on runs that are sorted
        return joined[order], np.concatenate(lengths)[order]

    def _spans(self, tokens: range) -> list[range]:
        """Split the ragged ends from the whole pages."""
        step = math.gcd(self.local.page_size, self.remote.page_size)
        whole = range(tokens.start + -tokens.start % step, tokens.stop - tokens.stop % step)
        spans = range(tokens.start, whole.start), whole, range(whole.stop, tokens.stop)
        return [span for span in spans if span] if whole else [tokens]

    def _even_grid(
        self,
        pages: NDArray[np.int64],
        remote_pages: NDArray[np.int64],
        tokens: range,
        layers: range,
    ) -> _Grid:
        # All indexes of a grid move equal amounts, so the unit divides both pages and both ends.
        unit = math.gcd(self.local.page_size, self.remote.page_size, tokens.start, tokens.stop)
        if unit not in self._fields:
            self._fields[unit] = self._tabulate(unit)
        unit, table, starts = self._fields[unit]
        positions = np.arange(tokens.start, tokens.stop, unit)
        return _Grid(
            table[starts[layers.start - self.layers[0]] : starts[layers.stop - self.layers[0]]],
            _indexes(self.local, pages, positions, unit),
            _indexes(self.remote, remote_pages, positions, unit),
        )

    def _tabulate(self, unit: int) -> _Fields:
        blocks: list[Words] = []
        starts = [0]
        for ours, theirs in self._pairs:
            starts.append(starts[-1])
            for here, there, axes in self._blocks(ours, theirs, unit):
                length, axes = _merge(here.itemsize, axes)
                if any(axis.name == "token" for axis in axes):
                    return self._tabulate(1)  # tokens move singly, so each gets an index
                local = here.offset + (self._heads.start - self.local.first_head) * here.head
                remote = there.offset + (self._heads.start - self.remote.first_head) * there.head
                bases = np.array([[local, remote]])
                for axis in axes:
                    steps = np.outer(range(axis.size), (axis.local_stride, axis.remote_stride))
                    bases = (bases[:, None] + steps).reshape(-1, 2)
                block = np.empty((len(bases), 7), np.uint64)
                block[:, [1, 4]] = bases
                block[:, 0], block[:, 2] = here.region, _stride(self.local, here, unit)
                block[:, 3], block[:, 5] = there.region, _stride(self.remote, there, unit)
                block[:, 6] = length
                blocks.append(block)
                starts[-1] += len(block)
        return _Fields(unit, np.concatenate(blocks), starts)

    def _blocks(
        self, ours: list[Part], theirs: list[Part], unit: int
    ) -> Iterator[tuple[Part, Part, list[_Axis]]]:
        """Yield one layer's strided blocks: K and V as one if both sides have them fused."""
        fused = _are_twins(ours) and _are_twins(theirs)
        for here, there in zip(ours[:1] if fused else ours, theirs, strict=False):
            axes = [
                _Axis("token", unit, here.token, there.token),
                _Axis("head", len(self._heads), here.head, there.head),
                _Axis("dim", here.width, here.dim, there.dim),
            ]
            if fused:
                gaps = ours[1].offset - here.offset, theirs[1].offset - there.offset
                axes.append(_Axis("kv", 2, *gaps))
            yield here, there, axes


def _are_twins(parts: list[Part]) -> bool:
    return len(parts) == 2 and parts[0] == parts[1]._replace(offset=parts[0].offset)


def _merge(length: int, axes: list[_Axis]) -> tuple[int, list[_Axis]]:
    """Grow a piece along the axes that are contiguous on both sides; return it and the others."""
    others = []
    for axis in sorted(axes, key=lambda axis: axis.local_stride):
        if axis.size == 1 or axis.local_stride == axis.remote_stride == length:
            length *= axis.size
        else:
            others.append(axis)
    return length, others


def _stride(layout: Layout, part: Part, unit: int) -> int:
    """Return the longest step in bytes that reaches the start of every unit in every page."""
    return math.gcd(part.page, part.token * (unit % layout.page_size))


def _indexes(
    layout: Layout, pages: NDArray[np.int64], positions: NDArray[np.int64], unit: int
) -> Words:
    part = layout.layers[0][0]  # all parts have the same ratio of page stride to token stride
    page, token = np.divmod(positions, layout.page_size)
    offsets = pages[page] * part.page + token * part.token
    return np.asarray(offsets // (_stride(layout, part, unit) or 1), np.uint64)


def _check_equal(what: str, here: object, there: object, remedy: str = "") -> None:
    if here != there:
        raise InvalidError(f"{what} is {here} here but {there} there{remedy}")


def _check_layer(layer: int, ours: list[Part], theirs: list[Part]) -> None:
    _check_equal("the number of tensors in a layer (K and V count as two)", len(ours), len(theirs))
    for here, there in zip(ours, theirs, strict=True):
        _check_equal(f"the dtype of layer {layer}", here.dtype, there.dtype)
        _check_equal(f"the size of an element of layer {layer}", here.itemsize, there.itemsize)
        _check_equal(f"the size of `dim` in layer {layer}", here.width, there.width)


def shared(what: str, ours: range, theirs: range) -> range:
    if not (both := range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))):
        raise InvalidError(
            f"they share no {what}: {what}s {ours[0]} to {ours[-1]} are here, and {what}s "
            f"{theirs[0]} to {theirs[-1]} there"
        )
    return both


def _shared_layers(local: Layout, remote: Layout) -> range:
    if local.first_layer is None and remote.first_layer is None:
        remedy = "; give a pipeline stage its first_layer, even if that is 0"
        _check_equal("the number of layers", len(local.layers), len(remote.layers), remedy)
    return shared("layer", local.layer_numbers, remote.layer_numbers)


def _shared_heads(local: Layout, remote: Layout) -> range:
    return shared("head", *(range(x.first_head, x.first_head + x.heads) for x in (local, remote)))

"""Mooncake's ways to spell a batch, as the C library's lists and grids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyxfer._arrays import as_numpy, uint64_array
from pyxfer._errors import InvalidError
from pyxfer._submit import Batch, Piece, grid_batch, list_batch

Numbers = Sequence[int] | NDArray[np.integer[Any]]
SizedBatch = tuple[Batch | Piece, int]  # with its bytes, on which the deadline depends


class MalformedError(ValueError):
    """A batch that Mooncake answers with an error code, where it raises for other mistakes."""


def words(values: Any) -> Any:
    """Any iterable of addresses or lengths as a C array. Mooncake raises a plain TypeError."""
    if type(values) is not list and not (type(values) is np.ndarray and values.dtype.kind in "iu"):
        values = list(values)
    try:
        return uint64_array(values, "a list of addresses or lengths")
    except InvalidError as error:
        raise TypeError(str(error)) from None


def from_lists(local: Numbers, remote: Numbers, lengths: Numbers) -> SizedBatch:
    count = len(lengths)
    if not len(local) == len(remote) == count:
        raise MalformedError(_unequal(local, remote, lengths))
    # `[n] * count` holds one object, which `count` recognises without looking at its value.
    if (
        type(lengths) is list
        and count
        and lengths[0] is lengths[-1]
        and lengths.count(lengths[0]) == count
    ):
        return _list(local, remote, words(lengths[:1])[0])
    return _list(local, remote, lengths)


def from_arrays(local: Any, remote: Any, lengths: Any) -> SizedBatch:
    local = _table("buffers", local)
    remote = _table("peer_buffer_addresses", remote)
    lengths = _table("lengths", lengths)
    if not len(local) == len(remote) == len(lengths):
        raise ValueError(_unequal(local, remote, lengths))
    return _list(local, remote, lengths)


def from_pages(local_pages: Any, remote_pages: Any, fields: Any) -> SizedBatch:
    local, remote = _table("src_pages", local_pages), _table("dst_pages", remote_pages)
    rows = _table("fields", fields, width=5)
    if len(local) != len(remote):
        raise ValueError(f"there are {len(local)} src_pages but {len(remote)} dst_pages")
    if ((local | remote) >> 63).any():
        raise ValueError("page numbers cannot be negative")
    if (rows[:, [1, 3, 4]] >> 63).any() or not rows[:, 4].all():
        raise ValueError("each field needs a length above 0, and strides of 0 or more")
    table = np.zeros((len(rows), 7), np.uint64)  # region keys stay 0: addresses are absolute
    table[:, [1, 2, 4, 5, 6]] = rows
    return grid_batch(table, words(local), words(remote)), int(rows[:, 4].sum()) * len(local)


def from_ranges(bases: Sequence[tuple[int, int]], ranges: Sequence[Any]) -> SizedBatch:
    """For each local and remote base, rows of a local offset, a remote offset and a length.

    Layers that hold the same pages have the same rows, and then go as a grid.
    """
    first, table = ranges[0], np.array(bases, np.uint64)
    if _is_grid(ranges):
        length = int(first[0, 2])
        fields = np.zeros((len(ranges), 7), np.uint64)
        fields[:, [1, 4]], fields[:, [2, 5, 6]] = table, (1, 1, length)
        grid = grid_batch(fields, words(first[:, 0]), words(first[:, 1]))
        return grid, length * len(first) * len(ranges)
    columns = np.empty((3, sum(map(len, ranges))), np.uint64)
    start = 0
    for (local, remote), rows in zip(table, ranges, strict=True):
        here, there, lengths = columns[:, start : (start := start + len(rows))]
        np.add(rows[:, 0], local, out=here)
        np.add(rows[:, 1], remote, out=there)
        lengths[:] = rows[:, 2]
    return _list(*columns)


def _is_grid(ranges: Sequence[Any]) -> bool:
    first = ranges[0]
    is_even = len(first) and first[0, 2] and (first[:, 2] == first[0, 2]).all()
    return bool(is_even) and all(rows is first or np.array_equal(rows, first) for rows in ranges)


def from_scatter(
    local_bases: Numbers,
    local_capacities: Numbers,
    remote_bases: Numbers,
    remote_capacities: Numbers,
    local_offsets: Sequence[Numbers],
    remote_offsets: Sequence[Numbers],
    lengths: Sequence[Numbers],
) -> SizedBatch:
    """Flatten pairs of buffers, each with its own pieces."""
    counts = [len(row) for row in lengths]
    sizes = _joined(lengths)

    def addresses(bases: Numbers, capacities: Numbers, rows: Sequence[Numbers]) -> Any:
        if not len(bases) == len(capacities) == len(counts) or list(map(len, rows)) != counts:
            raise MalformedError("the lists of a scatter transfer differ in length")
        base, capacity = (np.repeat(as_numpy(words(one)), counts) for one in (bases, capacities))
        offsets = _joined(rows)
        if ((offsets > capacity) | (sizes > capacity - offsets) | (base > ~capacity)).any():
            raise MalformedError("a piece of a scatter transfer lies outside its buffer")
        return base + offsets

    local = addresses(local_bases, local_capacities, local_offsets)
    return _list(local, addresses(remote_bases, remote_capacities, remote_offsets), sizes)


def _joined(rows: Sequence[Numbers]) -> NDArray[np.uint64]:
    return np.concatenate([np.empty(0, np.uint64), *(as_numpy(words(row)) for row in rows)])


def _list(local: Any, remote: Any, lengths: Any) -> SizedBatch:
    """`lengths` is a column like the others, or one int for all pieces."""
    if isinstance(lengths, int):
        nbytes = len(local) * lengths
    else:
        nbytes = int(as_numpy(lengths := words(lengths)).sum())
    return list_batch(0, 0, words(local), words(remote), lengths), nbytes


def _table(name: str, buffer: Any, width: int | None = None) -> NDArray[np.uint64]:
    """View a buffer of 64-bit integers, without a copy."""
    try:
        table = np.asarray(memoryview(buffer))
    except TypeError:
        raise TypeError(f"{name} must be an array, not a {type(buffer).__name__}") from None
    if table.dtype not in (np.uint64, np.int64) or not table.flags.c_contiguous:
        raise TypeError(f"{name} must be a contiguous array of uint64 or int64")
    if table.ndim == 0 or table.shape[1:] != (() if width is None else (width,)):
        wanted = "one dimension" if width is None else f"the shape (rows, {width})"
        raise TypeError(f"{name} must have {wanted}, but has the shape {table.shape}")
    return table.view(np.uint64)


def _unequal(local: Any, remote: Any, lengths: Any) -> str:
    return (
        f"there are {len(local)} buffers, {len(remote)} peer addresses and {len(lengths)} lengths"
    )

"""Which parts of which tensors a rank holds, and whether two ranks are of one model."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pyxfer._errors import InvalidError
from pyxfer._weights._boxes import Holding, Numbers, with_axes

_MOST_LISTED = 50


class Shard(NamedTuple):
    names: Sequence[str]  # several, if tensors are tied
    dtype: str
    itemsize: int
    full: Sequence[int]  # the shape of the whole tensor
    offset: Sequence[int]
    shape: Sequence[int]


def table(rows: Iterable[Sequence[int]], axes: int, fill: int) -> Numbers:
    padding = (fill,) * axes
    return np.array([(*row, *padding)[:axes] for row in rows], np.int64).reshape(-1, axes)


class Layout:
    """It says nothing of addresses, so ranks that hold the same shards have the same `digest`."""

    def __init__(self, shards: list[Shard], is_partial: bool, record: bytes | None = None) -> None:
        self.shards, self.is_partial = shards, is_partial
        self.record = record or zlib.compress(json.dumps([shards, is_partial]).encode(), 1)
        self.digest = hashlib.sha256(zlib.decompress(self.record)).hexdigest()[:32]
        self.axes = max([1, *(len(shard.shape) for shard in shards)])
        self.itemsizes: Numbers = np.array([shard.itemsize for shard in shards], np.int64)
        start = table((shard.offset for shard in shards), self.axes, 0)
        shapes = table((shard.shape for shard in shards), self.axes, 1)
        self.holding: Holding = start, start + shapes
        self.nbytes = int(shapes.prod(axis=1) @ self.itemsizes)


def decode(record: bytes) -> Layout:
    shards, is_partial = json.loads(zlib.decompress(record))
    return Layout([Shard(*shard) for shard in shards], is_partial, record)


def listing(items: Sequence[str], separator: str = "; ") -> str:
    rest = [f"and {len(items) - _MOST_LISTED} more"] * (len(items) > _MOST_LISTED)
    return separator.join([*items[:_MOST_LISTED], *rest])


def is_floating(dtype: str) -> bool:
    return dtype in ("float16", "bfloat16", "float32", "float64") or dtype.startswith("float8_")


class Match(NamedTuple):
    """A source's tensors, in the destination's order."""

    tensors: Numbers  # their numbers at the source, or -1
    holding: Holding
    untied: list[tuple[int, int]]  # tensors of the source that are one at the destination


def match(source: Layout, destination: Layout, labels: tuple[str, str]) -> Match:
    """Raises if the two differ. `labels` say where each is, such as "here"."""
    numbers = {name: n for n, shard in enumerate(source.shards) for name in shard.names}
    tensors, untied, differences, used = [], [], [], set()
    for shard in destination.shards:
        first, *others = found = [numbers[name] for name in shard.names if name in numbers] or [-1]
        tensors.append(first)
        used.update(found)
        if first < 0:
            if not source.is_partial and 0 not in shard.shape:
                differences.append(f"{shard.names[0]!r} is only {labels[1]}")
            continue
        differences += _differences(source.shards[first], shard, labels)
        for other in set(others) - {first}:
            untied.append((first, other))
            if source.shards[first][1:] != source.shards[other][1:]:
                differences.append(untied_text(source, first, other, labels))
    if not destination.is_partial:
        # An empty shard has no address that could show it to be tied to one that was found.
        unused = (shard for n, shard in enumerate(source.shards) if n not in used)
        differences += [f"{s.names[0]!r} is only {labels[0]}" for s in unused if 0 not in s.shape]
    if differences:
        raise InvalidError(f"the weights differ: {listing(differences)}")
    order, (start, stop) = np.array(tensors, np.int64), source.holding
    start, stop = with_axes(start, destination.axes, 0), with_axes(stop, destination.axes, 1)
    start, stop = start[order], stop[order]
    stop[order < 0] = start[order < 0]
    return Match(order, (start, stop), untied)


def untied_text(source: Layout, first: int, other: int, labels: tuple[str, str]) -> str:
    names = source.shards[first].names[0], source.shards[other].names[0]
    return f"{names[0]!r} and {names[1]!r} are tied {labels[1]}, but two tensors {labels[0]}"


def _differences(ours: Shard, theirs: Shard, labels: tuple[str, str]) -> list[str]:
    def both(verb: str, first: object, second: object) -> list[str]:
        return [f"{theirs.names[0]!r} {verb} {first} {labels[0]} but {second} {labels[1]}"]

    if tuple(ours.full) != tuple(theirs.full):
        return both("has the shape", tuple(ours.full), tuple(theirs.full))
    if ours.dtype != theirs.dtype and not (is_floating(ours.dtype) and is_floating(theirs.dtype)):
        return both("is", ours.dtype, theirs.dtype)
    return []

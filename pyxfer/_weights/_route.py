"""Moves boxes between this rank and one peer: straight, or through a buffer that casts."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyxfer._arrays import uint64_array
from pyxfer._errors import InvalidError
from pyxfer._memory import is_tensor
from pyxfer._submit import WRITE, Batch, Submitter, grid_batch
from pyxfer._weights import _boxes, _placement
from pyxfer._weights._boxes import Boxes, Numbers, runs
from pyxfer._weights._grids import Blocks, Side, grids, packed_like
from pyxfer._weights._layout import Layout
from pyxfer._weights._placement import Placement, locate
from pyxfer._weights._work import ENDLESS, Group, Work

if TYPE_CHECKING:
    from pyxfer._engine import Engine
    from pyxfer._options import Options, Priority
    from pyxfer._region import Region
    from pyxfer._weights._board import Link

_MOST_CHUNKS = 4  # under way to one peer
_TRIPS_OF_A_REQUEST = 4  # to ask, to name the destination, to write and to commit
_SLOTS_FOR_A_PEER = 2  # one is filled while the other is sent. A frozen peer holds no more
_MOST_SLOTS, _LEAST_SLOT = 32, 1 << 20
_ALIGNMENT = 16
# Equal types use the buffer only if the two sides' strides leave many pieces this small.
_TINY_PIECE, _MANY_PIECES = 16, 1024


class _Slot(NamedTuple):
    memory: Any  # bytes: a tensor on a GPU, or else NumPy's
    region: Region


class Buffer:
    """At most `nbytes` on each device, in slots that are allocated when they are first needed."""

    def __init__(self, engine: Engine, nbytes: int) -> None:
        self._engine = engine
        self.count = min(max(nbytes // _LEAST_SLOT, _SLOTS_FOR_A_PEER), _MOST_SLOTS)
        self.slot_size = nbytes // self.count // _ALIGNMENT * _ALIGNMENT
        self.free: defaultdict[Any, list[_Slot]] = defaultdict(list)
        self.regions: list[Region] = []

    def take(self, gpu: Any, like: Any) -> _Slot:
        with contextlib.suppress(IndexError):
            return self.free[gpu].pop()
        memory: Any
        if gpu:
            torch = sys.modules["torch"]
            memory = torch.empty(self.slot_size, dtype=torch.uint8, device=like.device)
        else:
            memory = np.empty(self.slot_size, np.uint8)
        self.regions.append(region := self._engine.register(memory, access="local", overlap=True))
        return _Slot(memory, region)


class _Copy(NamedTuple):
    """A box of a local tensor, and its place in a slot."""

    tensor: int
    slices: tuple[Any, ...]
    dtype: str  # the peer's
    offset: int
    shape: list[int]
    strides: list[int]


class _Load(NamedTuple):
    """What one slot holds at a time."""

    copies: list[_Copy]
    grids: list[tuple[Numbers, Any]]  # fields that lack the slot's region, and indexes


class Remote(NamedTuple):
    layout: Layout
    addresses: Numbers  # as `Placement` has them


class Route:
    """How to move some boxes. It is made once, and used for every version.

    `here` and `there` give each side's number for the tensor that a box names.
    """

    def __init__(
        self,
        boxes: Boxes,
        layout: Layout,
        placement: Placement,
        here: Numbers,
        remote: Remote,
        there: Numbers,
        slot_size: int,
    ) -> None:
        self.placement, self._layout, self._remote = placement, layout, remote
        self._here, self._there = here, there
        self._itemsizes = remote.layout.itemsizes[there]
        self.chunks: list[int] = np.unique(boxes.chunk).tolist()
        self.batches: defaultdict[int, list[Batch]] = defaultdict(list)
        self.loads: defaultdict[int, list[_Load]] = defaultdict(list)
        self._ranges: dict[int, Any] = {}
        blocks = self._blocks(boxes)
        is_buffered = self._needs_buffer(boxes, blocks)
        for chunk, table, count in grids(blocks.take(~is_buffered), boxes.chunk[~is_buffered]):
            self.batches[chunk].append(grid_batch(table, *[self._range(count)] * 2))
        if is_buffered.any():
            boxes = _boxes.split(boxes.take(is_buffered), self._itemsizes, slot_size)
            self._plan_loads(boxes, slot_size)

    def _range(self, count: int) -> Any:
        if count not in self._ranges:
            self._ranges[count] = uint64_array(np.arange(count), "indexes")
        return self._ranges[count]

    def _blocks(self, boxes: Boxes) -> Blocks:
        local = locate(self.placement.addresses, self._here[boxes.tensor], boxes.start)
        remote = locate(self._remote.addresses, self._there[boxes.tensor], boxes.start)
        return Blocks(self._itemsizes[boxes.tensor], boxes.shape, local, remote)

    def _needs_buffer(self, boxes: Boxes, blocks: Blocks) -> Any:
        ours = np.array([shard.dtype for shard in self._layout.shards])[self._here]
        theirs = np.array([shard.dtype for shard in self._remote.layout.shards])[self._there]
        casts = (ours != theirs)[boxes.tensor]
        is_opaque = self.placement.is_opaque[self._here[boxes.tensor]]
        if len(refused := boxes.tensor[casts & is_opaque]):
            name = self._layout.shards[self._here[refused[0]]].names[0]
            raise InvalidError(
                f"{name!r} is {ours[refused[0]]} here but {theirs[refused[0]]} there, and on a GPU "
                "only torch's tensors can be cast"
            )
        straight, buffered = blocks.merged(), _packed(blocks).merged()
        is_fine = (straight.length <= _TINY_PIECE) & (straight.shape.prod(axis=1) >= _MANY_PIECES)
        return casts | is_fine & (buffered.length > 4 * straight.length) & ~is_opaque

    def _plan_loads(self, boxes: Boxes, slot_size: int) -> None:
        blocks, tensors = _packed(self._blocks(boxes)), self._here[boxes.tensor]
        kinds = {gpu: number for number, gpu in enumerate({*self.placement.devices})}
        devices = np.array([kinds[gpu] for gpu in self.placement.devices])[tensors]
        sizes = (-(-boxes.nbytes(self._itemsizes) // _ALIGNMENT) * _ALIGNMENT).tolist()
        loads: list[_Load] = []
        numbers = np.empty(len(sizes), np.int64)
        for run in runs(boxes.chunk, devices):
            used = slot_size
            for box in run.tolist():
                if used + sizes[box] > slot_size:
                    loads.append(_Load([], []))
                    self.loads[int(boxes.chunk[box])].append(loads[-1])
                    used = 0
                numbers[box], blocks.local.base[box] = len(loads) - 1, used
                used += sizes[box]
        columns = tensors, self._there[boxes.tensor], boxes.start, boxes.shape, *blocks.local[1:]
        for number, ours, theirs, start, shape, offset, strides in zip(
            numbers.tolist(), *(column.tolist() for column in columns), strict=True
        ):
            first = self._layout.shards[ours].offset
            index = (
                slice(at - f, at - f + n) for f, at, n in zip(first, start, shape, strict=False)
            )
            dtype, axes = self._remote.layout.shards[theirs].dtype, len(first)
            copy = _Copy(ours, (*index, ...), dtype, offset, shape[:axes], strides[:axes])
            loads[number].copies.append(copy)
        for number, table, count in grids(blocks, numbers):
            loads[number].grids.append((table, self._range(count)))

    def pairs(self, load: _Load, memory: Any) -> Iterator[tuple[Any, Any]]:
        """Each box of a load: in its tensor, and in the slot's memory."""
        for copy in load.copies:
            view = self.placement.views[copy.tensor]
            box = _placement.as_array(view)[copy.slices]
            if is_tensor(box):
                torch = sys.modules["torch"]
                flat = torch.as_tensor(memory).view(getattr(torch, copy.dtype))
                size = flat.element_size()
                strides = [stride // size for stride in copy.strides]
                yield box, flat.as_strided(copy.shape, strides, copy.offset // size)
            else:
                dtype = box.dtype
                if copy.dtype != view.dtype:
                    box = box.view(_placement.numpy_dtype(view.dtype))
                    dtype = _placement.numpy_dtype(copy.dtype)
                yield box, np.ndarray(copy.shape, dtype, memory, copy.offset, copy.strides)


def _packed(blocks: Blocks) -> Blocks:
    """With the local side in a slot, laid out as the remote one is."""
    strides = packed_like(blocks.remote.strides, blocks.shape, blocks.length)
    zeros = np.zeros_like(blocks.length)
    return blocks._replace(local=Side(zeros, zeros.copy(), strides))


class Slots:
    """One update's use of a buffer."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._room = buffer, asyncio.Semaphore(buffer.count)

    @contextlib.asynccontextmanager
    async def slot(self, gpu: Any, like: Any, work: Work) -> AsyncIterator[_Slot]:
        async with self._room:
            with work.on_stream(gpu):  # torch may hand out memory that this stream still uses
                is_new, slot = not self._buffer.free[gpu], self._buffer.take(gpu, like)
            try:
                if gpu and is_new:
                    await work.drain(gpu)
                yield slot
            finally:
                self._buffer.free[gpu].append(slot)


class Mover:
    """Moves a route's chunks for one update, in the order that they are asked for.

    Transfers to one peer share its link, so those that start together end together. That would
    hold a pipeline up. Chunks that are relayed therefore go one at a time, unless the round trips
    between them are long enough to matter.
    """

    def __init__(
        self,
        work: Work,
        slots: Slots,
        route: Route,
        link: Link,
        direction: int,
        priority: Priority | None,
        is_relayed: bool,
    ) -> None:
        self._work, self._slots, self._route, self._link = work, slots, route, link
        self._direction, self._priority = direction, priority
        self._submitter = Submitter(work.engine, link.peer._connection)
        self._at_a_time = _MOST_CHUNKS if not is_relayed else 2 if route.loads else 1
        self._chunks = asyncio.Semaphore(self._at_a_time)
        self._loads = asyncio.Semaphore(_SLOTS_FOR_A_PEER)

    async def move(self, chunk: int, request: str | None = None) -> None:
        options: Options = {"timeout": ENDLESS, "request": request, "priority": self._priority}
        batches, loads = self._route.batches.get(chunk, []), self._route.loads.get(chunk, [])
        async with self._chunks, Group() as group:
            started, queue = time.monotonic(), iter(loads)
            for batch in batches:
                group.start(self._transfer(batch, options))
            for _ in loads[:_SLOTS_FOR_A_PEER]:
                group.start(self._carry(queue, options))
            await group.finish()
            idle = self._link.round_trip * (_TRIPS_OF_A_REQUEST if request else 1)
            share = 1 / 6 if self._at_a_time == 1 else 1 - 1 / self._at_a_time
            if self._at_a_time < _MOST_CHUNKS and idle > share * (time.monotonic() - started):
                self._at_a_time += 1
                self._chunks.release()

    async def _transfer(self, batch: Batch, options: Options) -> None:
        transfer = self._submitter.submit(self._direction, batch, options)
        await transfer
        self._work.count(transfer)

    async def _carry(self, loads: Iterator[_Load], options: Options) -> None:
        placement, writes = self._route.placement, self._direction == WRITE
        for load in loads:
            tensor = load.copies[0].tensor
            gpu, like = placement.devices[tensor], placement.views[tensor].owner
            async with self._loads, self._slots.slot(gpu, like, self._work) as slot:
                if writes:
                    await self._copy(load, slot, gpu, writes)
                async with Group() as group:
                    for fields, indexes in load.grids:
                        table = fields.view(np.uint64).copy()
                        table[:, 0] = slot.region._key
                        group.start(self._transfer(grid_batch(table, indexes, indexes), options))
                    await group.finish()
                if not writes:
                    await self._copy(load, slot, gpu, writes)

    async def _copy(self, load: _Load, slot: _Slot, gpu: Any, fills_slot: bool) -> None:
        with self._work.on_stream(gpu):
            for box, buffered in self._route.pairs(load, slot.memory):
                _placement.copy(*((buffered, box) if fills_slot else (box, buffered)))
        if gpu:
            await self._work.drain(gpu)

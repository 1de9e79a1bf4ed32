"""What one `Weights` keeps from update to update."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pyxfer._errors import DeniedError, InvalidError, StaleError
from pyxfer._submit import WRITE, Submitter
from pyxfer._weights import _boxes, _layout, _placement, _state_dict
from pyxfer._weights._board import Board, Link, Record, whereabouts
from pyxfer._weights._boxes import Boxes
from pyxfer._weights._layout import Layout
from pyxfer._weights._owners import Owners
from pyxfer._weights._placement import Placement
from pyxfer._weights._route import Buffer, Remote, Route

if TYPE_CHECKING:
    from pyxfer._engine import Engine
    from pyxfer._region import Region
    from pyxfer._view import Memory

T = TypeVar("T")

_LEAST_CHUNK, _LARGEST_CHUNK = 128 << 10, 512 << 20


class Cache:
    """Keeps what this update and the few before it have used, so it follows the set of peers."""

    def __init__(self, updates: int) -> None:
        self._entries: OrderedDict[Hashable, tuple[int, Any]] = OrderedDict()
        self._updates, self._now, self._lock = updates, 0, threading.Lock()

    def find(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries[key] = self._now, (value := self._entries[key][1])
            self._entries.move_to_end(key)
            return value

    def keep(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._entries[key] = self._now, value
        return value

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        found: T | None = self.find(key)
        return self.keep(key, make()) if found is None else found

    def age(self) -> None:
        with self._lock:
            self._now += 1
            while (
                self._entries and next(iter(self._entries.values()))[0] < self._now - self._updates
            ):
                self._entries.popitem(last=False)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


class Rank:
    """Its `status` board has:

    live: None, or the `version` that the tensors hold, their `addresses`, and an `edition` that
        changes whenever they may have.
    staged: None, or the version that waits for a commit.
    update, ended: the update that is expected, and how the one before it went.

    The board `progress` is for replicas that follow this one in a pipeline.
    """

    def __init__(self, engine: Engine, name: str, buffer: int) -> None:
        self.engine, self.name, self.buffer_size = engine, name, buffer
        self.status_name, self.progress_name = f"Weights:{name}", f"Weights+{name}"
        settings = {one["name"]: one["value"] for one in engine.stats()["settings"]}
        self.timeout: float = settings["timeout"]
        # A peer that has never answered has no session that `peer_timeout` could end.
        self.patience: float = 1.25 * settings["peer_timeout"]
        self.cache = Cache(32)  # the order of a pipeline varies, and so do a replica's neighbours
        self.buffers = [Buffer(engine, buffer)]  # the first, and one for each concurrent send
        self.placement: Placement | None = None
        self.shadow: Placement | None = None
        self.regions: list[Region] = []
        self.boards: list[Board] = []

    def open(self, values: Mapping[str, Any], shards: Mapping[str, Any], is_partial: bool) -> None:
        state = _state_dict.read(values, shards, is_partial)
        self.layout, self._views, self._places, self.mesh_size = state
        self.owners = Owners(values)
        self._is_checked = False
        self.regions.append(record := self.engine.register(self.layout.record))
        self.status = Board(
            self.engine,
            self.status_name,
            address=self.engine.address,
            name=self.engine.name,
            layout=whereabouts(record),
            digest=self.layout.digest,
            **dict.fromkeys(["live", "staged", "update", "ended"]),
        )
        self.boards.append(self.status)
        self.progress = Board(self.engine, self.progress_name, attempt=None)
        self.boards.append(self.progress)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.cache.clear)
            stack.callback(_placement.unregister, self.regions)
            for buffer in self.buffers:
                stack.callback(buffer.free.clear)
                stack.callback(_placement.unregister, buffer.regions)
            for part in self.placement, self.shadow, *self.boards:
                if part:
                    stack.callback(part.close)
            self.placement = self.shadow = None
            self.owners, self._views = Owners({}), []

    @property
    def version(self) -> int | None:
        live = self.status.record["live"]
        return live["version"] if live and self.placement and not self.owners.have_moved() else None

    def forget(self) -> None:
        """Before any byte of the tensors changes."""
        if self.status.record["live"]:
            self.status.post(live=None)

    def live_record(self, version: int) -> Record:
        assert self.placement and self.placement.record
        addresses = whereabouts(self.placement.record)
        return {"version": version, "addresses": addresses, "edition": self.status.edition}

    def place(self, is_public: bool) -> Placement:
        """Register the tensors where they are now. It must run on the caller's thread."""
        if has_moved := self.owners.have_moved():
            self.forget()
        if self.placement and (has_moved or is_public > self.placement.is_public):
            old, self.placement = self.placement, None
            self.cache.clear()
            old.close()
        if has_moved:
            self._follow()
        if not self.placement:
            self.placement = Placement(self.engine, self.layout, self._views, is_public)
        return self.placement

    def _follow(self) -> None:
        values = self.owners.followed()
        try:
            state = _state_dict.read(values, self._places, self.layout.is_partial)
            if state.layout.digest != self.layout.digest:
                raise InvalidError("their shapes, types or ties are not what they were")
        except InvalidError as error:
            raise StaleError(
                f"tensors have moved, and cannot be followed: {error}. Close these Weights, and "
                "make new ones"
            ) from None
        self._views, self.owners, self._is_checked = state.views, Owners(values), False

    def destination(self, is_staged: bool) -> Placement:
        """Where an update is written."""
        live = self.place(is_public=True)
        if not self._is_checked:
            for view, shard in zip(live.views, self.layout.shards, strict=True):
                _check_writable(view, shard.names[0])
            self._is_checked = True
        if is_staged and not self.shadow:
            views = [_placement.twin(view) for view in live.views]
            self.shadow = Placement(self.engine, self.layout, views, is_public=True)
        return self.shadow if is_staged and self.shadow else live

    def commit(self, version: int) -> None:
        live, shadow = self.destination(is_staged=False), self.shadow
        assert shadow
        self.forget()
        for ours, new, is_opaque in zip(live.views, shadow.views, live.is_opaque, strict=True):
            if ours.nbytes and not is_opaque:
                _placement.copy(_placement.as_array(ours), _placement.as_array(new))
        if live.is_opaque.any():
            self._copy_opaque(shadow, live)
        synchronize(live.gpus | shadow.gpus)
        self.status.post(live=self.live_record(version), staged=None)

    def _copy_opaque(self, shadow: Placement, live: Placement) -> None:
        """Only the engine can reach those."""
        boxes = self.chunks(self.chunk_size(1))
        boxes, same = boxes.take(live.is_opaque[boxes.tensor]), np.arange(len(live.views))
        route = Route(
            boxes, self.layout, shadow, same, Remote(self.layout, live.addresses), same, 0
        )
        peer = self.engine._own_peer()
        for batches in route.batches.values():
            for batch in batches:
                with Submitter(self.engine, peer._connection).submit(WRITE, batch):
                    pass

    def chunk_size(self, count: int) -> int:
        """For about `count` chunks, or more if those would be too large."""
        return min(max(self.layout.nbytes // count, _LEAST_CHUNK), _LARGEST_CHUNK)

    def chunks(self, size: int) -> Boxes:
        layout = self.layout
        return self.cache.get(size, lambda: _boxes.chunks(layout.holding, layout.itemsizes, size))

    async def layout_of(self, link: Link, status: Record) -> Layout:
        if status["digest"] == self.layout.digest:
            return self.layout
        found: Layout | None = self.cache.find(status["digest"])
        if found:
            return found
        record = await link.read(*status["layout"])
        return self.cache.get(status["digest"], lambda: _layout.decode(record))

    async def remote(self, link: Link, layout: Layout, addresses: list[int]) -> Remote:
        table = np.frombuffer(await link.read(*addresses), np.int64)
        return Remote(layout, table.reshape(len(layout.shards), -1))


def _check_writable(view: Memory, name: str) -> None:
    if view.nbytes and view.read_only:
        raise DeniedError(f"{name!r} is read-only, so it cannot be updated")
    if view.nbytes and view.repeats:
        raise InvalidError(f"{name!r} is broadcast or overlaps itself, so it cannot be updated")


def synchronize(gpus: set[Any]) -> None:
    for gpu in gpus:
        sys.modules["torch"].cuda.current_stream(gpu).record_event().synchronize()

"""`Weights.expect`: the receiver decides who sends what, and when it has all."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyxfer import _native
from pyxfer._arrays import uint64_array
from pyxfer._errors import ClosedError, Error, RevokedError, StaleError
from pyxfer._transfer import expect
from pyxfer._weights import _boxes
from pyxfer._weights._board import Link, Record, Watch, whereabouts
from pyxfer._weights._boxes import Boxes, runs
from pyxfer._weights._desk import Desk, Tray
from pyxfer._weights._grids import Blocks
from pyxfer._weights._intake import SILENCE, Intake, chunk_set, chunk_text
from pyxfer._weights._rank import Rank
from pyxfer._weights._route import Route
from pyxfer._weights._work import ENDLESS, Future, Group, random_id

if TYPE_CHECKING:
    from pyxfer._region import Region

# How long to wait for more senders to share the work, when those that have come hold everything:
_UNKNOWN_SENDERS, _KNOWN_SENDERS = 0.2, 1.0
_RELAYED_CHUNKS = 64  # a replica lags one behind the replica that it follows
LINGER = 1.0  # at least so long, for the senders and the next replica to finish with this one


def chunk_request(attempt: int, chunk: int) -> str:
    """A text, so that a late or needless transfer is refused at once."""
    return f"pyxfer.Weights:{attempt:x}+{chunk}"


class _Orders(NamedTuple):
    """For each of some holdings, the boxes that its sender is to write."""

    holdings: tuple[bytes, ...]
    chunk_size: int
    region: Region
    spans: list[tuple[int, int]]  # offset and length


class Reception:
    """What a receiver keeps from update to update."""

    def __init__(self, rank: Rank) -> None:
        self.tray = Tray(rank.engine, rank.regions)
        self.attempt = 0  # of the latest update
        self.orders: _Orders | None = None


class Receive(Intake):
    gives_up = RevokedError

    def __init__(
        self, rank: Rank, reception: Reception, version: int, timeout: float, is_staged: bool
    ) -> None:
        super().__init__(rank, timeout, is_staged)
        self._reception, self._version, self._attempt = reception, version, random_id()
        self._last_attempt = reception.attempt
        self._have: set[int] = set()

    def begin(self) -> None:
        assert self.target.record
        self._reception.attempt, addresses = self._attempt, whereabouts(self.target.record)
        self.rank.progress.post(attempt=self._attempt, addresses=addresses, size=None, have="")
        update = {"version": self._version, "attempt": self._attempt, "since": time.time()}
        fresh: Record = {"visits": {}, "orders": {}, "wanted": "", "is_complete": False}
        tray = self._reception.tray.region._key
        self.rank.status.post(update=update | fresh | {"addresses": addresses}, tray=tray)

    def end(self) -> None:
        status = _native.status_of(self.error) if self.error else 0
        ended = {"attempt": self._attempt, "status": status, "message": str(self.error)[:4096]}
        self.rank.progress.post(attempt=None)
        self.rank.status.post(update=None, ended=ended)

    def _post(self, **changes: Any) -> None:
        self.rank.status.post(update=self.rank.status.record["update"] | changes)

    async def run(self) -> None:
        group = Group()
        desk = Desk(self.engine, self._reception.tray, self._attempt, group, self._post)
        try:
            async with group:
                group.start(desk.serve())
                started = await self.in_time(group, self._fill(desk), f"on version {self._version}")
                update = self.rank.status.record["update"] | {"is_complete": True}
                self.succeed(self._version, update=update)
                # After this the application may close the engine, or change the tensors.
                await asyncio.wait(
                    desk.stays, timeout=max(LINGER, (time.monotonic() - started) / 8)
                )
        finally:
            desk.close()

    async def _fill(self, desk: Desk) -> float:
        """Returns when it had its first offer."""
        await self.wait_for_gpus()
        self.waits_for = "a sender"
        await desk.news.wait()
        started, terms = time.monotonic(), next(iter(desk.offers.values())).terms
        self.is_relayed = terms["is_relayed"]
        self._size = self.rank.chunk_size(_RELAYED_CHUNKS if self.is_relayed else 1)
        self._boxes = self.rank.chunks(self._size)
        self._chunks: set[int] = set(np.unique(self._boxes.chunk).tolist())
        if self.is_relayed:
            self.rank.progress.post(size=self._size)
        await self._follow(terms["before"], terms["priority"])
        if self._have < self._chunks:
            await self._take_from_senders(desk, terms["ranks"])
        self.touch()  # a rank may hold no element at all
        return started

    def _gain(self, chunks: set[int]) -> None:
        self._have |= chunks
        self.waits_for = f"{len(self._chunks - self._have)} of its {len(self._chunks)} parts"
        if self.is_relayed:
            self.rank.progress.post(have=chunk_text(self._have))

    async def _follow(self, before: list[list[Any]], priority: Any) -> None:
        """Read from the nearest replica before this one that answers, for as long as one does."""
        async with Group() as group:
            greetings: list[Future] = []
            for number, (_, name, attempt) in enumerate(before):
                if self._have == self._chunks:
                    break
                if number < 2:  # after one failure, all the others are tried at once
                    some = before[1:] if number else before[:1]
                    greetings += [group.start(self._greet(*one[:2])) for one in some]
                self.waits_for = f"the replica {name!r}"
                if link := await greetings[number]:
                    with _unless_closed(self):
                        await self._read_from(link, attempt, priority)

    async def _greet(self, address: str, name: str) -> Link | None:
        with _unless_closed(self):
            connect = functools.partial(self.engine._connect_to, address, name)
            link = Link(self.rank.cache.get((address, name), connect), SILENCE)
            await link.signal({"timeout": SILENCE})
            return link
        return None

    async def _read_from(self, link: Link, attempt: int, priority: Any) -> None:
        def ready(record: Record) -> set[int]:
            if record.get("attempt") != attempt or record["size"] not in (None, self._size):
                raise StaleError(f"{link.label} does not relay this update")
            return chunk_set(record["have"])

        rank = self.rank
        async with Group() as group:
            watch = Watch(link, rank.progress_name, group)
            ready(record := await watch.read())
            key = record["id"], *record["addresses"], self.target, self._size
            if not (route := rank.cache.find(key)):
                remote = await rank.remote(link, rank.layout, record["addresses"])
                same, slot = np.arange(len(rank.layout.shards)), rank.buffers[0].slot_size
                route = Route(self._boxes, rank.layout, self.target, same, remote, same, slot)
                rank.cache.keep(key, route)
            await self.pull(watch, route, self._chunks - self._have, ready, self._gain, priority)

    async def _take_from_senders(self, desk: Desk, mesh_size: int) -> None:
        cards = self._reception.tray.cards(self._last_attempt) if self._last_attempt else []
        senders = len({sender for _, sender, _ in cards})  # also those that came too late
        orders, visits = await self._gather(desk, senders or mesh_size)
        ranges = self.rank.cache.get((self.target, self._size), self._ranges)
        wanted = self._chunks - self._have
        self.touch()
        self._gain(set())
        async with Group() as group:
            for chunk in sorted(wanted):
                group.start(self._arrive(chunk, ranges[chunk]))
            await asyncio.sleep(0)  # they are expected before they are asked for
            places = ([orders.region._key, *span] for span in orders.spans)
            self._post(orders=dict(zip(visits, places, strict=True)), wanted=chunk_text(wanted))
            await group.finish()

    async def _arrive(self, chunk: int, ranges: tuple[Any, Any]) -> None:
        arrival = expect(self.engine, chunk_request(self._attempt, chunk), 1, ENDLESS, ranges)
        await arrival
        self.count(arrival)
        self._gain({chunk})

    async def _gather(self, desk: Desk, senders: int) -> tuple[_Orders, list[int]]:
        """Wait until the offers hold every element. `senders` are likely to come, if not 0."""
        while True:
            desk.news.clear()
            if not senders or len(desk.offers) < senders:
                with contextlib.suppress(asyncio.TimeoutError):
                    patience = _KNOWN_SENDERS if senders else _UNKNOWN_SENDERS
                    await asyncio.wait_for(desk.news.wait(), min(patience, self.time_left / 4))
                    continue
            visits = sorted(desk.offers, key=lambda visit: desk.offers[visit].holding)
            if orders := self._plan(tuple(desk.offers[visit].holding for visit in visits)):
                return orders, visits
            await desk.news.wait()

    def _plan(self, holdings: tuple[bytes, ...]) -> _Orders | None:
        old, layout = self._reception.orders, self.rank.layout
        if old and old[:2] == (holdings, self._size):
            return old
        corners = [np.frombuffer(zlib.decompress(one), np.int64) for one in holdings]
        pairs = [(start, stop) for start, stop in (c.reshape(2, -1, layout.axes) for c in corners)]
        shares, unheld = _boxes.share(self._boxes, layout.itemsizes, pairs)
        if len(unheld.tensor):
            self.waits_for = (
                f"more than {len(holdings)} senders: none has all of {self.names(unheld)}"
            )
            return None
        records = [share.encode() for share in shares]
        ends = np.cumsum([len(record) for record in records]).tolist()
        if old:
            self._reception.orders = None
            self.rank.regions.remove(old.region)
            old.region.unregister()
        self.rank.regions.append(region := self.engine.register(b"".join(records)))
        spans = [(end - len(one), len(one)) for end, one in zip(ends, records, strict=True)]
        self._reception.orders = _Orders(holdings, self._size, region, spans)
        return self._reception.orders

    def _ranges(self) -> dict[int, tuple[Any, Any]]:
        """The addresses and lengths of each chunk's bytes."""
        return {
            int(self._boxes.chunk[run[0]]): self._ranges_of(self._boxes.take(run))
            for run in runs(self._boxes.chunk)
        }

    def _ranges_of(self, boxes: Boxes) -> tuple[Any, Any]:
        side = self.target.absolute(boxes.tensor, boxes.start)
        blocks = Blocks(self.rank.layout.itemsizes[boxes.tensor], boxes.shape, side, side)
        pieces, _ = blocks.merged().spelled_out()
        order = np.argsort(pieces.local.base, kind="stable")
        return uint64_array(pieces.local.base[order], ""), uint64_array(pieces.length[order], "")


@contextlib.contextmanager
def _unless_closed(work: Intake) -> Iterator[None]:
    """Another replica's failure is none of this one's."""
    try:
        yield
    except Error:
        if work.engine._core.closed:
            raise ClosedError("the engine is closed") from None

"""`Weights.expect`: the receiver decides who sends what, and when it has all.

As a rule one round brings everything. But trainer ranks may be called in turn, each waiting for its
send to end. So if the others stay away, a round takes what those present hold, and lets them go.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import itertools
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
from pyxfer._weights._layout import Layout, listing
from pyxfer._weights._rank import Rank
from pyxfer._weights._route import Route
from pyxfer._weights._work import ENDLESS, Future, Group, random_id

if TYPE_CHECKING:
    from pyxfer._region import Region

# How long to wait for more senders to share the work, when those that have come hold everything:
_UNKNOWN_SENDERS, _KNOWN_SENDERS = 0.2, 1.0
# And when they do not, before they get a round of their own. A mesh's ranks run side by side.
_MISSING_SENDERS, _MISSING_IN_MESH = 1.0, 10.0
_RELAYED_CHUNKS = 64  # a replica lags one behind the replica that it follows
LINGER = 1.0  # at least so long, for the senders and the next replica to finish with this one


def chunk_request(attempt: int, round_number: int, chunk: int) -> str:
    """A text, so that a late or needless transfer is refused at once."""
    return f"pyxfer.Weights:{attempt:x}+{round_number}+{chunk}"


class _Round(NamedTuple):
    key: str  # equal at two replicas only if its boxes are, and those of the rounds before it
    boxes: Boxes
    chunks: set[int]
    shares: list[Boxes]  # what each sender is to write
    rest: Boxes  # what none of them holds


class _Orders(NamedTuple):
    """A round's shares, for the senders to read."""

    round: _Round
    region: Region
    places: list[list[int]]  # each one's key, offset and length


class Reception:
    """What a receiver keeps from update to update."""

    def __init__(self, rank: Rank) -> None:
        self.tray = Tray(rank.engine, rank.regions)
        self.attempt = 0  # of the latest update that any sender came to
        self.orders: dict[int, _Orders] = {}  # by the number of their round


class Receive(Intake):
    gives_up = RevokedError

    def __init__(
        self, rank: Rank, reception: Reception, version: int, timeout: float, is_staged: bool
    ) -> None:
        super().__init__(rank, timeout, is_staged)
        self._reception, self._version, self._attempt = reception, version, random_id()
        self._last_attempt = reception.attempt
        self._served: list[int] = []  # the visits of earlier rounds
        self._rounds: dict[str, str] = {}  # for followers: each one's key, and its chunks so far

    def begin(self) -> None:
        assert self.target.record
        addresses = whereabouts(self.target.record)
        self.rank.progress.post(attempt=self._attempt, addresses=addresses, rounds={})
        update = {"version": self._version, "attempt": self._attempt, "since": time.time()}
        fresh: Record = {"visits": {}, "orders": {}, "served": [], "is_complete": False}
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
        """Returns when its last round began."""
        await self.wait_for_gpus()
        self.waits_for = "a sender"
        await desk.news.wait()
        self._reception.attempt, terms = self._attempt, next(iter(desk.offers.values())).terms
        self.is_relayed = terms["is_relayed"]
        size = self.rank.chunk_size(_RELAYED_CHUNKS if self.is_relayed else 1)
        key, rest = f"{size},{self.is_relayed}", self.rank.chunks(size)
        while True:
            self._round, visits = await self._gather(desk, key, rest, terms["ranks"])
            started, terms = time.monotonic(), desk.offers[visits[0]].terms
            key, rest, self._wanted = self._round.key, self._round.rest, set(self._round.chunks)
            self._gain(set())
            await self._follow(terms["before"], terms["priority"])
            if self._wanted:
                names = [repr(desk.offers[visit].terms["name"]) for visit in visits]
                self.waits_for = f"the bytes of {listing(names, ', ')}"
                await self._take_from_senders(visits)
            if not len(rest.tensor):
                self.touch()  # a rank may hold no element at all
                return started
            self._served = self._served + visits
            self._post(served=self._served)
            self._miss(desk, rest)

    async def _gather(
        self, desk: Desk, key: str, boxes: Boxes, mesh_size: int
    ) -> tuple[_Round, list[int]]:
        """Wait for senders that hold all of `boxes`, or until no more seem to come."""

        async def another_comes(seconds: float) -> bool:
            left = max(since + seconds - time.monotonic(), _UNKNOWN_SENDERS)  # planning takes time
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(desk.news.wait(), min(left, self.time_left / 4))
            return desk.news.is_set()

        cards = self._reception.tray.cards(self._last_attempt) if self._last_attempt else []
        senders = len({sender for _, sender, _ in cards}) or mesh_size  # also those that were late
        while True:
            desk.news.clear()
            since, present = time.monotonic(), desk.offers.keys() - self._served
            if not present:
                await desk.news.wait()
                continue
            is_short = not senders or len(desk.offers) < senders
            if is_short and await another_comes(_KNOWN_SENDERS if senders else _UNKNOWN_SENDERS):
                continue
            visits = sorted(present, key=lambda visit: desk.offers[visit].holding)
            holdings = tuple(desk.offers[visit].holding for visit in visits)
            plan = functools.partial(_plan, self.rank.layout, key, boxes, holdings)
            found = self.rank.cache.get((key, holdings), plan)
            if len(found.rest.tensor):
                self._miss(desk, found.rest)
                if await another_comes(_MISSING_IN_MESH if mesh_size else _MISSING_SENDERS):
                    continue
            return found, visits

    def _miss(self, desk: Desk, boxes: Boxes) -> None:
        count = len(desk.offers)
        self.waits_for = f"more senders than {count}: none has all of {self.names(boxes)}"

    def _gain(self, chunks: set[int]) -> None:
        self._wanted -= chunks
        if self.is_relayed or not chunks:
            have = chunk_text(self._round.chunks - self._wanted)
            self._rounds = self._rounds | {self._round.key: have}
            self.rank.progress.post(rounds=self._rounds)

    async def _follow(self, before: list[list[Any]], priority: Any) -> None:
        """Read from the nearest replica before this one that answers, for as long as one does."""
        async with Group() as group:
            greetings: list[Future] = []
            for number, (_, name, attempt) in enumerate(before):
                if not self._wanted:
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
            keys = zip(record.get("rounds", ()), self._rounds, strict=False)
            if record.get("attempt") != attempt or any(theirs != ours for theirs, ours in keys):
                raise StaleError(f"{link.label} does not relay this update")
            return chunk_set(record["rounds"].get(self._round.key, ""))

        rank, boxes = self.rank, self._round.boxes
        async with Group() as group:
            watch = Watch(link, rank.progress_name, group)
            ready(record := await watch.read())
            key = record["id"], *record["addresses"], self.target, self._round.key
            if not (route := rank.cache.find(key)):
                remote = await rank.remote(link, rank.layout, record["addresses"])
                same, slot = np.arange(len(rank.layout.shards)), rank.buffers[0].slot_size
                route = Route(boxes, rank.layout, self.target, same, remote, same, slot)
                rank.cache.keep(key, route)
            await self.pull(watch, route, self._wanted, ready, self._gain, priority)

    async def _take_from_senders(self, visits: list[int]) -> None:
        number, wanted = len(self._rounds), sorted(self._wanted)
        orders = dict(zip(visits, self._orders(number).places, strict=True))
        ranges = self.rank.cache.get((self.target, self._round.key), self._ranges)
        self.touch()
        async with Group() as group:
            for chunk in wanted:
                group.start(self._arrive(number, chunk, ranges[chunk]))
            await asyncio.sleep(0)  # they are expected before they are asked for
            self._post(orders=orders, round=number, wanted=chunk_text(set(wanted)))
            await group.finish()

    async def _arrive(self, number: int, chunk: int, ranges: tuple[Any, Any]) -> None:
        request = chunk_request(self._attempt, number, chunk)
        await (arrival := expect(self.engine, request, 1, ENDLESS, ranges))
        self.count(arrival)
        self._gain({chunk})

    def _orders(self, number: int) -> _Orders:
        """While these stay the same, senders keep their routes."""
        kept = self._reception.orders
        if number in kept and kept[number].round is not self._round:
            self.rank.regions.remove(region := kept.pop(number).region)
            region.unregister()
        if number not in kept:
            records = [share.encode() for share in self._round.shares]
            self.rank.regions.append(region := self.engine.register(b"".join(records)))
            spans = zip(itertools.accumulate(map(len, records)), map(len, records), strict=True)
            places = [[region._key, end - length, length] for end, length in spans]
            kept[number] = _Orders(self._round, region, places)
        return kept[number]

    def _ranges(self) -> dict[int, tuple[Any, Any]]:
        """The addresses and lengths of each chunk's bytes."""
        boxes = self._round.boxes
        return {
            int(boxes.chunk[run[0]]): self._ranges_of(boxes.take(run)) for run in runs(boxes.chunk)
        }

    def _ranges_of(self, boxes: Boxes) -> tuple[Any, Any]:
        side = self.target.absolute(boxes.tensor, boxes.start)
        blocks = Blocks(self.rank.layout.itemsizes[boxes.tensor], boxes.shape, side, side)
        pieces, _ = blocks.merged().spelled_out()
        order = np.argsort(pieces.local.base, kind="stable")
        return uint64_array(pieces.local.base[order], ""), uint64_array(pieces.length[order], "")


def _plan(layout: Layout, key: str, boxes: Boxes, holdings: tuple[bytes, ...]) -> _Round:
    """The round that brings what these senders hold of `boxes`, which `key` stands for."""
    corners = [np.frombuffer(zlib.decompress(one), np.int64) for one in holdings]
    pairs = [(start, stop) for start, stop in (c.reshape(2, -1, layout.axes) for c in corners)]
    shares, rest = _boxes.share(boxes, layout.itemsizes, pairs)
    if len(rest.tensor):
        boxes = _boxes.join(shares)
    key = hashlib.sha256(key.encode() + boxes.encode()).hexdigest()[:32]
    return _Round(key, boxes, set(np.unique(boxes.chunk).tolist()), shares, rest)


@contextlib.contextmanager
def _unless_closed(work: Intake) -> Iterator[None]:
    """Another replica's failure is none of this one's."""
    try:
        yield
    except Error:
        if work.engine._core.closed:
            raise ClosedError("the engine is closed") from None

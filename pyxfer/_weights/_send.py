"""`Weights.send`: offers a version to every peer, and writes what each one orders."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pyxfer import _native
from pyxfer._errors import (
    Error,
    InvalidError,
    PeerLostError,
    RevokedError,
    SenderFailedError,
    TimedOutError,
)
from pyxfer._submit import WRITE
from pyxfer._weights import _boxes, _desk, _layout
from pyxfer._weights._board import Link, Record, Watch
from pyxfer._weights._desk import Offer
from pyxfer._weights._intake import chunk_set
from pyxfer._weights._layout import Match
from pyxfer._weights._placement import are_equal
from pyxfer._weights._rank import Rank
from pyxfer._weights._receive import LINGER, chunk_request
from pyxfer._weights._route import Buffer, Mover, Route, Slots
from pyxfer._weights._work import ENDLESS, Future, Group, Work, as_error, error_of, random_id

if TYPE_CHECKING:
    from pyxfer._options import Priority
    from pyxfer._peer import Peer

# In seconds:
_SURVEY = 1.0  # for all peers to answer, so that a difference at any stops the whole update
_LINE_UP = 0.1  # for a pipeline's replicas to be seen, so that it gets one head
_LATE_EXPECT = 0.5  # for a peer to call `expect`, where the outcome hangs on whether it does
_FALLBACKS = 4  # the replicas before it that each one is told of


class Send(Work):
    def __init__(
        self,
        rank: Rank,
        buffer: Buffer,
        peers: list[Peer],
        version: int,
        timeout: float,
        priority: Priority | None,
    ) -> None:
        self.rank, self.buffer, self.version, self.priority = rank, buffer, version, priority
        self.placement = rank.place(is_public=False)
        super().__init__(rank.engine, timeout, self.placement.gpus)
        self.slots = Slots(buffer)
        self.deliveries = [_Delivery(self, peer) for peer in peers]
        self.pipelines: dict[str, _Pipeline] = {}  # by the digest of their layout
        self._verdicts: dict[tuple[int, int], bool] = {}

    def lacking(self) -> list[Peer]:
        return [one.link.peer for one in self.deliveries if not one.is_served]

    async def run(self) -> None:
        async with Group() as group:
            if self.streams:
                ready = group.start(self.wait_for_gpus())
                if not await group.wait(ready, timeout=self.time_left):
                    raise TimedOutError("timed out waiting for the GPU's earlier work")
            self.go: Future = asyncio.get_running_loop().create_future()
            for delivery in self.deliveries:
                delivery.start(group)
            if self.deliveries:
                await asyncio.wait([one.answered for one in self.deliveries], timeout=_SURVEY)
                if some := [one.compared for one in self.deliveries if one.answered.done()]:
                    await asyncio.wait(some, timeout=4 * _SURVEY)  # one may freeze just now
            self.go.set_result(not any(one.refusal for one in self.deliveries))
            await group.finish()
        failed = [(one.link.label, one.error) for one in self.deliveries if one.error]
        if failed:
            reasons = _layout.listing([f"{label}: {error}" for label, error in failed], ". ")
            count = f"{len(self.lacking())} of {len(self.deliveries)} peers"
            status = _native.status_of(failed[0][1])
            raise error_of(status, f"version {self.version} has not reached {count}. {reasons}")

    def match(self, layout: _layout.Layout) -> tuple[Match, bytes]:
        """With what this rank holds in that one's terms, for an offer."""
        rank, labels = self.rank, ("at the sender", "at the replica")

        def compare() -> tuple[Match, bytes]:
            found = _layout.match(rank.layout, layout, labels)
            return found, zlib.compress(np.stack(found.holding).tobytes(), 1)

        result = rank.cache.get(("sends to", layout.digest), compare)
        for pair in result[0].untied:  # as after casting or copying a tied model's state_dict
            if pair not in self._verdicts:
                is_opaque = self.placement.is_opaque[list(pair)].any()
                views = (self.placement.views[tensor] for tensor in pair)
                self._verdicts[pair] = not is_opaque and are_equal(*views)
            if not self._verdicts[pair]:
                text = _layout.untied_text(rank.layout, *pair, labels)
                raise InvalidError(f"the weights differ: {text}, whose values differ")
        return result


class _Pipeline:
    """Replicas that hold the same shards, in the order in which they called `expect`.

    Every sender reads those times from the replicas, so all agree, and no order has a cycle.
    """

    def __init__(self) -> None:
        self.size = 0
        self.members: list[_Delivery] = []
        self._is_full = asyncio.Event()

    async def join(self, member: _Delivery) -> None:
        self.members.append(member)
        self.members.sort(key=lambda one: one.place)
        if len(self.members) >= self.size:
            self._is_full.set()
        else:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._is_full.wait(), _LINE_UP)

    def before(self, member: _Delivery) -> list[list[Any]]:
        earlier = [one for one in self.members if one.place < member.place and not one.has_left]
        return [one.contact for one in reversed(earlier[-_FALLBACKS:]) if not one.error]

    async def wait_for_next(self, member: _Delivery) -> None:
        """Until the replica that reads from `member` has no more need of it."""
        for other in [one for one in self.members if one.place > member.place]:
            await asyncio.wait([other.settled])
            if other.is_served:
                return


class _Delivery:
    """One peer's part in a send."""

    def __init__(self, send: Send, peer: Peer) -> None:
        self._send, self._rank, self.link = send, send.rank, Link(peer, send.rank.patience)
        self.is_served = False  # it has the version, or all of it that this rank holds
        self.has_left = False
        self.error: Error | None = None
        self.refusal: InvalidError | None = None
        self._visit, self._is_present = random_id(), False  # a request, and whether it is open
        self._pipeline: _Pipeline | None = None
        self._waits_for = "an answer"

    def start(self, group: Group) -> None:
        loop = asyncio.get_running_loop()
        self.answered, self.compared, self.settled = (loop.create_future() for _ in range(3))
        group.start(self._run())

    async def _run(self) -> None:
        try:
            async with Group() as group:
                if not await group.wait(group.start(self._deliver()), timeout=self._send.time_left):
                    raise TimedOutError(f"timed out waiting for {self._waits_for}")
        except Exception as error:
            self.error = None if self.is_served else self.refusal or as_error(error)
        finally:
            for future in self.answered, self.compared, self.settled:
                _resolve(future)
            if self._is_present and not self.is_served:
                await self._abort()
        if self._is_present and self.is_served and self._pipeline:
            await self._pipeline.wait_for_next(self)
            self.has_left = True
            with contextlib.suppress(Error):
                await self.link.signal({"request": self._visit, "timeout": LINGER})

    async def _abort(self) -> None:
        if not isinstance(self.error, PeerLostError):
            with contextlib.suppress(Error):
                await self.link.submitter.abort(self._visit, _LATE_EXPECT)

    async def _deliver(self) -> None:
        send = self._send
        async with Group() as group:
            watch = Watch(self.link, self._rank.status_name, group)
            status = await watch.read()
            self._waits_for = f"it to make Weights named {self._rank.name!r}"
            while not status:
                status = await watch.next()
            _resolve(self.answered)
            self._waits_for, self._board = "its layout", status["id"]
            self._layout = await self._rank.layout_of(self.link, status)
            try:
                self._match, holding = send.match(self._layout)
            except InvalidError as error:
                self.refusal = error
                _resolve(self.compared)
                await self._refuse(watch, group)
                raise
            pipeline = send.pipelines.setdefault(self._layout.digest, _Pipeline())
            pipeline.size += 1
            _resolve(self.compared)
            if not await asyncio.shield(send.go):
                return
            if not (update := await self._wait_for_expect(watch)):
                pipeline.size -= 1
                return
            self.place = update["since"], self._board
            self.contact = [status["address"], status["name"], update["attempt"]]
            self._pipeline, self._waits_for = pipeline, "it to have the whole version"
            await pipeline.join(self)
            terms: Record = {"before": pipeline.before(self), "is_relayed": pipeline.size > 1}
            terms |= {"priority": send.priority, "ranks": self._rank.mesh_size}
            await self._take_part(watch, group, update, terms, holding)

    def _expected(self, status: Record) -> Record | None:
        if status.get("id") != self._board:
            raise PeerLostError("it has closed its Weights, or restarted")
        update: Record | None = status["update"]
        return update if update and update["version"] == self._send.version else None

    def _holds(self, status: Record) -> bool:
        held = status["staged"], (status["live"] or {}).get("version")
        return self._send.version in held

    async def _until(self, watch: Watch, is_so: Callable[[Record], object], seconds: float) -> None:
        end = (now := asyncio.get_running_loop().time)() + seconds
        while not is_so(watch.record) and now() < end:
            await watch.wait(timeout=end - now())
            await watch.read()

    async def _wait_for_expect(self, watch: Watch) -> Record | None:
        """Returns the peer's update, or None if it has the version without this sender."""

        def is_open(status: Record) -> Record | None:
            update, other = self._expected(status), status["update"]
            instead = f", but it expects {other['version']}" if other and not update else ""
            self._waits_for = f"it to expect version {self._send.version}{instead}"
            return update if update and not update["is_complete"] else None

        await self._until(watch, lambda status: is_open(status) or self._holds(status), ENDLESS)
        await self._until(watch, is_open, min(_LATE_EXPECT, self._send.time_left / 2))
        if update := is_open(status := watch.record):
            return update
        self.is_served = True
        if latest := self._expected(status) or status["ended"]:  # it will wait for us next time
            card = status["tray"], latest["attempt"], random_id(), self._rank.status.id, 0
            await _desk.leave_card(self.link, *card, wakes=False)
        return None

    async def _refuse(self, watch: Watch, group: Group) -> None:
        await self._until(watch, self._expected, _LATE_EXPECT)
        if update := self._expected(watch.record):
            await self._take_part(watch, group, update, {"refusal": str(self.refusal)}, b"")

    async def _take_part(
        self, watch: Watch, group: Group, update: Record, terms: Record, holding: bytes
    ) -> None:
        """The peer's board alone says how the update has gone."""
        attempt = update["attempt"]
        record = Offer(terms | {"name": self._rank.engine.name}, holding).encode()
        card = watch.record["tray"], attempt, self._visit, self._rank.status.id, len(record)
        knocking = group.start(_desk.knock(self.link, *card))
        visit, offering, pushing = str(self._visit), None, None
        while (now := self._expected(watch.record)) and now["attempt"] == attempt:
            if now["is_complete"] or self._visit in now["served"]:
                break
            if not offering and visit in now["visits"]:
                knocking.cancel()
                offering = group.start(self._offer(record, now["visits"][visit]))
            if not pushing and visit in now["orders"]:
                pushing = group.start(self._push(now, terms["is_relayed"]))
            await watch.next()
        else:
            self._is_present, ended = False, watch.record["ended"]
            if ended["attempt"] != attempt and not self._holds(watch.record):
                raise RevokedError("it has gone on to another update")
            if ended["attempt"] == attempt and ended["status"]:
                raise error_of(ended["status"], f"it says: {ended['message']}")
        self.is_served = True
        _resolve(self.settled)
        if pushing:
            await asyncio.wait([pushing], timeout=LINGER)  # for its last acknowledgements

    async def _offer(self, record: bytes, buffer: int) -> None:
        with contextlib.suppress(RevokedError, SenderFailedError):
            await self.link.signal({"request": self._visit, "more": True, "timeout": ENDLESS})
            self._is_present = True
            await self.link.write(
                record, buffer, 0, {"request": self._visit + 1, "timeout": ENDLESS}
            )

    async def _push(self, update: Record, is_relayed: bool) -> None:
        send, rank, orders = self._send, self._rank, update["orders"][str(self._visit)]
        if not orders[2]:
            return
        key = self._board, *orders, *update["addresses"], send.placement
        if not (route := rank.cache.find(key)):
            boxes = _boxes.decode(await self.link.read(*orders), self._layout.axes)
            remote = await rank.remote(self.link, self._layout, update["addresses"])
            here, there = self._match.tensors, np.arange(len(self._layout.shards))
            slot = send.buffer.slot_size
            route = Route(boxes, rank.layout, send.placement, here, remote, there, slot)
            rank.cache.keep(key, route)
        mover = Mover(send, send.slots, route, self.link, WRITE, send.priority, is_relayed)

        async def push(chunk: int) -> None:
            # The update has ended there, or tensors overlap and it has had those bytes already.
            with contextlib.suppress(RevokedError):
                await mover.move(chunk, chunk_request(update["attempt"], update["round"], chunk))

        async with Group() as group:
            for chunk in sorted(chunk_set(update["wanted"]).intersection(route.chunks)):
                group.start(push(chunk))
            await group.finish()


def _resolve(future: Future) -> None:
    if not future.done():
        future.set_result(None)

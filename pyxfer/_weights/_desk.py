"""How senders, who do not know of each other, make themselves known to a receiver.

A sender writes a card to a random place in the receiver's tray, under a request id that wakes the
receiver. If another card overwrites it, it writes it again. The receiver answers on its board, with
a buffer for the sender's offer. A second request stays open until the sender leaves, so that the
receiver hears at once if it dies or gives up.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import struct
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pyxfer._errors import ClosedError, Error, InvalidError, PeerLostError, SenderFailedError
from pyxfer._weights._board import Link, Record
from pyxfer._weights._work import ENDLESS, Future, Group

if TYPE_CHECKING:
    from pyxfer._engine import Engine
    from pyxfer._region import Region

_CARD = struct.Struct("<5Q")  # attempt, visit, sender, the offer's length, and their XOR
_PLACES = 4096
_RETRY = 0.25  # seconds


class Offer(NamedTuple):
    """What a sender has for a receiver."""

    terms: Record
    holding: bytes  # compressed

    def encode(self) -> bytes:
        return json.dumps(self.terms).encode() + b"\n" + self.holding


async def leave_card(
    link: Link, tray: int, attempt: int, visit: int, sender: int, length: int, wakes: bool
) -> None:
    card = _CARD.pack(attempt, visit, sender, length, attempt ^ visit ^ sender ^ length)
    place = secrets.randbelow(_PLACES) * _CARD.size
    with contextlib.suppress(Error):  # the board says what is wrong
        if wakes:
            await link.write(card, tray, place, {"request": attempt, "timeout": ENDLESS})
        else:
            await link.write(card, tray, place, {"timeout": 4 * _RETRY})


async def knock(link: Link, tray: int, attempt: int, visit: int, sender: int, length: int) -> None:
    """Until it is cancelled."""
    while True:
        await leave_card(link, tray, attempt, visit, sender, length, wakes=True)
        await asyncio.sleep(_RETRY)


class Tray:
    """A receiver's memory for cards and offers. It lasts from update to update."""

    def __init__(self, engine: Engine, regions: list[Region]) -> None:
        self._engine, self._regions = engine, regions
        self._cards = np.zeros((_PLACES, 5), np.uint64)
        self.region = self._register(self._cards)
        self.spare: defaultdict[int, list[tuple[bytearray, Region]]] = defaultdict(list)

    def _register(self, memory: object) -> Region:
        self._regions.append(region := self._engine.register(memory, access="write"))
        return region

    def cards(self, attempt: int) -> list[list[int]]:
        """The visit, the sender and the length of each."""
        cards = self._cards[self._cards[:, 0] == np.uint64(attempt)]
        return list(cards[np.bitwise_xor.reduce(cards, axis=1) == 0, 1:4].tolist())

    def buffer(self, length: int) -> tuple[bytearray, Region]:
        if spare := self.spare[size := max(1 << length.bit_length(), 4096)]:
            return spare.pop()
        return (memory := bytearray(size)), self._register(memory)


class Desk:
    """Receives the senders of one update. Their failures are failures of `group`."""

    def __init__(
        self, engine: Engine, tray: Tray, attempt: int, group: Group, post: Callable[..., None]
    ) -> None:
        self._engine, self._tray, self._attempt = engine, tray, attempt
        self._group, self._post = group, post
        self._buffers: dict[int, tuple[bytearray, Region]] = {}
        self.offers: dict[int, Offer] = {}  # by visit
        self.stays: list[Future] = []  # each is done when a sender that has offered has left
        self.news = asyncio.Event()

    async def serve(self) -> None:
        while True:
            async with Group() as group:
                rung = group.start(self._hear())
                while not rung.done():
                    self._look()
                    await group.wait(rung, timeout=_RETRY)  # a frozen sender can hold it open

    async def _hear(self) -> None:
        try:
            await self._engine.expect(self._attempt, timeout=ENDLESS)
        except ClosedError:
            raise
        except Error:
            pass  # a sender failed before it had come in

    def _look(self) -> None:
        known = len(self._buffers)
        for visit, _, length in self._tray.cards(self._attempt):
            if visit not in self._buffers:
                self._buffers[visit] = self._tray.buffer(length)
                self._group.start(
                    self._receive(visit, length, self._group.start(self._stay(visit)))
                )
        if len(self._buffers) > known:
            self._post(visits={visit: one[1]._key for visit, one in self._buffers.items()})

    async def _stay(self, visit: int) -> None:
        try:
            await self._engine.expect(visit, timeout=ENDLESS)
        except (PeerLostError, SenderFailedError) as error:
            reason = str(error).removeprefix(f"request {visit} ")
            raise type(error)(f"the update {reason}") from None

    async def _receive(self, visit: int, length: int, stay: Future) -> None:
        await self._engine.expect(visit + 1, timeout=ENDLESS)
        terms, _, holding = bytes(self._buffers[visit][0][:length]).partition(b"\n")
        offer = Offer(json.loads(terms), holding)
        if refusal := offer.terms.get("refusal"):
            raise InvalidError(f"the sender {offer.terms['name']!r} says: {refusal}")
        self.offers[visit] = offer
        self.stays.append(stay)
        self.news.set()

    def close(self) -> None:
        """Once its arrivals have ended."""
        for buffer in self._buffers.values():
            self._tray.spare[len(buffer[0])].append(buffer)

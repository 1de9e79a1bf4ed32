"""`Weights.fetch`: reads one version from running replicas, which need make no call."""

from __future__ import annotations

import asyncio
import functools
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pyxfer import _native
from pyxfer._errors import Error, InvalidError, NotFoundError, StaleError, TimedOutError
from pyxfer._weights import _boxes, _layout
from pyxfer._weights._board import Link, Record, Watch
from pyxfer._weights._boxes import Boxes
from pyxfer._weights._intake import SILENCE, Intake
from pyxfer._weights._layout import Layout, Match
from pyxfer._weights._rank import Rank
from pyxfer._weights._route import Route
from pyxfer._weights._work import Group, error_of

if TYPE_CHECKING:
    from pyxfer._options import Priority
    from pyxfer._peer import Peer

_PAUSE = 0.05  # seconds between looks at replicas that are being updated
_ROUNDS_OF_FAILURE = 3
_CHUNKS = 8  # when a source fails, those that it had a part in are read again


class _Source(NamedTuple):
    link: Link
    status: Record
    layout: Layout
    match: Match


class Fetch(Intake):
    def __init__(
        self,
        rank: Rank,
        peers: list[Peer],
        timeout: float,
        is_staged: bool,
        priority: Priority | None,
    ) -> None:
        super().__init__(rank, timeout, is_staged)
        self._links, self._priority = [Link(peer, SILENCE) for peer in peers], priority
        self._version: int | None = None  # of the chunks that have come
        self._have: set[int] = set()
        self._trouble: dict[Link, Error] = {}  # why each peer is of no use at present
        self._failures: Counter[Link] = Counter()

    async def run(self) -> None:
        async with Group() as group:
            self.succeed(await self.in_time(group, self._fill(), "fetching"))

    async def _fill(self) -> int:
        await self.wait_for_gpus()
        self.waits_for, links = "the peers", self._links
        self._boxes = self.rank.chunks(self.rank.chunk_size(_CHUNKS))
        while True:
            async with Group() as group:
                looks = [group.start(self._look(link)) for link in links]
                await group.finish()
            sources = [source for look in looks if (source := look.result())]
            if plan := self._plan(sources):
                if await self._read(plan):
                    assert self._version is not None
                    self.touch()  # a rank may hold no element at all
                    return self._version
                links = [link for link in links if link not in self._trouble]
            elif len(links) < len(self._links):
                links = self._links  # those that were passed over may be of use again
            else:
                self._give_up_if_hopeless(sources)
                await asyncio.sleep(_PAUSE)

    async def _look(self, link: Link) -> _Source | None:
        rank, labels = self.rank, (f"at {link.label}", "here")
        try:
            if self._failures[link] >= _ROUNDS_OF_FAILURE:
                return None
            async with Group() as group:
                status = await Watch(link, rank.status_name, group).read()
            if not status:
                raise NotFoundError(f"it has no Weights named {rank.name!r}")
            layout = await rank.layout_of(link, status)
        except Error as error:
            self._note(link, error)
            return None
        compare = functools.partial(_layout.match, layout, rank.layout, labels)
        match = rank.cache.get(("fetches from", layout.digest), compare)
        if match.untied:
            text = _layout.untied_text(layout, *match.untied[0], labels)
            raise InvalidError(f"the weights differ: {text}")
        self._trouble.pop(link, None)
        return _Source(link, status, layout, match)

    def _note(self, link: Link, error: Error) -> None:
        self._trouble[link] = error
        if isinstance(error, TimedOutError):  # slow is not dead
            link.patience = min(2 * link.patience, max(self.rank.patience, SILENCE))

    def _plan(self, sources: list[_Source]) -> list[tuple[_Source, Boxes]] | None:
        """Finish the version that is begun if the sources can, and otherwise take the highest."""
        live = [one for one in sources if one.status["live"]]
        versions = {one.status["live"]["version"] for one in live}
        self._unheld = self._boxes
        for version in sorted(versions, key=lambda one: (one == self._version, one), reverse=True):
            have = self._have if version == self._version else set()
            boxes = self._boxes.take(~np.isin(self._boxes.chunk, list(have)))
            holders = [one for one in live if one.status["live"]["version"] == version]
            holdings = [one.match.holding for one in holders]
            shares, self._unheld = _boxes.share(boxes, self.rank.layout.itemsizes, holdings)
            if not len(self._unheld.tensor):
                self._version, self._have = version, have
                return [pair for pair in zip(holders, shares, strict=True) if len(pair[1].tensor)]
        return None

    def _give_up_if_hopeless(self, sources: list[_Source]) -> None:
        """There is hope while a peer is slow, or the peers are between two versions."""
        reasons = [f"{link.label}: {error}" for link, error in self._trouble.items()]
        versions = [(one.status["live"] or {}).get("version") for one in sources]
        reasons += [
            f"{one.link.label} has {'no version' if version is None else f'version {version}'}"
            for one, version in zip(sources, versions, strict=True)
        ]
        text = f"all of {self.names(self._unheld)} in one version. {_layout.listing(reasons, '. ')}"
        self.waits_for = f"peers that hold {text}"
        if any(isinstance(error, TimedOutError) for error in self._trouble.values()):
            return
        hopeful = [
            one.match.holding
            for one in sources
            if one.status["live"] or one.status["update"] or one.status["staged"] is not None
        ]
        if len(_boxes.share(self._boxes, self.rank.layout.itemsizes, hopeful)[1].tensor):
            cause = next(iter(self._trouble.values()), NotFoundError())
            raise error_of(_native.status_of(cause), f"the peers do not hold {text}")

    async def _read(self, plan: list[tuple[_Source, Boxes]]) -> bool:
        """Returns False if a source has failed. The others finish their parts even so."""
        owed = Counter(chunk for _, boxes in plan for chunk in np.unique(boxes.chunk).tolist())
        self.waits_for = f"the rest of version {self._version}"

        def gain(chunks: set[int]) -> None:
            owed.subtract(chunks)
            self._have |= {chunk for chunk in chunks if not owed[chunk]}

        async def read(source: _Source, boxes: Boxes) -> None:
            route = await self._route(source, boxes)
            chunks, before = set(route.chunks), (source.status["id"], source.status["live"])

            def ready(status: Record) -> set[int]:
                if (status.get("id"), status.get("live")) != before:
                    raise StaleError("its version has changed")
                return chunks

            async with Group() as group:
                await (watch := Watch(source.link, self.rank.status_name, group)).read()
                await self.pull(watch, route, chunks, ready, gain, self._priority)

        async def try_to_read(source: _Source, boxes: Boxes) -> None:
            try:
                await read(source, boxes)
            except InvalidError:
                raise
            except Error as error:
                self._note(source.link, error)
                self._failures[source.link] += not isinstance(error, StaleError | TimedOutError)

        async with Group() as group:
            for pair in plan:
                group.start(try_to_read(*pair))
            await group.finish()
        return not any(owed.values())

    async def _route(self, source: _Source, boxes: Boxes) -> Route:
        rank, here = self.rank, np.arange(len(self.rank.layout.shards))
        remote = await rank.remote(source.link, source.layout, source.status["live"]["addresses"])
        there, slot = source.match.tensors, rank.buffers[0].slot_size
        return Route(boxes, rank.layout, self.target, here, remote, there, slot)

"""What `expect` and `fetch` share: filling a rank chunk by chunk, and reading from a replica."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pyxfer._errors import StaleError, TimedOutError
from pyxfer._submit import READ
from pyxfer._weights._board import Record, Watch
from pyxfer._weights._boxes import Boxes
from pyxfer._weights._layout import listing
from pyxfer._weights._rank import Rank
from pyxfer._weights._route import Mover, Route, Slots
from pyxfer._weights._work import Future, Group, Work

if TYPE_CHECKING:
    from pyxfer._options import Priority

SILENCE = 2.0  # seconds without an answer, after which another source is used if there is one


def chunk_set(text: str) -> set[int]:
    """From what `chunk_text` gives."""
    return {chunk for chunk, digit in enumerate(text) if digit == "1"}


def chunk_text(chunks: set[int]) -> str:
    return "".join("01"[chunk in chunks] for chunk in range(max(chunks, default=-1) + 1))


class Intake(Work):
    def __init__(self, rank: Rank, timeout: float, is_staged: bool) -> None:
        self.rank, self.is_staged = rank, is_staged
        self.target = rank.destination(is_staged)
        super().__init__(rank.engine, timeout, self.target.gpus)
        self.waits_for = "the GPU's earlier work"
        self.is_relayed = False
        self.slots = Slots(rank.buffers[0])

    async def in_time(self, group: Group, filling: Any, what: str) -> Any:
        if not await group.wait(task := group.start(filling), timeout=self.time_left):
            raise TimedOutError(f"timed out {what}, waiting for {self.waits_for}")
        return task.result()

    def names(self, boxes: Boxes) -> str:
        shards = self.rank.layout.shards
        return listing([repr(shards[n].names[0]) for n in sorted({*boxes.tensor.tolist()})], ", ")

    def touch(self) -> None:
        """Before the first byte may be written."""
        if self.rank.status.record["staged"] is not None:
            self.rank.status.post(staged=None)
        if not self.is_staged:
            self.rank.forget()

    def succeed(self, version: int, **changes: Any) -> None:
        """Every chunk has come."""
        if not self.is_staged and self.rank.owners.have_moved():
            raise StaleError("a parameter was given other memory in the middle of the update")
        self.is_ending = True
        if self.is_staged:
            self.rank.status.post(staged=version, **changes)
        else:
            self.rank.status.post(live=self.rank.live_record(version), **changes)
        self.has_succeeded = True

    async def pull(
        self,
        watch: Watch,
        route: Route,
        wanted: set[int],
        ready: Callable[[Record], set[int]],
        gain: Callable[[set[int]], None],
        priority: Priority | None,
    ) -> None:
        """Read chunks as the watched record shows them to be `ready`, which raises if the peer's
        memory may have changed. A chunk is gained only if that passes after it was read."""
        mover = Mover(self, self.slots, route, watch.link, READ, priority, self.is_relayed)
        waiting, reading = set(wanted), dict[Future, int]()
        async with Group() as group:
            while waiting or reading:
                for chunk in sorted(waiting & ready(watch.record)):
                    self.touch()
                    waiting.remove(chunk)
                    reading[group.start(mover.move(chunk))] = chunk
                if waiting:
                    await watch.wait(*reading, timeout=SILENCE / 4)
                else:
                    await asyncio.wait(
                        reading, timeout=SILENCE / 4, return_when=asyncio.FIRST_COMPLETED
                    )
                finished = [task for task in reading if task.done()]
                for task in finished:
                    task.result()
                ready(await watch.read())
                if finished:
                    gain({reading.pop(task) for task in finished})

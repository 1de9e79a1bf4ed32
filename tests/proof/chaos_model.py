"""What every byte in the chaos test must be.

A process's memory is an arena that the test maps too, so it can be checked while the process is
frozen or dead. An arena holds regions, with guard pages around them, and a region holds slots.
A transfer has its slots to itself. The moment that the contract says the engine is done with a
slot, the slot is filled with new bytes, as a server would give it to another request: whatever
is still written to it, or still sent from it, then shows.
"""

import mmap
import os
from dataclasses import dataclass, field

import numpy as np

from harness import KIB, pattern

REGIONS, SLOTS, SLOT, GUARD = 3, 5, 1280 * KIB, 4 * KIB  # a slot outgrows a slice and a ring
REGION = SLOTS * SLOT
ARENA = REGIONS * (GUARD + REGION) + GUARD
MOST_PIECES = 6000  # several slices' worth


def region_offset(index):
    return GUARD + index * (REGION + GUARD)


def assert_same(actual, expected, what):
    if not np.array_equal(actual.view(np.uint64), expected.view(np.uint64)):
        wrong = np.flatnonzero(actual != expected)
        raise AssertionError(f"{what}: {len(wrong)} wrong bytes, from {wrong[0]} to {wrong[-1]}")


@dataclass(frozen=True)
class Slot:
    region: int
    index: int

    @property
    def span(self):
        start = region_offset(self.region) + self.index * SLOT
        return slice(start, start + SLOT)


class Arena:
    def __init__(self, name, random):
        self.name, self._random = name, random
        fd = os.memfd_create("chaos")
        os.ftruncate(fd, ARENA)
        self.path = f"/proc/{os.getpid()}/fd/{fd}"
        self.actual = np.frombuffer(mmap.mmap(fd, ARENA), np.uint8)
        self.actual[:] = self.expected = pattern(ARENA, random.getrandbits(32))
        self._fillings = pattern(2 * SLOT, random.getrandbits(32))
        self.free = [Slot(region, index) for region in range(REGIONS) for index in range(SLOTS)]

    def take(self, count):
        slots = [self.free.pop(self._random.randrange(len(self.free))) for _ in range(count)]
        self.check(slots, "was written after the engine was done with it")
        return slots

    def check(self, slots, what):
        for slot in slots:
            span = slot.span
            assert_same(self.actual[span], self.expected[span], f"{self.name}'s {slot} {what}")

    def refill(self, slots):
        for slot in slots:
            filling = self._fillings[self._random.randrange(SLOT) :][:SLOT]
            self.actual[slot.span] = self.expected[slot.span] = filling

    def give_back(self, slots):
        self.refill(slots)
        self.free += slots

    def audit(self):
        assert len(self.free) == REGIONS * SLOTS
        assert_same(self.actual, self.expected, f"{self.name}'s idle memory or guard pages")


@dataclass
class Shape:
    """A list in one slot on each side, or a grid with a field for each pair of slots."""

    local: list
    remote: list
    is_grid: bool
    skews: tuple
    strides: tuple
    indexes: tuple
    lengths: object

    @classmethod
    def draw(cls, random, local, remote):
        numbers = np.random.default_rng(random.getrandbits(32))
        length = random.choice([int(2 ** random.uniform(0, 20)), 1 << random.randrange(6, 21)])
        skews = tuple(random.choice([0, random.randrange(4 * KIB)]) for _ in "lr")
        strides = tuple(length + random.choice([0, 0, random.randrange(300)]) for _ in "lr")
        cells = min((SLOT - max(skews)) // max(strides), MOST_PIECES)
        count = random.choice([cells, cells, random.randint(1, cells), 1])
        ordered = random.random() < 0.2  # so that neighbours merge
        indexes = tuple(
            np.arange(count) if ordered else numbers.permutation(cells)[:count] for _ in "lr"
        )
        is_grid = len(local) > 1 or random.random() < 0.2
        if not is_grid and random.random() < 0.5:
            length = np.append(length, numbers.integers(0, length + 1, count - 1))
            numbers.shuffle(length)
        return cls(local, remote, is_grid, skews, strides, indexes, length)

    def bases(self):
        return [
            tuple(slot.index * SLOT + skew for slot, skew in zip(pair, self.skews, strict=True))
            for pair in zip(self.local, self.remote, strict=True)
        ]

    def offsets(self, number):
        """Of one field's pieces in their regions: local, then remote."""
        sides = zip(self.bases()[number], self.indexes, self.strides, strict=True)
        return [base + indexes * stride for base, indexes, stride in sides]

    def apply(self, writes, source, destination):
        """Copy the pieces between two slots' bytes."""
        sides = zip(self.skews, self.indexes, self.strides, strict=True)
        starts = [(skew + indexes * stride).tolist() for skew, indexes, stride in sides]
        lengths = np.broadcast_to(self.lengths, len(starts[0])).tolist()
        source, result = memoryview(source), memoryview(destination)
        for here, there, length in zip(*starts[:: 1 if writes else -1], lengths, strict=True):
            result[there : there + length] = source[here : here + length]
        return destination


@dataclass(eq=False)
class Cargo:
    """The bytes of one transfer, from when it is submitted until both sides have let go."""

    shape: Shape
    writes: bool
    source: Arena
    destination: Arena
    holds_source: bool = True
    holds_destination: bool = True
    was_complete: bool = False
    # For each attempt, what the destination's slots hold if it succeeds.
    results: list = field(default_factory=list)

    def __post_init__(self):
        self.source_slots, self.destination_slots = self.shape.local, self.shape.remote
        if not self.writes:
            self.source_slots, self.destination_slots = self.shape.remote, self.shape.local
        self._foresee([self.source.expected[slot.span] for slot in self.source_slots])

    def _foresee(self, sources):
        pairs = zip(sources, self.destination_slots, strict=True)
        before = self.destination.expected
        self.results.append(
            [self.shape.apply(self.writes, bytes_, before[s.span].copy()) for bytes_, s in pairs]
        )

    def _written(self):
        return [self.destination.actual[slot.span] for slot in self.destination_slots]

    def try_again(self):
        """The same pieces are sent again, with other bytes."""
        self.source.refill(self.source_slots)
        self._foresee([self.source.expected[slot.span] for slot in self.source_slots])

    def is_complete(self):
        if not self.holds_destination:
            return self.was_complete
        return all(map(np.array_equal, self._written(), self.results[-1]))

    def is_untouched(self):
        before = [self.destination.expected[slot.span] for slot in self.destination_slots]
        return all(map(np.array_equal, self._written(), before))

    def release_source(self):
        if self.holds_source:
            self.holds_source = False
            self.source.check(self.source_slots, "was written, though it was only a source")
            self.source.give_back(self.source_slots)

    def release_destination(self):
        if self.holds_destination:
            self.was_complete = self.is_complete()
            if not self.was_complete:
                self._check_remains()
            self.holds_destination, self.results = False, []
            self.destination.give_back(self.destination_slots)

    def _check_remains(self):
        """A failed transfer leaves, within its pieces: old bytes, its own, or zeros as padding."""
        self._foresee([np.zeros(SLOT, np.uint8)] * len(self.source_slots))
        for number, (slot, written) in enumerate(
            zip(self.destination_slots, self._written(), strict=True)
        ):
            explained = written == self.destination.expected[slot.span]
            for result in self.results:
                explained |= written == result[number]
            assert explained.all(), (
                f"{self.destination.name}'s {slot} holds bytes that were never sent there, "
                f"from {np.argmin(explained)} on"
            )

"""What `pyxfer bench` measures. Every figure comes with a check of the destination's bytes."""

import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pyxfer
from pyxfer._cli import _pool, _show
from pyxfer._cli._models import Model
from pyxfer._cli._session import Client
from pyxfer._cli._trace import Trace

Entry = dict[str, Any]
Indexes = NDArray[np.int64]

SHAPES = ("single", "list", "grid")
_GRID_FIELDS = 32


class Cell(NamedTuple):
    operation: str
    shape: str
    piece_size: int
    pieces: int

    @property
    def span(self) -> int:
        """The pieces take half of it, so that few are neighbours."""
        return 2 * self.pieces * self.piece_size


class Layout:
    """The start of both pools, seen as `fields` buffers of `pages` slots of `size` bytes."""

    def __init__(self, client: Client, operation: str, fields: int, pages: int, size: int) -> None:
        self._client, self._size, self._span = client, size, fields * pages * size
        self._writing = operation == "write"
        client.pool.fill(self._span)
        self._source = client.pool.digests(self._span, size).reshape(fields, pages)
        self._expected = np.zeros_like(self._source)
        if not self._writing:
            client.fill(self._span)
        self._destination = client if self._writing else client.pool
        self.clear()
        bases = range(0, self._span, pages * size)
        self._fields = [pyxfer.Field(client.local, client.remote, size, at, at) for at in bases]

    def clear(self) -> None:
        self._destination.clear(self._span)
        self._expected[:] = 0

    def prepare(self, shape: str, here: Indexes, there: Indexes) -> Callable[[], pyxfer.Transfer]:
        """Return a function that starts the transfer between these pages."""
        peer, size = self._client.peer, self._size
        if shape == "grid":
            move_grid = peer.write_grid if self._writing else peer.read_grid
            return lambda: move_grid(self._fields, here, there)
        move, ends = peer.write if self._writing else peer.read, self._fields[0][:2]
        offsets: tuple[Any, Any] = here * size, there * size
        if shape == "single":
            offsets = int(offsets[0][0]), int(offsets[1][0])
        return lambda: move(*ends, *offsets, size)

    def verify(self, here: Indexes, there: Indexes) -> bool:
        """Whether the destination holds these pages now, and is otherwise as it was."""
        source, destination = (here, there) if self._writing else (there, here)
        self._expected[:, destination] = self._source[:, source]
        return self._destination.checksum(self._span, self._size) == _pool.checksum(self._expected)


def measure(client: Client, cell: Cell, seconds: float) -> Entry:
    """Repeat one batch, a transfer at a time."""
    fields = _fields_for(cell)
    pages = cell.pieces // fields
    layout = Layout(client, cell.operation, fields, 2 * pages, cell.piece_size)
    here, there = _pick_pages(np.random.default_rng(0), 2 * pages, pages)
    start = layout.prepare(cell.shape, here, there)
    start().wait()  # connects the rails and faults the pages in
    layout.clear()
    before, latencies = _nic_bytes(client), array("d")
    began = now = time.perf_counter()
    while now - began < seconds or not latencies:
        transfer = start()
        transfer.wait()
        previous, now = now, time.perf_counter()
        latencies.append(now - previous)
    return {
        **cell._asdict(),
        "transfers": len(latencies),
        "bytes_per_second": cell.pieces * cell.piece_size * len(latencies) / (now - began),
        "latency": _percentiles(latencies),
        "transports": transfer.stats()["transports"],
        "nics": _nic_bytes(client, before),
        "verified": layout.verify(here, there),
    }


def _fields_for(cell: Cell) -> int:
    return int(np.gcd(cell.pieces, _GRID_FIELDS)) if cell.shape == "grid" else 1


def replay(
    client: Client,
    trace: Trace,
    model: Model,
    ranks: int,
    page_tokens: int,
    advance: Callable[[int], None],
) -> Entry:
    """Write each prompt's KV cache, in chunks that fit the pool. Checking is not timed."""
    size = model.token_bytes(ranks) * page_tokens
    pool = min(client.local.nbytes, client.remote.nbytes)
    pages = pool // (size * model.buffers)
    if pages < 2:
        raise ValueError(
            f"a page of all layers takes {_show.size(size * model.buffers)}, and a pool of "
            f"{_show.size(pool)} must hold two: raise --pool, or lower --page-size"
        )
    layout = Layout(client, "write", model.buffers, pages, size)
    random = np.random.default_rng(0)
    layout.prepare("grid", *_pick_pages(random, pages, pages))().wait()
    layout.clear()
    before, latencies, moved, wrong = _nic_bytes(client), array("d"), 0, 0
    transports: set[str] = set()
    for tokens in trace.tokens:
        took, intact = 0.0, True
        needed = -(-tokens // page_tokens)
        for done in range(0, needed, pages):
            here, there = _pick_pages(random, pages, min(pages, needed - done))
            start = layout.prepare("grid", here, there)
            began = time.perf_counter()
            transfer = start()
            transfer.wait()
            took += time.perf_counter() - began
            transports.update(transfer.stats()["transports"])
            if not layout.verify(here, there):
                intact = False
                layout.clear()
        latencies.append(took)
        moved += needed * size * model.buffers
        wrong += not intact
        advance(tokens)
    return {
        "requests": len(latencies),
        "tokens": sum(trace.tokens),
        "piece_size": size,
        "bytes": moved,
        "bytes_per_second": moved / sum(latencies),
        "latency": _percentiles(latencies),
        "latency_with_queueing": _percentiles(_with_queueing(trace.arrivals, latencies)),
        "transports": sorted(transports),
        "nics": _nic_bytes(client, before),
        "wrong_requests": wrong,
        "verified": not wrong,
    }


def _with_queueing(arrivals: Sequence[float], latencies: Sequence[float]) -> Sequence[float]:
    """The latencies had the requests come at the trace's times, and been served in turn."""
    result, free = array("d"), 0.0
    for index in np.argsort(arrivals, kind="stable"):
        free = max(free, arrivals[index]) + latencies[index]
        result.append(free - arrivals[index])
    return result


def _pick_pages(random: np.random.Generator, total: int, count: int) -> tuple[Indexes, Indexes]:
    return random.permutation(total)[:count], random.permutation(total)[:count]


def _percentiles(values: Sequence[float]) -> Entry:
    levels = np.percentile(values, (50, 90, 99, 100), method="inverted_cdf").tolist()
    return dict(zip(("p50", "p90", "p99", "max"), levels, strict=True))


def _nic_bytes(client: Client, before: dict[str, int] | None = None) -> dict[str, int]:
    totals = {name: -count for name, count in (before or {}).items()}
    for nic in client.engine.stats()["nics"]:
        totals[nic["name"]] = totals.get(nic["name"], 0) + nic["bytes_sent"] + nic["bytes_received"]
    return {name: count for name, count in totals.items() if count}

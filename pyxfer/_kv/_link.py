"""Starts one cache's transfers to one peer, without ever waiting for that peer's layout.

While the layout is unknown, a transfer starts with no pieces. A thread reads the layout, gives
each such transfer its pieces, and ends.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyxfer import _native
from pyxfer._arrays import uint64_array
from pyxfer._errors import CancelledError, InvalidError, NotFoundError
from pyxfer._kv import _layout, _pages
from pyxfer._kv._pages import Selection
from pyxfer._kv._plan import Plan
from pyxfer._native import PENDING, ffi, lib
from pyxfer._region import Region, torch_gpus
from pyxfer._submit import EMPTY, READ, WRITE, Batch, Piece, Submitter, grid_batch, list_batch
from pyxfer._threads import Daemon

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from pyxfer._options import Options
    from pyxfer._peer import Peer
    from pyxfer._transfer import Transfer

_POLL_INTERVAL = 0.05
_ENDLESS = 1e6  # seconds: a read stops when the transfers that it was started for have ended
_ZERO = uint64_array([0], "zero")


class _Waiter(NamedTuple):
    handle: Any
    selection: Selection
    may_be_last: bool  # `more` was left to us
    patience: float  # until when the peer may yet make its cache


class _Debt(NamedTuple):
    """If its block raises, the call's request cannot succeed until a later call names `name`."""

    link: Link
    name: int
    layers: int | range | None
    options: Options

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Exception):
            self.link._owe(self.name, self.layers, self.options)


class Link:
    """`remote` is the layout of a cache of the same engine, which needs no reading."""

    def __init__(
        self, layout: _layout.Layout, name: str, peer: Peer, remote: _layout.Layout | None = None
    ) -> None:
        engine, connection = peer._engine, peer._connection  # not the peer, which is our key
        self._layout, self._name, self._connection = layout, name, connection
        self._c_name = _native.encode(name, "name")
        self._now = Submitter(engine, connection, refreshes=False)
        self._later = Submitter(engine, connection, lib.PYXFER_PIECES_LATER, refreshes=False)
        self._reader = Submitter(
            engine, connection, lib.PYXFER_UNCOUNTED | lib.PYXFER_ALLOW_UNREGISTERED
        )
        self._own_plan = remote and self._plan(remote)
        self._known: tuple[int, Plan] | None = None  # with the key of the layout's region
        self._lock = threading.Lock()  # for changes to the next two
        self._waiting: list[_Waiter] = []
        self._is_served = False
        self._has_refused = False

    def move(
        self,
        direction: int,
        pages: ArrayLike,
        remote_pages: ArrayLike,
        tokens: int | range | None,
        layers: int | range | None,
        options: Options,
        regions: Iterable[Region],
    ) -> Transfer:
        plan, request = self._current_plan(), options.get("request")
        may_be_last = request is not None and "more" not in options
        if may_be_last:
            options["more"] = True
        # A later call makes up for one that raises if it has the same destination. Where that was
        # the mistake, any will do.
        with _Debt(self, anywhere := self._name_of(direction), layers, options):
            layers = _pages.layer_range(layers, self._layout.layer_numbers)
            if may_be_last:
                last = plan.layers.stop if plan else self._layout.layer_numbers.stop
                options["more"] = layers.stop < last
            there = _pages.page_list(remote_pages, "remote_pages")
            tokens = _pages.token_choice(tokens)
        destination = self._name_of(direction, there.tobytes(), tokens)
        with _Debt(self, destination, layers, options):
            here, gpus = _pages.page_list(pages, "pages"), torch_gpus(regions)
            _pages.check_exist(here, "pages", self._layout.pages)
        with _Debt(self, anywhere, layers, options):
            selection = Selection(direction == WRITE, here, there, tokens, layers)
            batch = plan and selection.batch(plan)
            if not plan:
                _pages.token_range(tokens, len(here) * self._layout.page_size)

        makes_up = self._has_refused and request is not None
        is_held = makes_up and not options.get("more")  # or it could commit before it has
        if batch and not is_held:  # if this raises, the library notes its real pieces
            transfer = self._now.submit(direction, batch, options, gpus)
        else:
            with _Debt(self, destination, layers, options):
                transfer = self._later.submit(direction, self._sample(layers), options, gpus)
        try:
            if makes_up and request is not None:
                self._now.make_up_for(self._stand_in([destination, anywhere], layers), request)
            if not batch:
                self._enqueue(transfer, selection, may_be_last, options.get("timeout") or 0)
            elif is_held:
                lib.pyxfer_supply(transfer._handle, batch.description, False)
        except BaseException:
            transfer.cancel()
            raise
        return transfer

    def _owe(self, name: int, layers: int | range | None, options: Options) -> None:
        self._has_refused = True
        self._now.refused(functools.partial(self._stand_in, [name], layers), options)

    def _name_of(self, *destination: object) -> int:
        """An address where no memory is."""
        return 1 << 63 | hash((self._name, *destination)) % (1 << 46) << 16

    def _stand_in(self, names: list[int], layers: int | range | None) -> Batch:
        """Stands for a call whose pieces are unknown: for each name, a byte for each layer."""
        held = self._layout.layer_numbers
        layers = _pages.layers_among(layers, held)
        starts = uint64_array([name + layers.start - held.start for name in names], "starts")
        return list_batch(0, 0, starts, starts, len(layers))

    def _sample(self, layers: range) -> Batch:
        """A byte of each tensor, which shows the library what memory the transfer will use."""
        first = self._layout.layer_numbers.start
        parts = [part for number in layers for part in self._layout.layers[number - first]]
        table = np.array([(part.region, part.offset, 0, 0, 0, 0, 1) for part in parts], np.uint64)
        return grid_batch(table, _ZERO, _ZERO)

    def _current_plan(self) -> Plan | None:
        """The plan for the cache that the peer has now, which a restart changes."""
        if self._own_plan:
            return self._own_plan
        known, info = self._known, self._find()
        return known[1] if known and info and info.key == known[0] else None

    def _find(self) -> Any:
        info = _native.struct("pyxfer_region_info")
        missing = lib.pyxfer_peer_find_region(self._connection.handle, self._c_name, info)
        return None if missing else info

    def _enqueue(
        self, transfer: Transfer, selection: Selection, may_be_last: bool, timeout: float
    ) -> None:
        # A little before the deadline, to give the better reason.
        patience = time.monotonic() + timeout - min(timeout / 2, 4 * _POLL_INTERVAL)
        with self._lock:
            self._waiting.append(_Waiter(transfer._handle, selection, may_be_last, patience))
            is_served = self._is_served
        if not is_served:  # the thread sets that itself, as Ctrl-C may keep it from starting
            Daemon("pyxfer-layout").start(self._serve)

    # The rest runs on the thread.

    def _serve(self) -> None:
        with self._lock:
            if self._is_served:
                return
            self._is_served = True
        pause = 0.001
        while True:
            with self._lock:
                if not (count := len(self._waiting)):
                    self._is_served = False
                    return
            if not self._serve_first(count):
                time.sleep(pause)
                pause = min(2 * pause, _POLL_INTERVAL)

    def _serve_first(self, count: int) -> bool:
        """Later ones may know of a newer cache than this finds. Returns False if some stay."""
        asked, failure, plan, waiters = time.monotonic(), None, None, self._waiting[:count]
        try:
            plan = self._read_plan(waiters)
        except Exception as error:
            failure = error.with_traceback(None)
        staying = []
        for waiter in waiters:
            if lib.pyxfer_wait(waiter.handle, 0.0) != PENDING:
                continue
            if plan:
                _supply(waiter, plan)
            elif isinstance(failure, NotFoundError) and asked < waiter.patience:
                staying.append(waiter)
            elif failure:
                _fail(waiter, failure)
        with self._lock:
            self._waiting[:count] = staying
        return not staying

    def _read_plan(self, waiters: list[_Waiter]) -> Plan:
        self._run(EMPTY, waiters)  # this connects, and updates our copy of the peer's regions
        if not (info := self._find()):
            raise NotFoundError(f"{self._label()} does not exist: that engine must make it first")
        if not self._known or self._known[0] != info.key:
            record = ffi.new("char[]", size := min(info.length, _layout.MAX_RECORD))
            self._run((0, int(ffi.cast("uintptr_t", record)), info.key, 0, size), waiters)
            self._known = info.key, self._plan(ffi.buffer(record)[:])
        return self._known[1]

    def _run(self, batch: Piece | Batch, waiters: list[_Waiter]) -> None:
        with self._reader.submit(READ, batch, {"timeout": _ENDLESS, "priority": "high"}) as read:
            while not read.wait(_POLL_INTERVAL):
                if all(lib.pyxfer_wait(one.handle, 0.0) != PENDING for one in waiters):
                    raise CancelledError("no transfer waits for the layout any more")

    def _plan(self, remote: _layout.Layout | bytes) -> Plan:
        try:
            layout = _layout.decode(remote) if isinstance(remote, bytes) else remote
            return Plan(self._layout, layout)
        except InvalidError as error:
            raise InvalidError(f"{self._label()} does not fit this one: {error}") from None

    def _label(self) -> str:
        return f"the cache {self._name!r} of {self._connection.name or self._connection.address!r}"


def _supply(waiter: _Waiter, plan: Plan) -> None:
    try:
        batch = waiter.selection.batch(plan)
    except Exception as error:
        _fail(waiter, error)
    else:
        is_last = waiter.may_be_last and waiter.selection.layers.stop >= plan.layers.stop
        lib.pyxfer_supply(waiter.handle, batch.description, is_last)


def _fail(waiter: _Waiter, error: Exception) -> None:
    lib.pyxfer_fail(waiter.handle, _native.status_of(error), str(error).encode(errors="replace"))

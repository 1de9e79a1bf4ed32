"""Prepared lists, and the transfers that are picked from them."""

from __future__ import annotations

import bisect
import contextlib
from time import monotonic
from typing import Any

import pyxfer
from pyxfer import _native
from pyxfer._arrays import check_same_count, uint64_array
from pyxfer._native import NULL, PENDING, ffi, lib
from pyxfer._submit import READ, WRITE, Batch, Piece, picked_batch
from pyxfer.compat._text import as_bytes
from pyxfer.compat.nixl import _errors as errors
from pyxfer.compat.nixl._metadata import Snapshot
from pyxfer.compat.nixl._registry import Registry
from pyxfer.compat.nixl._remotes import Remote
from pyxfer.compat.nixl._types import FILE_SEG, nixlXferTelemetry

DIRECTIONS = {"READ": READ, "WRITE": WRITE}

# A caller who polls again within this time is spinning, and its core does more good in the engine.
_SPIN_GAP = 50e-6
_LONGEST_POLL = 1e-3
_MOST_REPEATS = 4

_wait = lib.pyxfer_wait


def prepare(kind: int, rows: Any, columns: int, snapshot: Snapshot) -> Any:
    """A pyxfer_prepared, from a buffer of 64-bit numbers."""
    words = ffi.from_buffer("uint64_t[]", rows)
    members = kind, kind == FILE_SEG, len(words) // columns, columns, words
    try:
        descriptors, (table, _arrays) = ffi.new("pyxfer_descriptors *", members), snapshot.in_c()
        return _native.create(
            "pyxfer_prepared", lib.pyxfer_free, lib.pyxfer_prepare, descriptors, table
        )
    except pyxfer.Error as error:
        raise errors.of_call(error) from None


class nixl_prepped_dlist_handle:
    """From `prep_xfer_dlist`. Transfers that were made from it outlive it."""

    __slots__ = ("_is_file", "_prepared", "_registry", "_remote", "_run")

    def __init__(self, kind: int, prepared: Any, side: Registry | Remote) -> None:
        self._prepared, self._is_file = prepared, kind == FILE_SEG
        # One of these two is set, until the release.
        self._registry = side if isinstance(side, Registry) else None
        self._remote = side if isinstance(side, Remote) else None
        self._run = 0, 0, 0, 0, 0, 0  # the last that one piece was picked from

    def release(self) -> None:
        self._registry = self._remote = self._prepared = None

    def _seek(self, piece: int) -> tuple[int, int, int, int, int, int]:
        """The run of a piece: its first index and end, key, the offset that index 0 would have,
        stride and length."""
        prepared = self._prepared
        if self._is_file or not 0 <= piece < prepared.pieces:
            raise LookupError
        runs, count = prepared.runs, prepared.run_count
        after = bisect.bisect(range(count), piece, key=lambda run: runs[run].first)
        run, end = runs[after - 1], runs[after].first if after < count else prepared.pieces
        origin = run.offset - run.first * run.stride
        self._run = found = run.first, end, run.key, origin, run.stride, run.length
        return found

    def __repr__(self) -> str:
        return f"nixl_prepped_dlist_handle({id(self):#x}, released={self._prepared is None})"


def pick(local: Any, local_indices: Any, remote: Any, remote_indices: Any) -> Batch:
    """From two pyxfer_prepared. Indices of None take every piece."""
    try:
        if local_indices is None and remote_indices is None:
            here, there, count = NULL, NULL, local.pieces
            check_same_count(range(count), "the local list", range(remote.pieces), "the remote")
        else:
            here = uint64_array(local_indices, "local_indices")
            there, count = uint64_array(remote_indices, "remote_indices"), len(here)
            check_same_count(here, "local_indices", there, "remote_indices")
        if not count:
            raise pyxfer.InvalidError("a transfer needs at least one descriptor")
        arguments = local, here, remote, there, count
        picked = _native.create(
            "pyxfer_picked", lib.pyxfer_picked_free, lib.pyxfer_pick, *arguments
        )
    except pyxfer.Error as error:
        raise errors.of_call(error) from None
    return picked_batch(picked)


class nixl_xfer_handle:
    """From `make_prepped_xfer` or `initialize_xfer`. Dropping it releases it."""

    __slots__ = (
        "_batch",
        "_direction",
        "_is_on_file",
        "_notification",
        "_origin",
        "_polled",
        "_posted",
        "_remote",
        "_repeats",
        "_spun",
        "_transfer",
    )
    _remote: Remote | None  # None once it is released
    _direction: int
    _batch: Piece | Batch
    _origin: tuple[Any, int, Any, int]  # of a Piece: the lists, and its index in each
    _is_on_file: bool  # unset for a Piece, which never is
    _notification: bytes | str
    _transfer: pyxfer.Transfer | None
    _posted: tuple[float, float]  # with telemetry: when posting began and ended
    # While it is under way:
    _polled: float
    _spun: float
    _repeats: int

    def release(self) -> None:
        """On return nothing more is sent from the local memory, or written to it."""
        remote, transfer = self._remote, self._transfer
        if transfer is not None and transfer._status and remote:
            with remote.lock:  # another thread's poll may be repeating it
                self._remote, transfer = None, self._transfer or transfer
            transfer.cancel()
        self._remote = self._transfer = None

    def __repr__(self) -> str:
        return f"nixl_xfer_handle({id(self):#x}, released={self._remote is None})"

    def _refuse(self) -> Exception:
        """Why this agent cannot use the handle."""
        if (remote := self._remote) is None:
            return errors.nixlInvalidParamError("the handle has been released")
        if remote.registry is not None:
            return errors.nixlInvalidParamError("the handle is another agent's")
        if self._transfer:
            self._transfer.cancel()
        return errors.nixlNotFoundError(f"{remote.contact} has been removed")

    def _start(self, remote: Remote) -> pyxfer.Transfer:
        """Submit it, by whatever registrations now hold its pieces."""
        if type(self._batch) is not Batch:
            local, here, peers, there = self._origin
            self._batch = pick(local, [here], peers, [there])
        return remote.submitter.submit(self._direction, self._batch, self._options())

    def _options(self) -> Any:
        return {"notify": as_bytes(self._notification)} if self._notification else None

    def _poll(self, remote: Remote, transfer: pyxfer.Transfer) -> str:
        """For a transfer whose success has not been seen."""
        began = monotonic()
        seconds = (
            min(self._spun + _SPIN_GAP, _LONGEST_POLL) if began - self._polled < _SPIN_GAP else 0.0
        )
        status = _wait(transfer._handle, seconds)
        if status == PENDING:
            self._polled = monotonic()
            self._spun = self._spun + self._polled - began if seconds else 0.0
            return "PROC"
        transfer._status = status
        if not status:
            return "DONE"
        failure = _native.error(status)
        with remote.lock, contextlib.suppress(pyxfer.Error):
            if self._transfer not in (transfer, None):  # another thread has repeated it
                return "PROC"
            if self._may_repeat(remote, transfer):
                self._repeats += 1
                self._transfer = again = self._start(remote)
                again._cancel_when_dropped()
                return "PROC"
        raise errors.of_transfer(failure)

    def _may_repeat(self, remote: Remote, failed: pyxfer.Transfer) -> bool:
        """A registration that it used is gone, but an overlapping one may hold the same bytes."""
        return (
            failed._status in (lib.PYXFER_STALE, lib.PYXFER_REVOKED)
            and self._remote is remote
            and self._repeats < _MOST_REPEATS
            and not lib.pyxfer_may_have_notified(failed._handle)
        )

    def _telemetry(self, transfer: pyxfer.Transfer) -> nixlXferTelemetry:
        info = _native.struct("pyxfer_transfer_info")
        transfer._describe(info)
        began, ended = self._posted
        posting, batch = round((ended - began) * 1e6), self._batch
        count = lib.pyxfer_picked_count_merged(batch.description) if type(batch) is Batch else 1
        moving = max(round(info.elapsed * 1e6), posting, 1)
        return nixlXferTelemetry(round(began * 1e6), posting, moving, info.bytes, count)

"""A model's weights, which move from a sharded trainer to replicas a version at a time."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pyxfer import _native
from pyxfer._errors import BusyError, ClosedError, ExistsError, InvalidError, InvalidTypeError
from pyxfer._native import unsigned
from pyxfer._options import _priority_flag
from pyxfer._peer import Peer
from pyxfer._weights._fetch import Fetch
from pyxfer._weights._rank import Rank, synchronize
from pyxfer._weights._receive import Receive, Reception
from pyxfer._weights._route import Buffer
from pyxfer._weights._send import Send
from pyxfer._weights._work import Handle, Outgoing, Receiving, Sending, Work

if TYPE_CHECKING:
    from pyxfer._engine import Engine
    from pyxfer._options import Priority
    from pyxfer._transfer import Arrival, Transfer

_LEAST_BUFFER = 256


class Weights:
    """One rank's part of a model, which it can send, receive, or serve to a new replica.

    state_dict: torch tensors, DTensors or arrays, by name. They are used in place.
    shards: for a tensor that is part of a larger one, `(offset, full_shape)` by its name.
    name: the peers' Weights must have the same. An engine holds one of each name.
    version: the version that the tensors hold now, as after loading a checkpoint.
    staged: updates go to a second copy of the tensors, until `commit`.
    partial: this rank lacks some of the model's names, as a pipeline stage does.
    buffer: the most bytes that casting takes.
    """

    def __init__(
        self,
        engine: Engine,
        state_dict: Mapping[str, Any] | Iterable[tuple[str, Any]],
        *,
        shards: Mapping[str, tuple[Any, Any]] | None = None,
        name: str = "weights",
        version: int | None = None,
        staged: bool = False,
        partial: bool = False,
        buffer: int = 256 << 20,
    ) -> None:
        _native.encode(name, "name")
        if (buffer := unsigned(buffer, "buffer")) < _LEAST_BUFFER:
            raise InvalidError(f"buffer is {buffer}, but must be at least {_LEAST_BUFFER} bytes")
        version = None if version is None else unsigned(version, "version")
        values, places = _by_name(state_dict, "state_dict"), _by_name(shards or {}, "shards")
        self._name, self._is_staged = name, staged
        self._lock = threading.RLock()  # for all calls that start or end something
        self._works: list[Work] = []
        self._reception: Reception | None = None
        self._closed = False
        self._rank = rank = Rank(engine, name, buffer)
        try:
            rank.open(values, places, bool(partial))
            if version is not None:
                synchronize(rank.place(is_public=True).gpus)
                rank.status.post(live=rank.live_record(version))
        except BaseException as error:
            self.close()
            if isinstance(error, ExistsError):
                raise ExistsError(f"the engine has Weights named {name!r} already") from None
            raise

    @property
    def version(self) -> int | None:
        """The version that every element is of, or None."""
        return self._rank.version

    def send(
        self,
        peers: Iterable[Peer] | Peer,
        version: int,
        *,
        timeout: float | None = None,
        priority: Priority | None = None,
    ) -> Sending:
        """Start to send this rank's part of a version. `peers` are all ranks of all replicas.

        The result succeeds once every peer has the whole version, or, if other ranks stay away,
        this rank's part. Otherwise its error names the peers that lack the version, and its
        `lacking` lists them. Leave the tensors alone until it has ended.
        """
        rank, version = self._rank, unsigned(version, "version")
        peers, timeout = self._peers(peers, priority), self._timeout(timeout)
        with self._lock:
            self._check_free(for_send=True)
            if (live := rank.status.record["live"]) and live["version"] != version:
                rank.forget()  # they have been trained since
            taken = [work.buffer for work in self._works if isinstance(work, Send)]
            if len(taken) == len(rank.buffers):
                rank.buffers.append(Buffer(rank.engine, rank.buffer_size))
            buffer = next(one for one in rank.buffers if one not in taken)
            handle, work = Sending(), Send(rank, buffer, peers, version, timeout, priority)
            handle._lacking = work.lacking
            self._start(work, handle)
        return handle

    def expect(
        self, version: int, *, timeout: float | None = None, staged: bool | None = None
    ) -> Arrival:
        """Accept a version. The result succeeds once every element has come.

        Unless it is staged, do not use the tensors until then. However it ends, nothing more is
        written to them. `staged` is by default as these Weights were made.
        """
        version, timeout = unsigned(version, "version"), self._timeout(timeout)
        staged = self._is_staged if staged is None else staged
        with self._lock:
            self._check_free()
            self._reception = self._reception or Reception(self._rank)
            handle = Receiving()
            self._start(Receive(self._rank, self._reception, version, timeout, staged), handle)
        return handle

    def fetch(
        self,
        peers: Iterable[Peer] | Peer,
        *,
        timeout: float | None = None,
        staged: bool | None = None,
        priority: Priority | None = None,
    ) -> Transfer:
        """Start to read one version from running replicas, from all that have it at once."""
        peers, timeout = self._peers(peers, priority), self._timeout(timeout)
        if not peers:
            raise InvalidError("there are no peers to fetch from")
        staged = self._is_staged if staged is None else staged
        with self._lock:
            self._check_free()
            handle = Outgoing()
            self._start(Fetch(self._rank, peers, timeout, staged, priority), handle)
        return handle

    def commit(self) -> int:
        """Copy the staged version into the tensors, which must not be in use. Returns it."""
        with self._lock:
            self._check_free()
            if (version := self._rank.status.record["staged"]) is None:
                raise InvalidError("no version is staged: a staged update must succeed first")
            self._rank.commit(version)
        return int(version)

    def close(self) -> None:
        """End its updates and unregister its memory. On return nothing reads or writes that."""
        with self._lock:
            self._closed = True
            for work in self._works:
                work.cancel()
            self._works.clear()
            self._rank.close()

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        layout = self._rank.layout
        return (
            f"<pyxfer.Weights {self._name!r}: {len(layout.shards)} tensors, "
            f"{layout.nbytes} bytes, version {self.version}>"
        )

    def _timeout(self, timeout: float | None) -> float:
        return min(_native.deadline(timeout) or self._rank.timeout, threading.TIMEOUT_MAX / 100)

    def _peers(self, peers: Iterable[Peer] | Peer, priority: Priority | None) -> list[Peer]:
        if priority is not None:
            _priority_flag(priority)
        found = list(dict.fromkeys(peers)) if isinstance(peers, Iterable) else [peers]
        if not all(isinstance(one, Peer) and one._engine is self._rank.engine for one in found):
            raise InvalidError("peers must come from connect() of these weights' engine")
        return found

    def _check_free(self, for_send: bool = False) -> None:
        if self._closed or self._rank.engine._core.closed:
            raise ClosedError("the weights are closed")
        for work in self._works:
            if work.is_ending and not work.is_inherited:  # a sender may have seen it end already
                work.outcome.wait()
        self._works = [work for work in self._works if not work.outcome.done]
        if not all(for_send and isinstance(work, Send) for work in self._works):
            raise BusyError("an update of these weights is under way: wait for it, or end it")

    def _start(self, work: Work, handle: Handle) -> None:
        self._rank.cache.age()
        try:
            self._works.append(work)
            work.start(handle)
        except BaseException:
            work.cancel()
            raise


def _by_name(given: Any, what: str) -> dict[str, Any]:
    try:
        return dict(given)
    except (TypeError, ValueError):
        raise InvalidTypeError(
            f"{what} must be a dict by name, not {type(given).__name__}"
        ) from None

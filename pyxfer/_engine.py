"""The engine: one for each process, as a rule."""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Iterable
from typing import Any

from pyxfer import _memory, _native
from pyxfer._connection import Connection
from pyxfer._core import Core
from pyxfer._errors import InvalidError, InvalidTypeError
from pyxfer._native import lib, unsigned
from pyxfer._notifications import Notification
from pyxfer._options import RequestId
from pyxfer._peer import Peer
from pyxfer._region import Access, Region, register, register_file
from pyxfer._transfer import Arrival, expect
from pyxfer.metadata import PeerWatch, Store, _labels
from pyxfer.metadata._labels import Labels


def _time_left(timeout: float | None, started: float) -> float | None:
    return timeout and max(timeout - (time.monotonic() - started), timeout / 10)


class Engine:
    """Serves this process's registered memory to peers, and starts transfers to theirs.

    name: how peers know it; by default its address.
    listen: a host or host:port; by default a free port on loopback.
    metadata: a store that maps names to addresses, such as "etcd://10.0.0.1:2379".
    labels: what the store tells others about it, such as {"role": "decode"}.
    settings: any other setting. One that is left out or None is read from PYXFER_<NAME>.

    It is thread-safe. It closes at the end of a `with` block, at exit, and when neither it nor
    any of its regions, peers and transfers is referred to any more.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        listen: str | None = None,
        metadata: str | Store | None = None,
        labels: Labels | None = None,
        **settings: object,
    ) -> None:
        from pyxfer import _monitor_server
        from pyxfer.metadata import _join

        self._own: weakref.ref[Peer] | None = None
        self._core = core = Core({"name": name, "listen": listen, **settings})
        try:
            self._handle = core.handle
            self._finalizer = weakref.finalize(self, core.close)
            self._closer = core.make_closer()
            core.start()
            self._directory = _join.join(core, metadata, labels)
            _monitor_server.add(core)
        except BaseException:
            core.close()
            raise

    @classmethod
    def from_mooncake_config(
        cls, path: str | os.PathLike[str], role: str, **settings: Any
    ) -> Engine:
        """Open the "prefill" or "decode" engine that vLLM's mooncake_config.json describes."""
        from pyxfer.compat._config import engine_arguments

        return cls(**{**engine_arguments(path, role), **settings})

    @property
    def name(self) -> str:
        return self._core.name

    @property
    def address(self) -> str:
        """The host:port that peers connect to."""
        return self._core.address

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._directory.labels)

    def register(
        self,
        source: Any,
        name: str | None = None,
        *,
        access: Access | None = None,
        overlap: bool = False,
    ) -> Region:
        """Register a NumPy array, a torch tensor, a CUDA array, a DLPack object or a buffer.

        It must be contiguous. It is not copied, and is kept alive until it is unregistered.
        `access` is what peers may do: "read-write", "read", "write", or "local" for nothing. The
        default is "read-write", or "read" for read-only memory. With `overlap`, it may share bytes
        with other regions.
        """
        memory = _memory.describe(source)
        if not memory.nbytes:
            raise InvalidError(
                f"the {type(source).__name__} is empty: there is nothing to register"
            )
        if not memory.contiguous:
            raise InvalidError(
                f"the {type(source).__name__} is not contiguous (shape {memory.shape}, strides "
                f"{memory.strides} bytes): register the memory that it is a view of"
            )
        address, nbytes, owner = memory.address, memory.nbytes, memory.owner
        return register(self, address, nbytes, name, access, memory.read_only, owner, overlap)

    def register_address(
        self,
        address: int,
        nbytes: int,
        name: str | None = None,
        *,
        access: Access | None = None,
        owner: object = None,
        overlap: bool = False,
    ) -> Region:
        """Register a range of host or GPU memory, and keep `owner` alive until `unregister`."""
        address, nbytes = unsigned(address, "address"), unsigned(nbytes, "nbytes")
        return register(self, address, nbytes, name, access, False, owner, overlap)

    def register_file(
        self,
        path: str | bytes | os.PathLike[Any] | int,
        name: str | None = None,
        *,
        nbytes: int | None = None,
        access: Access | None = None,
        direct: bool = False,
        durable: bool = False,
    ) -> Region:
        """Register a file or a block device, by its path or by a descriptor, which is duplicated.

        nbytes: the region's size; by default the file's. A path is created and grown to it, unless
            `access` is "read". A descriptor's file grows as it is written. None is ever cut short.
        direct: aligned pieces go past the page cache.
        durable: a write succeeds only once it would outlast a power loss.
        """
        return register_file(self, path, name, nbytes, access, direct, durable)

    def connect(self, target: str, *, timeout: float | None = None, wait: bool = True) -> Peer:
        """Connect to an engine by its address, or by its name if there is a metadata store.

        With `wait=False` this returns before the handshake, and transfers report its failure.
        """
        if not isinstance(target, str):
            raise InvalidTypeError(
                f"connect to an address or a name, not a {type(target).__name__}"
            )
        _native.deadline(timeout)
        started = time.monotonic()
        connection = self._directory.connect(target.strip(), timeout)
        try:
            peer = Peer(self, connection)
            if wait:
                peer.ping(timeout=_time_left(timeout, started)).wait()
        except BaseException:
            connection.close()
            raise
        return peer

    async def connect_async(self, target: str, *, timeout: float | None = None) -> Peer:
        """`connect`, to await. Cancelling the task drops the connection."""
        from pyxfer._events import in_thread

        started = time.monotonic()
        start = functools.partial(self.connect, target, timeout=timeout, wait=False)
        peer = await in_thread(start) if self._directory.may_block else start()
        try:
            await peer._ping_async(_time_left(timeout, started))
        except BaseException:
            peer.close()
            raise
        return peer

    def _own_peer(self) -> Peer:
        """A connection to this very engine, which lasts while somebody holds it."""
        if not (peer := self._own and self._own()):
            address = _native.text(lib.pyxfer_engine_local_address(self._handle))
            peer = self._connect_to(address, self.name)
            self._own = weakref.ref(peer)
        return peer

    def _connect_to(self, address: str, name: str) -> Peer:
        """Start to connect to the engine at `address`, which must be called `name`."""
        return Peer(self, Connection(self._handle, address, name))

    def disconnect(self, name: str) -> None:
        """Drop every connection to and from the engines with this name, and fence them.

        On return their transfers so far write nothing more here. A later transfer connects anew.
        """
        self._core.disconnect(name)

    def peers(self, *, labels: Labels | None = None, timeout: float | None = None) -> list[str]:
        """The names of the other engines in the metadata store that have all these `labels`."""
        return self._directory.peers(_labels.parse(labels), timeout)

    def wait_for_peers(
        self,
        peers: int | Iterable[str],
        *,
        labels: Labels | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """Wait until that many engines in the store, or the named ones, answer. Return them."""
        return self._directory.wait_for_peers(peers, _labels.parse(labels), timeout)

    def watch_peers(self, *, labels: Labels | None = None) -> PeerWatch:
        """Follow `peers(labels=...)` as engines come and go, with `for` or `async for`."""
        watch = PeerWatch(self, self._directory.latest_listing, _labels.parse(labels))
        self._directory.latest_listing()  # starts the first reading, or says why there is none
        return watch

    def labels_of(self, name: str, *, timeout: float | None = None) -> dict[str, str]:
        """The labels of an engine in the metadata store."""
        _native.encode(name, "the peer's name")
        return dict(self._directory.record_of(name.strip(), timeout).labels)

    def leave(self, *, timeout: float | None = None) -> None:
        """Drop out of other engines' lists and watches, for good, and go on working.

        The engine keeps its name until it closes, so peers can still connect to it.
        """
        self._directory.leave(timeout)

    def expect(
        self, request: RequestId, *, senders: int = 1, timeout: float | None = None
    ) -> Arrival:
        """Accept peers' transfers with this request id, which move nothing until then.

        The arrival succeeds once `senders` transfers without `more=True`, and all that came before
        them, have succeeded. It fails as soon as one fails or its sender is lost.
        """
        return expect(self, request, senders, timeout)

    def next_notification(self, timeout: float | None = None) -> Notification | None:
        """Take the oldest notification. Returns None if there is none after `timeout` seconds."""
        return self._core.inbox.take(timeout)

    async def next_notification_async(self) -> Notification:
        """Await the oldest notification. Cancelling the task loses none."""
        return await self._core.events().next_notification()

    def stats(self) -> dict[str, Any]:
        """Every choice with its reason, and counters for each peer, transport and NIC."""
        return self._core.report()

    def close(self) -> None:
        """End all transfers and unregister all regions. On return nothing more is written here."""
        self._core.close()
        self._finalizer.detach()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", closed" if self._core.closed else ""
        return f"<pyxfer.Engine {self._core.name!r} at {self._core.address}{state}>"

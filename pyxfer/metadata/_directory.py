"""What an engine knows about names: nothing by default, or whatever its store holds."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Iterable

import pyxfer
from pyxfer.metadata import Store


def join(engine: pyxfer.Engine, metadata: str | Store | None) -> Directory:
    """Publish the engine's name, if there is a store."""
    source = "metadata"
    if metadata is None or (isinstance(metadata, str) and not metadata.strip()):
        source = "PYXFER_METADATA"
        metadata = os.environ.get(source, "")
    if isinstance(metadata, str) and is_peer_to_peer(metadata):
        return Directory(engine)

    from pyxfer.metadata import _location, _membership  # peer to peer pays for none of this

    if isinstance(metadata, Store):
        return _membership.Membership(engine, metadata, type(metadata).__name__)
    if not isinstance(metadata, str):
        raise pyxfer.InvalidTypeError(
            "metadata must be a connection string, or a Store with get, swap, renew and names"
        )
    try:
        location = _location.parse(metadata)
        backend = location.open()
    except (ValueError, OSError) as error:
        raise pyxfer.InvalidError(f"{source} is no usable connection string: {error}") from None
    own_host = engine.address.rpartition(":")[0]
    if _is_loopback(own_host) and not any(_is_loopback(h) for h, _ in location.endpoints):
        logging.getLogger("pyxfer").warning(
            "publishing %s in %s, but other hosts cannot reach that address: set `listen`",
            *(engine.address, location),
        )
    return _membership.Membership(engine, backend, str(location), backend.close)


class Directory:
    """Peer to peer, where a peer is named by its address."""

    names_only = False  # with a store: never take a target for an address

    def __init__(self, engine: pyxfer.Engine) -> None:
        self._engine_ref = weakref.ref(engine)

    @property
    def _engine(self) -> pyxfer.Engine:
        if engine := self._engine_ref():
            return engine
        raise pyxfer.ClosedError("the engine is closed")

    def connect(self, name: str, timeout: float | None) -> pyxfer.Peer:
        """Start to connect, without waiting for the handshake."""
        if not is_address(name):
            raise pyxfer.InvalidError(
                f"{name!r} is no host:port, and only a metadata store can resolve a name: "
                "give both engines metadata=..., or connect to the peer's engine.address"
            )
        return self._engine._dial(name, None)

    def peers(self, timeout: float | None) -> list[str]:
        raise pyxfer.InvalidError("only a metadata store knows of other engines: give metadata=...")

    def wait_for_peers(self, peers: int | Iterable[str], timeout: float | None) -> list[str]:
        return self.peers(timeout)

    def close(self) -> None:
        """Give the name up."""


def is_peer_to_peer(metadata: str) -> bool:
    return metadata.strip().upper() in ("", "P2PHANDSHAKE")


def _is_loopback(host: str) -> bool:
    return host.startswith("127.") or host.strip("[]").lower() in ("::1", "localhost")


def is_address(text: str) -> bool:
    host, _, port = text.strip().rpartition(":")
    return bool(host) and port.isdecimal()

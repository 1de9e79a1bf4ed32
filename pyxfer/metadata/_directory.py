"""What an engine knows about names: nothing by default, or whatever its store holds."""

from collections.abc import Iterable

from pyxfer._connection import Connection
from pyxfer._core import Core
from pyxfer._errors import InvalidError
from pyxfer.metadata._listing import Listing
from pyxfer.metadata._record import Record

_NO_STORE = "only a metadata store knows of other engines: give metadata=..."


class Directory:
    """Peer to peer, where a peer is named by its address."""

    names_only = False  # with a store: never take a target for an address
    may_block = False  # `connect` waits for a store

    def __init__(self, core: Core, labels: dict[str, str]) -> None:
        self._core = core
        self.labels = labels

    def connect(self, name: str, timeout: float | None) -> Connection:
        """Start to connect, without waiting for the handshake."""
        if not is_address(name):
            raise InvalidError(
                f"{name!r} is no host:port, and only a metadata store can resolve a name: "
                "give both engines metadata=..., or connect to the peer's engine.address"
            )
        return Connection(self._core.handle, name)

    def peers(self, labels: dict[str, str], timeout: float | None) -> list[str]:
        raise InvalidError(_NO_STORE)

    def wait_for_peers(
        self, peers: int | Iterable[str], labels: dict[str, str], timeout: float | None
    ) -> list[str]:
        raise InvalidError(_NO_STORE)

    def record_of(self, name: str, timeout: float | None) -> Record:
        raise InvalidError(_NO_STORE)

    def latest_listing(self) -> Listing | None:
        """For a watch. This never waits."""
        raise InvalidError(_NO_STORE)

    def leave(self, timeout: float | None) -> None:
        """There is no list to leave, and a service's way of stopping need not know that."""


def is_peer_to_peer(metadata: str) -> bool:
    return metadata.strip().upper() in ("", "P2PHANDSHAKE")


def is_address(text: str) -> bool:
    host, _, port = text.strip().rpartition(":")
    return bool(host) and port.isdecimal()

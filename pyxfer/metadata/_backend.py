"""What the clients of etcd, Redis and HTTP stores share."""

from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import quote, unquote

from pyxfer.metadata import Store

REQUEST_TIMEOUT = 2.0  # for one request to one server


class UnusableError(ConnectionError):
    """The store answers, but cannot work as it is set up."""


class NotReadyError(ConnectionError):
    """The store answers, and may work soon, as after a failover."""


class Backend(Store, Protocol):
    @property
    def has_answered(self) -> bool:
        """Whether the store has shown that it is there, so that a delay means that it is busy."""

    def records(self) -> dict[str, bytes]:
        """Every record, by name."""

    def close(self) -> None: ...


class Adapted:
    """A store of the user's own, as a backend."""

    has_answered = False

    def __init__(self, store: Store) -> None:
        self._store = store

    def __str__(self) -> str:
        return type(self._store).__name__

    def get(self, name: str) -> bytes | None:
        return self._store.get(name)

    def swap(self, name: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        return self._store.swap(name, old, new, ttl)

    def renew(self, name: str, record: bytes, ttl: float) -> bool:
        return self._store.renew(name, record, ttl)

    def names(self) -> list[str]:
        return self._store.names()

    def records(self) -> dict[str, bytes]:
        return {name: held for name in self.names() if (held := self.get(name)) is not None}

    def close(self) -> None:
        """It is the user's to close."""


def is_loopback(host: str) -> bool:
    """Whether the host says so itself. This asks no name server."""
    return host.startswith("127.") or host.strip("[]").lower() in ("::1", "localhost")


@dataclass(frozen=True)
class StoreSettings:
    """A connection string, taken apart."""

    kind: str
    tls: bool
    endpoints: list[tuple[str, int]]
    path: str
    user: str
    password: str = field(repr=False)
    namespace: str
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    folder: str = ""  # within the namespace, for keys that no engine is to list

    def __str__(self) -> str:
        """The string without its credentials, for messages."""
        hosts = ",".join(f"[{h}]:{p}" if ":" in h else f"{h}:{p}" for h, p in self.endpoints)
        return f"{self.kind}{'s' * self.tls}://{hosts}{self.path}"

    @property
    def is_on_loopback(self) -> bool:
        return any(is_loopback(host) for host, _ in self.endpoints)

    @property
    def root(self) -> str:
        return f"pyxfer/{quote(self.namespace, safe='')}/{self.folder}"

    def key(self, name: str) -> str:
        # Mooncake's HTTP server creates a key atomically only if it contains "rpc_meta".
        return f"{self.root}rpc_meta/{quote(name, safe='', errors='replace')}"

    def name(self, key: bytes) -> str:
        return unquote(key[len(self.key("")) :])

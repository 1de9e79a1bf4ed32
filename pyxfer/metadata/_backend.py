"""What the clients of etcd, Redis and HTTP stores share."""

from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import quote, unquote

from pyxfer.metadata import Store

REQUEST_TIMEOUT = 2.0  # for one request to one server


class Backend(Store, Protocol):
    def close(self) -> None: ...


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

    def __str__(self) -> str:
        """The string without its credentials, for messages."""
        hosts = ",".join(f"[{h}]:{p}" if ":" in h else f"{h}:{p}" for h, p in self.endpoints)
        return f"{self.kind}{'s' * self.tls}://{hosts}{self.path}"

    @property
    def root(self) -> str:
        return f"pyxfer/{quote(self.namespace, safe='')}/"

    def key(self, name: str) -> str:
        # Mooncake's HTTP server creates a key atomically only if it contains "rpc_meta".
        return f"{self.root}rpc_meta/{quote(name, safe='', errors='replace')}"

    def name(self, key: bytes) -> str:
        return unquote(key[len(self.key("")) :])

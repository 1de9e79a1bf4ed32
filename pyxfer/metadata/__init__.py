"""Names in place of addresses.

`Engine(name, metadata=...)` takes a connection string, or any object that is a `Store`.
"""

from typing import Protocol, runtime_checkable

from pyxfer.metadata._watch import PeerEvent, PeerWatch

__all__ = ["PeerEvent", "PeerWatch", "Store"]

PeerEvent.__module__ = PeerWatch.__module__ = __name__


@runtime_checkable
class Store(Protocol):
    """Keeps one small record for each engine's name.

    An engine calls its store from one thread of its own, so a call may block, though it should
    give up within seconds. Any exception counts as an outage and the call is repeated later,
    except that `PermissionError` is not retried.
    """

    def get(self, name: str, /) -> bytes | None:
        """Return the name's record, or None."""

    def swap(self, name: str, old: bytes | None, new: bytes | None, ttl: float, /) -> bool:
        """If the record is `old`, replace it with `new` in one step and return True.

        None stands for no record. A store with leases drops `new` after `ttl` seconds.
        """

    def renew(self, name: str, record: bytes, ttl: float, /) -> bool:
        """If the record is still `record`, keep it for `ttl` more seconds and return True."""

    def names(self) -> list[str]:
        """Return every name that has a record, in any order."""

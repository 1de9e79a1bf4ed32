"""Batched reads and writes between the registered memory of processes."""

from typing import TYPE_CHECKING, Any

from pyxfer import _native
from pyxfer.engine import Engine, Notification
from pyxfer.errors import (
    BusyError,
    CancelledError,
    ClosedError,
    DeniedError,
    DeviceError,
    Error,
    ExistsError,
    InvalidError,
    InvalidTypeError,
    LimitError,
    NoMemoryError,
    NoPathError,
    NotFoundError,
    OutOfRangeError,
    OverlapError,
    PeerLostError,
    RefusedError,
    RevokedError,
    SenderFailedError,
    StaleError,
    StillMappedError,
    SystemCallError,
    TimedOutError,
    UnauthenticatedError,
)
from pyxfer.peer import Field, Peer
from pyxfer.region import Region, RemoteRegion
from pyxfer.transfer import Arrival, Transfer, wait_any

if TYPE_CHECKING:
    from pyxfer.kv import KVCache

__version__: str

__all__ = [
    "Arrival",
    "BusyError",
    "CancelledError",
    "ClosedError",
    "DeniedError",
    "DeviceError",
    "Engine",
    "Error",
    "ExistsError",
    "Field",
    "InvalidError",
    "InvalidTypeError",
    "KVCache",
    "LimitError",
    "NoMemoryError",
    "NoPathError",
    "NotFoundError",
    "Notification",
    "OutOfRangeError",
    "OverlapError",
    "Peer",
    "PeerLostError",
    "RefusedError",
    "Region",
    "RemoteRegion",
    "RevokedError",
    "SenderFailedError",
    "StaleError",
    "StillMappedError",
    "SystemCallError",
    "TimedOutError",
    "Transfer",
    "UnauthenticatedError",
    "wait_any",
]


def __getattr__(name: str) -> Any:
    if name == "KVCache":  # it needs NumPy, which is slow to import
        from pyxfer.kv import KVCache

        return KVCache
    if name == "__version__":
        return _native.text(_native.lib.pyxfer_version())
    raise AttributeError(f"module 'pyxfer' has no attribute {name!r}")

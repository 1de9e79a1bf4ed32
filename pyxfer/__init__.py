"""Batched reads and writes between the registered memory of processes."""

from typing import TYPE_CHECKING, Any

from pyxfer import _native
from pyxfer._engine import Engine
from pyxfer._errors import (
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
from pyxfer._notifications import Notification
from pyxfer._peer import Field, Peer
from pyxfer._region import Region, RemoteRegion
from pyxfer._transfer import Arrival, Transfer, wait_any

if TYPE_CHECKING:
    from pyxfer._kv import KVCache
    from pyxfer._weights import Weights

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
    "Weights",
    "wait_any",
]

# Tracebacks and pickles must name these as users do.
for _kind in (Notification, *(globals()[name] for name in __all__ if name.endswith("Error"))):
    _kind.__module__ = __name__


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "KVCache":  # it needs NumPy, which is slow to import
        from pyxfer._kv import KVCache

        return KVCache
    if name == "Weights":
        from pyxfer._weights import Weights

        return Weights
    if name == "__version__":
        return _native.text(_native.lib.pyxfer_version())
    raise AttributeError(f"module 'pyxfer' has no attribute {name!r}")

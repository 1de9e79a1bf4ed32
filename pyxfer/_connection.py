"""The C handle of a peer."""

from collections.abc import Callable
from typing import Any

from pyxfer import _native
from pyxfer._native import NULL, check, encode, lib, text


class Connection:
    """Refers to no `Engine`, so that a dropped transfer can hold it and the engine still closes."""

    def __init__(
        self,
        engine_handle: Any,
        address: str,
        name: str | None = None,
        exactly: tuple[int, str | None] | None = None,
    ) -> None:
        """`exactly` is the generation of the only engine that will do, and its secret if any."""
        self.address = address
        self.required_name = name
        # For a name from a store: runs before each transfer, and gives the timeout that is left.
        self.refresh: Callable[[Connection, float | None], float | None] | None = None
        self.looked_up = float("-inf")  # when `connect` did, until the first transfer
        self._info = _native.struct("pyxfer_peer_info")  # threads may share it for one number
        c_name = NULL if name is None else encode(name, "the peer's name")
        connect, terms = lib.pyxfer_connect, [c_name]
        if exactly:
            generation, secret = exactly
            connect = lib.pyxfer_connect_exactly
            terms = [generation, encode(secret, "the secret") if secret else NULL]
        c_address, free = encode(address, "the address"), lib.pyxfer_peer_free
        self.handle = _native.create("pyxfer_peer", free, connect, engine_handle, c_address, *terms)

    def describe(self) -> Any:
        info = _native.struct("pyxfer_peer_info")
        check(lib.pyxfer_peer_describe(self.handle, info))
        return info

    @property
    def name(self) -> str | None:
        info = self.describe()  # an array member does not keep its struct alive
        return text(info.name) or self.required_name

    @property
    def connected(self) -> bool:
        check(lib.pyxfer_peer_describe(self.handle, self._info))
        return bool(self._info.connected)

    def set_address(self, address: str) -> None:
        """A connection attempt that is under way starts again at a new address."""
        check(lib.pyxfer_peer_set_address(self.handle, encode(address, "the address")))
        self.address = address

    def close(self) -> None:
        lib.pyxfer_peer_close(self.handle)

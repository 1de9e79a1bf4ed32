"""`TransferEngine`'s calls for memory: registration, and managed buffers."""

import ctypes
import mmap
import threading
from typing import Any

import pyxfer
from pyxfer._native import ffi
from pyxfer.compat._text import as_bytes
from pyxfer.compat.mooncake import _sleep
from pyxfer.compat.mooncake._base import Base, coded
from pyxfer.compat.mooncake._batches import MalformedError, Numbers, words

_REGISTRATION_CODES = {
    pyxfer.LimitError: -2,
    pyxfer.NotFoundError: -3,
    pyxfer.StillMappedError: -4,
    pyxfer.OverlapError: -7,
    pyxfer.DeviceError: -202,
    pyxfer.NoMemoryError: -302,
}


class Regions(Base):
    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()  # no transfer takes it
        self._regions: dict[int, pyxfer.Region] = {}
        self._asleep: set[pyxfer.Region] = set()  # of those, the ones put aside while vLLM sleeps
        self._managed: dict[int, mmap.mmap] = {}

    def _register(self, address: int, length: int, access: Any) -> pyxfer.Region:
        owner = self._managed.get(address)  # the engine keeps it mapped for as long as it runs
        return self._open.engine.register_address(address, length, access=access, owner=owner)

    def _register_all(self, addresses: Numbers, lengths: Numbers, access: str | None) -> int:
        if len(addresses) != len(lengths):
            raise MalformedError(f"there are {len(addresses)} addresses and {len(lengths)} lengths")
        ranges = zip(words(addresses), words(lengths), strict=True)
        added: dict[int, pyxfer.Region] = {}
        with self._lock:
            try:
                for address, length in ranges:
                    added[address] = self._register(address, length, access)
            except BaseException:
                for region in added.values():
                    region.unregister()
                raise
            self._regions |= added
        if any(region.memory == "cuda" for region in added.values()):
            _sleep.follow(self)
        return 0

    def _unregister_all(self, addresses: Numbers) -> int:
        starts = dict.fromkeys(words(addresses))
        still_mapped = None
        with self._lock:
            for address in starts:
                if address not in self._regions:
                    raise pyxfer.NotFoundError(f"no registered region starts at {address:#x}")
            for address in starts:
                try:
                    self._regions[address].unregister()
                except pyxfer.StillMappedError as error:  # it is unregistered all the same
                    still_mapped = error
                del self._regions[address]
        if still_mapped:
            raise still_mapped
        return 0

    @coded(-1, _REGISTRATION_CODES)
    def register_memory(
        self, buffer_addr: int, capacity: int, location: str = "*", remote_accessible: bool = True
    ) -> int:
        """Register host or GPU memory. The pointer tells which, so `location` is not used."""
        access = None if remote_accessible else "local"
        return self._register_all([buffer_addr], [capacity], access)

    @coded(-1, _REGISTRATION_CODES)
    def batch_register_memory(
        self, buffer_addresses: Numbers, capacities: Numbers, location: str = "*"
    ) -> int:
        """Register all of these ranges, or none."""
        return self._register_all(buffer_addresses, capacities, None)

    @coded(-1, _REGISTRATION_CODES)
    def unregister_memory(self, buffer_addr: int, /) -> int:
        """On return nothing more is written to the region."""
        return self._unregister_all([buffer_addr])

    @coded(-1, _REGISTRATION_CODES)
    def batch_unregister_memory(self, buffer_addresses: Numbers, /) -> int:
        """Unregister all of these regions, or, if one is unknown, none."""
        return self._unregister_all(buffer_addresses)

    @coded(0)
    def allocate_managed_buffer(self, length: int, /) -> int:
        """Return the address of new, registered host memory, or 0."""
        try:
            memory = mmap.mmap(-1, max(words([length])[0], 1), mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise pyxfer.NoMemoryError(f"cannot allocate {length} bytes: {error}") from None
        address = int(ffi.cast("uintptr_t", ffi.from_buffer(memory)))
        self._managed[address] = memory
        try:
            self._register_all([address], [len(memory)], "read-write")
        except BaseException:
            if self._regions.get(address):
                self._unregister_all([address])
            del self._managed[address]
            raise
        return address

    @coded(0)
    def free_managed_buffer(self, address: int, length: int, /) -> int:
        if self._managed.pop(address, None) is None:
            raise pyxfer.NotFoundError(f"no managed buffer starts at {address:#x}")
        return self._unregister_all([address])

    @coded(-1)
    def write_bytes_to_buffer(self, address: int, data: bytes | str, length: int, /) -> int:
        """Copy to host memory of this process."""
        data = as_bytes(data)
        address, length = words([address, length])
        if length > len(data) or (length and not address):
            raise MalformedError(f"cannot copy {length} of {len(data)} bytes to {address:#x}")
        ctypes.memmove(address, data, length)
        return 0

    def read_bytes_from_buffer(self, address: int, length: int, /) -> bytes:
        """Copy from host memory of this process."""
        address, length = words([address, length])
        return bytes(ffi.unpack(ffi.cast("char *", address), length)) if length else b""

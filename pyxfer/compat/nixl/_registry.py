"""An agent's registrations: counted, free to overlap, and found again by value."""

import bisect
import contextlib
import itertools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pyxfer
from pyxfer.compat.nixl import _files
from pyxfer.compat.nixl._errors import nixlBackendError, nixlNotFoundError
from pyxfer.compat.nixl._lists import nixlRegDList, nixlXferDList
from pyxfer.compat.nixl._metadata import ENTRY, Snapshot
from pyxfer.compat.nixl._types import FILE_SEG, VRAM_SEG

Value = tuple[int, int, int, int]  # type, device, address and length


@dataclass(slots=True)
class _Registration:
    region: pyxfer.Region | None  # None if it is empty
    entry: bytes
    file: tuple[int, int] | None  # device and inode
    count: int = 0


def _values(descs: nixlRegDList | nixlXferDList) -> Iterator[Value]:
    words = descs._words
    return zip(itertools.repeat(int(descs.getType())), words[2::3], words[::3], words[1::3])


class Registry:
    """Ray deregisters in finalisers, which may run inside any call here. So the lock is
    re-entrant, and the table changes only by single calls that run no Python."""

    def __init__(self, engine: pyxfer.Engine) -> None:
        self._engine = engine
        self._lock = threading.RLock()  # no transfer takes it
        self._registrations: dict[Value, _Registration] = {}
        self._files = _files.Files(engine)
        self._entries: list[bytes] = []  # sorted
        self._version = 0
        self._latest = 0, Snapshot()

    def latest(self) -> tuple[int, Snapshot]:
        """A version, and a snapshot that is no older."""
        latest, version = self._latest, self._version
        if latest[0] != version:
            self._latest = latest = version, Snapshot(b"".join(self._entries))
        return latest

    @property
    def snapshot(self) -> Snapshot:
        return self.latest()[1]

    def part(self, descs: nixlRegDList) -> Snapshot:
        with self._lock:
            self._require(set(_values(descs)))
            entries = {self._registrations[value].entry for value in _values(descs)}
        return Snapshot(b"".join(sorted(entries)))

    def add(self, descs: nixlRegDList) -> None:
        """Register all, or none."""
        added = []
        with self._lock:
            try:
                for value, text in zip(_values(descs), descs._texts, strict=True):
                    self._add(value, text)
                    added.append(value)
            except BaseException as error:
                with contextlib.suppress(nixlBackendError):
                    self._remove_all(added)
                if isinstance(error, pyxfer.Error | OSError):
                    raise nixlBackendError(f"descriptor {len(added)}: {error}") from None
                raise

    def _add(self, value: Value, text: bytes) -> None:
        kind, device, address, length = value
        with contextlib.ExitStack() as stack:
            fd = stack.enter_context(_files.opened(device, text)) if kind == FILE_SEG else None
            file = None if fd is None else _files.identity(os.fstat(fd))
            if known := self._registrations.get(value):
                if known.file != file:
                    raise pyxfer.ExistsError(f"device {device} still stands for another file")
                known.count += 1
                return
            if not length:
                region = None
            elif fd is not None:
                region = self._files.register(fd, address + length)
            else:
                region = self._register_memory(kind, address, length)
        entry = ENTRY.pack(*value, region._key) if region else b""
        self._registrations[value] = _Registration(region, entry, file, 1)
        if entry:
            bisect.insort(self._entries, entry)
            self._version += 1

    def _register_memory(self, kind: int, address: int, length: int) -> pyxfer.Region:
        region = self._engine.register_address(address, length, overlap=True)
        if kind == VRAM_SEG and region.memory == "host":
            try:
                region._refuse_unknown_gpu()
            except BaseException:
                region.unregister()
                raise
        return region

    def remove(self, descs: nixlRegDList) -> None:
        """Deregister all or, if one is unknown, none."""
        values = list(_values(descs))
        with self._lock:
            self._require(values)
            self._remove_all(values)

    def _require(self, values: list[Value] | set[Value]) -> None:
        for value, times in Counter(values).items():
            if not (known := self._registrations.get(value)) or known.count < times:
                _, device, address, length = value
                raise nixlNotFoundError(
                    f"the {length} bytes at {address:#x} of device {device} are not registered"
                )

    def _remove_all(self, values: list[Value]) -> None:
        still_mapped = None
        for value in values:
            known = self._registrations[value]
            known.count -= 1
            if known.count:
                continue
            del self._registrations[value]
            if known.region:
                position = map(bisect.bisect_left, [self._entries], [known.entry])
                next(map(self._entries.pop, position))
                self._version += 1
                try:
                    known.region.unregister()
                except pyxfer.StillMappedError as error:  # it is unregistered all the same
                    still_mapped = error
        if still_mapped:
            raise nixlBackendError(str(still_mapped))

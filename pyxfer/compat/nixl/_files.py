"""`FILE` descriptors: an open file's number, or flags and a path in the text."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator

import pyxfer

_MODES = {b"ro": os.O_RDONLY, b"rw": os.O_RDWR}
_FLAGS = {
    b"create": os.O_CREAT,
    b"direct": os.O_DIRECT,
    b"noatime": os.O_NOATIME,
    b"sync": os.O_SYNC,
}


def _split(text: bytes) -> tuple[int, bytes] | None:
    """The flags and the path of a text such as "rw,create:/a/b". Any other is only a label."""
    words, _, path = text.partition(b":")
    mode, *flags = words.split(b",")
    if not path or mode not in _MODES or set(flags) - _FLAGS.keys():
        return None
    return _MODES[mode] | sum(_FLAGS[flag] for flag in set(flags)), path


@contextlib.contextmanager
def opened(device: int, text: bytes) -> Iterator[int]:
    if not (named := _split(text)):
        yield min(device, 2**31 - 1)  # a larger one is as invalid
        return
    fd = os.open(os.fsdecode(named[1]), named[0], 0o644)
    try:
        yield fd
    finally:
        os.close(fd)


def identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


class Regions:
    """Registrations of one file share a few regions, as each region takes a descriptor."""

    def __init__(self, engine: pyxfer.Engine) -> None:
        self._engine = engine
        self._by_kind: dict[object, pyxfer.Region] = {}
        self._holders: dict[pyxfer.Region, list[object]] = {}  # its kind, once for each

    def hold(self, fd: int, end: int) -> pyxfer.Region:
        status = os.fstat(fd)
        nbytes = 1 << (end - 1).bit_length()
        if stat.S_ISBLK(status.st_mode):  # which has no room past its end
            nbytes = end
        kind = identity(status), fcntl.fcntl(fd, fcntl.F_GETFL), nbytes
        if (region := self._by_kind.get(kind)) is None:
            region = self._engine.register_file(fd, nbytes=nbytes, access="local")
            self._by_kind[kind], self._holders[region] = region, []
        self._holders[region].append(kind)
        return region

    def release(self, region: pyxfer.Region) -> None:
        kind = self._holders[region].pop()
        if not self._holders[region]:
            del self._holders[region], self._by_kind[kind]
            region.unregister()


def query(text: bytes) -> dict[str, str] | None:
    """What `query_memory` tells of the file at a path."""
    named = _split(text)
    try:
        status = os.stat(named[1] if named else text)
    except (OSError, ValueError):
        return None
    found = {"size": status.st_size, "mode": status.st_mode, "mtime": int(status.st_mtime)}
    return {name: str(value) for name, value in found.items()}

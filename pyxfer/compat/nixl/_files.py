"""`FILE` descriptors: an open file's number, or flags and a path in the text."""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Iterator

import pyxfer
from pyxfer._region import register_file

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


class _Duplicate:
    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)
        weakref.finalize(self, os.close, self.fd).atexit = False  # the engine closes after that


class Files:
    """Each slot of a file is a region, to be fenced alone. They share one descriptor."""

    def __init__(self, engine: pyxfer.Engine) -> None:
        self._engine = engine
        self._duplicates: weakref.WeakValueDictionary[object, _Duplicate]
        self._duplicates = weakref.WeakValueDictionary()

    def register(self, fd: int, end: int) -> pyxfer.Region:
        kind = identity(os.fstat(fd)), fcntl.fcntl(fd, fcntl.F_GETFL)
        self._duplicates[kind] = shared = self._duplicates.get(kind) or _Duplicate(fd)
        return register_file(self._engine, shared.fd, None, end, "local", False, False, shared)


def query(text: bytes) -> dict[str, str] | None:
    """What `query_memory` tells of the file at a path."""
    named = _split(text)
    try:
        status = os.stat(named[1] if named else text)
    except (OSError, ValueError):
        return None
    found = {"size": status.st_size, "mode": status.st_mode, "mtime": int(status.st_mtime)}
    return {name: str(value) for name, value in found.items()}

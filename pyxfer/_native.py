"""Loads libpyxfer, and converts arguments, statuses and text at its border.

Ctrl-C is raised when a function is entered, when a loop goes round, and when a call into C
returns, whose result is then lost. So what C writes to an output is released in an `except`, and
a function that returns something to be released makes no call after claiming it.
"""

import itertools
import json
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyxfer import _errors as errors

T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.abspath(__file__))

try:
    import pyxfer._abi as _abi
except ModuleNotFoundError as missing:
    if missing.name != "pyxfer._abi":
        raise
    raise ImportError(
        f"pyxfer was imported from its source folder, {_PACKAGE}, which holds no built library. "
        "Install it with `pip install .`, then start Python in another directory, or with "
        "`python -P` (Python 3.11 and later)."
    ) from None


def _find_library() -> str:
    # Some systems keep Python code and native code in different site folders.
    folders = [f"{site}/.pyxfer.mesonpy.libs" for site in (os.path.dirname(_PACKAGE), *sys.path)]
    folders.insert(1, f"{os.path.dirname(_abi.__file__)}/csrc")  # an editable install
    for folder in folders:
        if os.path.exists(path := f"{folder}/libpyxfer.so.1"):
            return path
    raise ImportError(f"libpyxfer.so.1 is missing from {folders[0]}: install pyxfer again")


#: In a wheel, include/pyxfer.h and pkgconfig/pyxfer.pc lie in the same folder.
LIBRARY = os.environ.get("_PYXFER_LIBRARY") or _find_library()

ffi: Any = _abi.ffi
lib: Any = ffi.dlopen(LIBRARY)
NULL: Any = ffi.NULL
PENDING: int = lib.PYXFER_PENDING

#: Python handles signals only between C calls, so the main thread's block for no longer than this.
SIGNAL_INTERVAL = 0.1

_ERRORS: dict[int, type[errors.Error]] = {
    lib.PYXFER_INVALID: errors.InvalidError,
    lib.PYXFER_OUT_OF_RANGE: errors.OutOfRangeError,
    lib.PYXFER_DENIED: errors.DeniedError,
    lib.PYXFER_NOT_FOUND: errors.NotFoundError,
    lib.PYXFER_EXISTS: errors.ExistsError,
    lib.PYXFER_OVERLAP: errors.OverlapError,
    lib.PYXFER_STALE: errors.StaleError,
    lib.PYXFER_LIMIT: errors.LimitError,
    lib.PYXFER_BUSY: errors.BusyError,
    lib.PYXFER_TIMED_OUT: errors.TimedOutError,
    lib.PYXFER_CANCELLED: errors.CancelledError,
    lib.PYXFER_REVOKED: errors.RevokedError,
    lib.PYXFER_REFUSED: errors.RefusedError,
    lib.PYXFER_UNAUTHENTICATED: errors.UnauthenticatedError,
    lib.PYXFER_PEER_LOST: errors.PeerLostError,
    lib.PYXFER_SENDER_FAILED: errors.SenderFailedError,
    lib.PYXFER_NO_PATH: errors.NoPathError,
    lib.PYXFER_NO_MEMORY: errors.NoMemoryError,
    lib.PYXFER_SYSTEM_ERROR: errors.SystemCallError,
    lib.PYXFER_DEVICE_ERROR: errors.DeviceError,
    lib.PYXFER_STILL_MAPPED: errors.StillMappedError,
    lib.PYXFER_CLOSED: errors.ClosedError,
}


def text(string: Any) -> str:
    """Decode a C string."""
    return str(ffi.string(string), "utf-8", "replace")


def error(status: int) -> errors.Error:
    """The exception for the call that has just failed on this thread."""
    return _ERRORS.get(status, errors.Error)(text(lib.pyxfer_last_error()))


def status_of(failure: Exception) -> int:
    """The status that `error` turns into this kind of exception."""
    statuses = {kind: status for status, kind in _ERRORS.items()}
    statuses |= {MemoryError: lib.PYXFER_NO_MEMORY, Exception: lib.PYXFER_INVALID}  # type: ignore[dict-item]
    return next(statuses[kind] for kind in type(failure).__mro__ if kind in statuses)


def check(status: int) -> None:
    if status:
        raise error(status)


def call(function: Callable[..., T], *arguments: Any) -> T:
    """Call into C so that Ctrl-C comes after the caller has the result: unpacking is no call."""
    [result] = itertools.starmap(function, [arguments])
    return result


def create(kind: str, free: Any, function: Callable[..., int], *arguments: Any) -> Any:
    """Call a function that makes a handle, and return one that is freed when it is dropped."""
    out = ffi.new(f"{kind} **")
    try:
        check(function(*arguments, out))
    except BaseException:
        free(out[0])
        raise
    return ffi.gc(out[0], free)


def event_fd(engine: Any, queue: int) -> int:
    fd = ffi.new("int *")
    check(lib.pyxfer_event_fd(engine, queue, fd))
    return int(fd[0])


def struct(name: str) -> Any:
    """A zeroed struct with its `size` set."""
    pointer = ffi.new(f"{name} *")
    pointer.size = ffi.sizeof(name)
    return pointer


def take_json(function: Callable[[Any, Any], int], argument: Any) -> dict[str, Any]:
    """Call a function that gives JSON, and parse it."""
    out = ffi.new("char **")
    try:
        check(function(argument, out))
        # Other threads get the GIL only in Python code, and 100,000 regions take 0.3 s to parse.
        return dict(json.loads(text(out[0]), object_hook=lambda members: members))
    finally:
        lib.pyxfer_free(out[0])


def encode(value: str, what: str) -> bytes:
    if not isinstance(value, str):
        raise errors.InvalidTypeError(f"{what} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise errors.InvalidError(f"{what} holds a NUL character")
    return value.encode("utf-8", "surrogateescape")


def unsigned(value: Any, what: str, bits: int = 64) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise errors.InvalidTypeError(
            f"{what} must be an integer, not {type(value).__name__}"
        ) from None
    if number >> bits:
        raise errors.InvalidError(f"{what} is {number}, but must be from 0 to 2**{bits} - 1")
    return number


def deadline(timeout: float | None) -> float:
    """A `timeout` argument for C, where 0 takes the engine's setting."""
    if timeout is None:
        return 0.0
    try:
        if timeout > 0:
            return timeout
    except TypeError:
        raise errors.InvalidTypeError(f"timeout is {timeout!r}, but must be a number") from None
    raise errors.InvalidError(f"timeout is {timeout}, but must be a positive number of seconds")


def wait(poll: Callable[[float], int], timeout: float | None, step: float | None = None) -> int:
    """Repeat a waiting call until its status is not PENDING, or `timeout` has passed.

    Each call waits up to `step`. By default only the main thread, which gets the signals, wakes.
    """
    if step is None:
        step = SIGNAL_INTERVAL if threading.get_ident() == threading.main_thread().ident else 3600
    end = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        left = end - time.monotonic()
        status = poll(min(left, step) if left > 0 else 0.0)
        if status != PENDING or not left > step:
            return status


def _setting_text(value: object) -> str:
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(map(str, value))
    return str(value)


def setting_pairs(settings: Mapping[str, object]) -> list[Any]:
    """Settings as the C library takes them. A value of None is left out."""
    return [
        *(
            ffi.new("char[]", encode(item, f"the setting {name}"))
            for name, value in settings.items()
            if value is not None
            for item in (name, _setting_text(value))
        ),
        NULL,
    ]


def survey(**settings: object) -> dict[str, Any]:
    """This host as an engine with these settings would see it."""
    return take_json(lib.pyxfer_survey, setting_pairs(settings))

"""The options of a transfer, from keyword arguments to a pyxfer_transfer_options."""

import sys
from collections.abc import Collection
from typing import Any, Literal, TypedDict

from pyxfer import _native
from pyxfer._errors import InvalidError, InvalidTypeError
from pyxfer._native import NULL, ffi, lib, unsigned

Priority = Literal["high", "normal", "low"]
RequestId = int | str

_PRIORITY_FLAGS = {"high": lib.PYXFER_HIGH_PRIORITY, "normal": 0, "low": lib.PYXFER_LOW_PRIORITY}


class Options(TypedDict, total=False):
    """What any read or write takes besides its pieces."""

    timeout: float | None
    notify: bytes | None
    request: RequestId | None
    more: bool
    after: object
    priority: Priority | None


def request_id(request: object) -> tuple[int, Any]:
    """The number, and the C string or NULL."""
    if isinstance(request, str):
        return 0, ffi.new("char[]", _native.encode(request, "request"))
    try:
        return unsigned(request, "request"), NULL
    except InvalidTypeError:
        raise InvalidTypeError(
            f"request must be an integer or a str, not {type(request).__name__}"
        ) from None


def _priority_flag(priority: object) -> int:
    word = priority.strip().lower() if isinstance(priority, str) else None
    if word is None or (flag := _PRIORITY_FLAGS.get(word)) is None:
        raise (InvalidTypeError if word is None else InvalidError)(
            f'priority is {priority!r}, but must be "high", "normal" or "low"'
        )
    return int(flag)


def _ordering(after: Any) -> tuple[int, int]:
    """The flag and the driver's handle for a CUDA stream or event."""
    if hasattr(after, "cuda_event"):  # torch; 0 until it is recorded
        return lib.PYXFER_AFTER_EVENT if after.cuda_event else 0, after.cuda_event
    if hasattr(after, "cuda_stream"):  # torch
        after = after.cuda_stream
    elif hasattr(after, "__cuda_stream__"):  # cuda.core, CuPy
        after = after.__cuda_stream__()[1]
    elif type(after) is not int:
        raise InvalidTypeError(
            f"after must be a CUDA stream, an event or False, not {type(after).__name__}"
        )
    return lib.PYXFER_AFTER_STREAM, unsigned(after, "after")


def fill(
    options: Any,
    gpus: Collection[Any],
    *,
    timeout: float | None = None,
    notify: Any = None,
    request: RequestId | None = None,
    more: bool = False,
    after: object = None,
    priority: Priority | None = None,
    **unknown: object,
) -> object:
    """Set the members of a pyxfer_transfer_options. Returns the buffers that it then points to."""
    if unknown:
        known = ", ".join(Options.__annotations__)
        raise InvalidTypeError(f"a transfer has no option {min(unknown)!r}; there are: {known}")
    if timeout is not None:
        options.timeout = _native.deadline(timeout)
    if notify is not None:
        try:
            notify = ffi.new("char[]", memoryview(notify).tobytes())
        except TypeError:
            raise InvalidTypeError(
                f"a notification must be bytes, not {type(notify).__name__}"
            ) from None
        options.notification, options.notification_length = notify, len(notify) - 1
    text = None
    if request is not None:
        options.request, text = request_id(request)
        options.request_text = text
        options.flags |= lib.PYXFER_HAS_REQUEST | (lib.PYXFER_MORE if more else 0)
    elif more:
        raise InvalidError("more=True needs a request")
    if priority is not None:
        options.flags |= _priority_flag(priority)
    if after is None and gpus:
        if len(gpus) > 1:
            raise InvalidError(
                "the tensors are on several GPUs, which have no one current stream: "
                "give `after`, or start a transfer for each GPU"
            )
        after = sys.modules["torch"].cuda.current_stream(*gpus)
    if after is not None and after is not False:
        flag, options.after = _ordering(after)
        options.flags |= flag
    return notify, text

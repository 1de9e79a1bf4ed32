"""The small types of `mooncake.engine`."""

import enum
import struct
from dataclasses import dataclass

import pyxfer
from pyxfer.compat._config import log
from pyxfer.compat._text import as_bytes

_NOTIFY = struct.Struct("<4sI")  # a mark and the name's length; the name and the message follow
_MARK = b"\0MC1"


class TransferOpcode(enum.Enum):
    Read = 0
    Write = 1

    def __index__(self) -> int:
        return self.value


@dataclass
class TransferNotify:
    name: str = ""
    msg: str = ""


def pack(notify: TransferNotify) -> bytes:
    name = as_bytes(notify.name)
    return _NOTIFY.pack(_MARK, len(name)) + name + as_bytes(notify.msg)


def unpack(sender: str, data: bytes) -> TransferNotify:
    """One sent through the native API has no name of its own, so it takes its sender's."""
    name = sender.encode()
    if data.startswith(_MARK) and len(data) >= _NOTIFY.size:
        end = _NOTIFY.size + _NOTIFY.unpack_from(data)[1]
        name, data = data[_NOTIFY.size : end], data[end:]
    return TransferNotify(name.decode(errors="replace"), data.decode(errors="replace"))


class ScatterTransferCompletionStatus(enum.Enum):
    COMPLETED = 0
    FAILED_DRAINED = -1
    COMPLETION_UNKNOWN = -2

    def __index__(self) -> int:
        return self.value


class ScatterTransferTicket:
    """A scatter transfer. Dropping the ticket cancels it."""

    def __init__(self, transfer: pyxfer.Transfer | None) -> None:
        """`transfer` is None if it could not start."""
        self._transfer = transfer
        self._status = ScatterTransferCompletionStatus(-2 if transfer else -1)

    @property
    def status(self) -> ScatterTransferCompletionStatus:
        return self.drain(0)

    @property
    def drained(self) -> bool:
        return self.status is not ScatterTransferCompletionStatus.COMPLETION_UNKNOWN

    def drain(self, timeout_ms: float, /) -> ScatterTransferCompletionStatus:
        """Wait up to `timeout_ms` for the end."""
        if transfer := self._transfer:
            try:
                if not transfer.wait(timeout_ms / 1000):
                    return ScatterTransferCompletionStatus.COMPLETION_UNKNOWN
                self._status = ScatterTransferCompletionStatus.COMPLETED
            except pyxfer.Error as error:
                log.error("a scatter transfer failed: %s", error)
                self._status = ScatterTransferCompletionStatus.FAILED_DRAINED
            self._transfer = None
        return self._status

    def __del__(self) -> None:
        if self._transfer:
            self._transfer.cancel()

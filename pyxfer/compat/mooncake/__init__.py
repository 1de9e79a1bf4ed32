"""A replacement for `mooncake.engine`, with its calls, arguments and return codes.

The reason behind every error code goes to the `pyxfer` logger. Both ends must run pyxfer.
"""

from pyxfer.compat.mooncake._engine import TransferEngine
from pyxfer.compat.mooncake._types import (
    ScatterTransferCompletionStatus,
    ScatterTransferTicket,
    TransferNotify,
    TransferOpcode,
)

__all__ = [
    "SUPPORT_CUDA",
    "SUPPORT_EFA",
    "SUPPORT_HIP",
    "SUPPORT_INTRA_NVLINK",
    "SUPPORT_MNNVL",
    "SUPPORT_MULTI_PROTOCOL",
    "SUPPORT_MUSA",
    "Read",
    "ScatterTransferCompletionStatus",
    "ScatterTransferTicket",
    "TransferEngine",
    "TransferNotify",
    "TransferOpcode",
    "Write",
]

Read, Write = TransferOpcode.Read, TransferOpcode.Write

SUPPORT_CUDA = SUPPORT_INTRA_NVLINK = SUPPORT_MULTI_PROTOCOL = True
SUPPORT_EFA = SUPPORT_HIP = SUPPORT_MNNVL = SUPPORT_MUSA = False

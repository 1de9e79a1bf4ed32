"""What pyxfer adds to the connector's messages. A server without it overlooks both additions."""

from typing import Any

from pyxfer.compat._grants import is_grant_id
from pyxfer.compat.mooncake import TransferEngine


def fencing_port(port: int) -> str:
    """A prefill worker that writes under grants announces its port with a leading zero.

    The decoder must know that of a worker that never answers, and the address is all that the
    bootstrap server passes on.
    """
    return f"0{port}"


def is_fencing(address: str) -> bool:
    return address.rpartition(":")[2].startswith("0")


def add_grant(request: str, grant: str) -> str:
    """To a prefill worker, the decoder's request id is only a key to answer with."""
    return f"{request} {grant}"


def grant_of(key: str) -> str | None:
    last = key.rpartition(" ")[2]
    return last if is_grant_id(last) else None


def stand_in(worker: Any) -> TransferEngine | None:
    """None if vLLM was told to use another engine."""
    engine = getattr(getattr(worker, "transfer_backend", worker), "engine", None)
    return engine if isinstance(engine, TransferEngine) else None

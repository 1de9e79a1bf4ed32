"""What pyxfer adds to SGLang's messages. A server without it overlooks both additions."""

from typing import Any

from pyxfer.compat._grants import is_grant_id
from pyxfer.compat.mooncake import TransferEngine

#: A prefill server that writes under grants lists this among its header versions. No decoder speaks
#: it, so it is never chosen. The bootstrap server makes sure that all ranks list the same.
FENCING_VERSION = 247


def add_grant(frames: list[bytes], grant: str) -> list[bytes]:
    return [*frames, grant.encode()]


def take_grant(frames: list[bytes]) -> tuple[list[bytes], str | None]:
    last = frames[-1][:64].decode("latin-1") if len(frames) > 1 else ""
    return (frames[:-1], last) if is_grant_id(last) else (frames, None)


def stand_in(manager: Any) -> TransferEngine | None:
    """None if SGLang was told to use another engine."""
    engine = getattr(manager.engine, "engine", None)
    return engine if isinstance(engine, TransferEngine) else None

"""Variables, addresses and messages, as the stand-ins' users write them."""

import os

from pyxfer._errors import InvalidError


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def number(name: str, default: int) -> int:
    try:
        return int(variable(name) or default)
    except ValueError:
        raise InvalidError(f"{name} is {variable(name)!r}, but must be a whole number") from None


def split_address(text: str, *, needs_port: bool = False) -> tuple[str, int | None]:
    """Return the host and port. In a bare IPv6 address only `needs_port` makes the end a port."""
    text = text.strip()
    host, colon, port = text.rpartition(":")
    bare_ipv6 = ":" in host and not host.endswith("]")
    if colon and port.strip().isdecimal() and (needs_port or not bare_ipv6):
        return host.strip(" []"), int(port)
    return text.strip("[]"), None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else bytes(memoryview(text))

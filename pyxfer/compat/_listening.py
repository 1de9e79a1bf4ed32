"""Where an engine listens in Mooncake's place, and what it advertises.

Mooncake listens on every interface, whatever host it is given. We listen on that host alone where
that can work, and on every interface where it cannot. Whatever is not obeyed is named once.
"""

import contextlib
import enum
import functools
import ipaddress
import logging
import os
import socket

from pyxfer._errors import InvalidError
from pyxfer.compat._text import join_address, number, split_address, variable
from pyxfer.metadata._directory import is_peer_to_peer

_RANGE = [f"MC_{end}_{rpc}_PORT" for end in ("MIN", "MAX") for rpc in ("RPC", "PRC")]


class _Host(enum.Enum):
    """What a host is to this machine. A value says why it cannot be listened on alone."""

    OWN = enum.auto()
    LOOPBACK = enum.auto()
    WILDCARD = enum.auto()
    MAPPED = "resolves to 127.x or ::1 on this host"
    FOREIGN = "is no address of this host"
    UNKNOWN = "does not resolve on this host"


_INDIRECT = (_Host.MAPPED, _Host.FOREIGN, _Host.UNKNOWN)


@functools.cache
def say_once(message: str) -> None:
    logging.getLogger("pyxfer").warning("%s", message)


def default_port() -> int:
    return number("MC_HANDSHAKE_PORT", 12001)


def for_initialize(name: str, metadata: str) -> dict[str, str]:
    """Return `listen`, `advertise` and `ports`, bar those that a PYXFER_* variable decides."""
    host, port = split_address(name)
    bind = variable("MC_TCP_BIND_ADDRESS").strip("[]")
    if is_peer_to_peer(metadata):
        _name_what_needs_a_store(host, bind)
        called, fixed_port = host, 0
    else:
        is_legacy = "MC_LEGACY_RPC_PORT_BINDING" in os.environ
        called = bind or _host_for_store(host, metadata, is_legacy)
        fixed_port = (default_port() if port is None else port) if is_legacy else 0
    if variable("PYXFER_LISTEN"):
        given = "the host given to initialize" if is_peer_to_peer(metadata) else None
        found = _beside_own_listen(called, given or (bind and "MC_TCP_BIND_ADDRESS"), fixed_port)
    else:
        found = for_host(called or _host_for_none(name, metadata), fixed_port)
    return without_our_own(found | {"ports": _ports()}, "advertise", "ports")


def for_host(host: str, port: int) -> dict[str, str]:
    """Return the settings under which peers reach an engine by calling `host`."""
    kind = _classify(host)
    if kind is _Host.WILDCARD:
        return {"listen": join_address(_wildcard(host), port)}
    if kind not in _INDIRECT:
        return {"listen": join_address(host, port)}
    everywhere = _everywhere(host, f"{host!r} {kind.value}")
    return {"listen": join_address(everywhere, port), "advertise": join_address(host, 0)}


def for_config_file(host: str, port: int) -> dict[str, str]:
    """The file outranks PYXFER_LISTEN, unless its host cannot be listened on."""
    if variable("PYXFER_LISTEN") and _classify(host) in _INDIRECT:
        found = _beside_own_listen(host, "the host in Mooncake's configuration", port)
    else:
        found = for_host(host, port)
    return without_our_own(found, "advertise")


def _everywhere(host: str, reason: str) -> str:
    """Every interface, where nobody has asked for that."""
    if not variable("PYXFER_LISTEN"):
        say_once(
            f"{reason}, so this engine listens on every interface, as Mooncake does: "
            "PYXFER_LISTEN narrows that"
        )
    return _wildcard(host)


def without_our_own(found: dict[str, str], *names: str) -> dict[str, str]:
    ours = [name for name in names if variable(f"PYXFER_{name.upper()}")]
    return {name: value for name, value in found.items() if name not in ours}


def _host_for_store(host: str, metadata: str, is_legacy: bool) -> str:
    """A name is only a label, and Mooncake publishes an address of its own choice."""
    kind = _classify(host)
    if kind in (_Host.OWN, _Host.WILDCARD) or (is_legacy and kind is not _Host.UNKNOWN):
        return host
    if kind in (_Host.MAPPED, _Host.FOREIGN):
        return _everywhere(host, f"{host!r} {kind.value}")
    if _is_elsewhere(metadata):
        return _everywhere(host, "the store is not on loopback, and the name gives no way here")
    return ""


def _is_elsewhere(metadata: str) -> bool:
    from pyxfer.metadata._location import parse

    with contextlib.suppress(ValueError):  # as the engine will say
        return not parse(metadata).is_on_loopback
    return False


def _host_for_none(name: str, metadata: str) -> str:
    """Nothing here shows that there are other hosts, so registered memory is not opened to any."""
    advertised = split_address(variable("PYXFER_ADVERTISE"))[0]
    if advertised and _classify(advertised) is not _Host.LOOPBACK:
        return _everywhere(advertised, "PYXFER_ADVERTISE is set")
    remedy = "give it this host's address" if is_peer_to_peer(metadata) else None
    say_once(
        "initialize was given no host that other hosts can reach, so this engine listens on "
        f"loopback: for peers elsewhere, {remedy or 'set MC_TCP_BIND_ADDRESS'}"
    )
    host = split_address(name)[0]
    if _classify(host) is _Host.LOOPBACK:
        return host
    return "::1" if "MC_USE_IPV6" in os.environ else "127.0.0.1"


def _beside_own_listen(called: str, source: str, fixed_port: int) -> dict[str, str]:
    """`source` names what asks for `called`, and is empty if that was only our guess."""
    host, port = split_address(setting := variable("PYXFER_LISTEN"))
    found = {"listen": join_address(host, fixed_port)} if fixed_port and not port else {}
    kind, is_everywhere = _classify(called), _classify(host) is _Host.WILDCARD
    if called and kind is not _Host.WILDCARD:
        if is_everywhere or (source and kind in _INDIRECT):
            found["advertise"] = join_address(called, 0)
        elif source and not set(_resolve(host)) & set(_resolve(called)):
            say_once(
                f"PYXFER_LISTEN is {setting!r}, so peers cannot reach {called!r}, which is "
                f"{source}: make the two agree, or set PYXFER_LISTEN to 0.0.0.0"
            )
    if port and fixed_port and port != fixed_port:
        say_once(
            f"PYXFER_LISTEN is {setting!r}, so this engine does not get port {fixed_port}, which "
            "MC_LEGACY_RPC_PORT_BINDING or Mooncake's configuration asks for: take the port out "
            "of PYXFER_LISTEN"
        )
    elif port and any(map(variable, _RANGE)) and port not in _port_range():
        say_once(
            f"PYXFER_LISTEN is {setting!r}, which is outside MC_MIN_RPC_PORT to MC_MAX_RPC_PORT: "
            "take the port out of PYXFER_LISTEN, or open it in the firewall"
        )
    return found


def _name_what_needs_a_store(host: str, bind: str) -> None:
    others = {
        "MC_TCP_BIND_ADDRESS": bind,
        "PYXFER_ADVERTISE": split_address(variable("PYXFER_ADVERTISE"))[0],
    }
    for name, value in others.items():
        if value and value.lower() != host.lower():
            say_once(
                f"{name} names {value!r}, but with P2PHANDSHAKE peers call the host given to "
                f"initialize, {host!r}: change that host (SGLANG_HOST_IP, VLLM_HOST_IP)"
            )
    if not is_peer_to_peer(variable("PYXFER_METADATA")):
        say_once(
            "PYXFER_METADATA is not used, as initialize was given P2PHANDSHAKE: give the store "
            "there, or unset the variable"
        )


def _port_range() -> range:
    """Firewalls were opened for Mooncake's default as much as for a range that was set."""
    least = number(_RANGE[0], number(_RANGE[1], 15000))
    most = number(_RANGE[2], number(_RANGE[3], 17000))
    if not 0 < least <= most <= 65535:
        raise InvalidError(f"{_RANGE[0]} to {_RANGE[2]} is {least} to {most}, which holds no port")
    return range(least, most + 1)


def _ports() -> str:
    if variable("PYXFER_PORTS") and any(map(variable, _RANGE)):
        say_once("PYXFER_PORTS outranks MC_MIN_RPC_PORT and MC_MAX_RPC_PORT: unset one of them")
    ports = _port_range()
    return f"{ports[0]}-{ports[-1]}"


def _wildcard(host: str) -> str:
    return "::" if ":" in host or "MC_USE_IPV6" in os.environ else "0.0.0.0"


def _resolve(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    # getaddrinfo() would read a number as an address, and 0 as every interface.
    with contextlib.suppress(OSError, ValueError):
        if host and not host.isdecimal():
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return [ipaddress.ip_address(entry[4][0]) for entry in found]
    return []


def _classify(host: str) -> _Host:
    if not (addresses := _resolve(host)):
        return _Host.UNKNOWN
    if addresses[0].is_unspecified:
        return _Host.WILDCARD
    is_numeric = ":" in host or not host.strip("0123456789.")
    if addresses[0].is_loopback and (is_numeric or "localhost" in host.lower()):
        return _Host.LOOPBACK
    if is_numeric and addresses[0].is_link_local:
        return _Host.OWN  # or else it leads nowhere, as the engine will say
    outward = [one for one in addresses if not (one.is_loopback or one.is_link_local)]
    if any(map(_can_bind, outward)):
        return _Host.OWN
    return _Host.FOREIGN if outward else _Host.MAPPED


def _can_bind(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        probe.bind((str(address), 0))
        return True
    return False

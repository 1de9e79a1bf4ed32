"""UCX's and NIXL's settings, as pyxfer's. One that has no counterpart is named once."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pyxfer import _native
from pyxfer.compat._config import log, variable

#: What each of UCX's transports allows. Only the first of each kind also forbids it, after a ^.
_TRANSPORTS = {
    "cuda": (("cuda", "cuda_ipc"), ()),
    "shm": (("sm", "shm", "mm"), ("posix", "sysv", "cma", "knem", "xpmem")),
    "rdma": (("ib", "rc"), ("rc_x", "rc_v", "rc_mlx5", "rc_verbs", "dc", "dc_x", "dc_mlx5", "srd")),
    "tcp": (("tcp",), ()),
}
_LEVELS = {
    **dict.fromkeys(["trace", "debug"], "debug"),
    **dict.fromkeys(["diag", "warn"], "warning"),
    **dict.fromkeys(["error", "fatal"], "error"),
    "info": "info",
}
_SIOCGIFADDR = 0x8915

Settings = dict[str, str]

_named: set[str] = set()


def _items(value: str) -> tuple[bool, list[str]]:
    """Whether a list excludes, and its items."""
    return value.startswith("^"), value.removeprefix("^").replace(",", " ").split()


def _encrypts() -> bool:
    return any(
        s["name"] == "encrypt" and s["value"] for s in _native.survey(devices="")["settings"]
    )


def _transports(value: str) -> Settings | None:
    excludes, items = _items(value.lower())
    names = {item.lstrip("\\").partition(":")[0] for item in items}
    if "all" in names:
        return {}
    allowed = [
        transport
        for transport, (whole, parts) in _TRANSPORTS.items()
        if (names.isdisjoint(whole) if excludes else names & {*whole, *parts})
    ]
    if excludes and "rdma" in allowed and _encrypts():
        allowed.remove("rdma")  # it sends in the clear, and was not asked for by name
    return {"transports": ",".join(allowed)} if allowed else None


def _devices(value: str) -> Settings | None:
    """UCX names network interfaces and RDMA devices in one list."""
    excludes, items = _items(value)
    if "all" in map(str.lower, items):
        return {}
    known = {name.lower(): name for _, name in socket.if_nameindex()}
    interfaces = [known[item.lower()] for item in items if item.lower() in known]
    nics = [item for item in items if item.lower() not in known]
    found = {}
    if nics and _native.survey(devices="")["rdma"]["nics"]:
        found["devices"] = "^" * excludes + ",".join(nics)
    elif nics and not excludes:
        _name_once([f"{', '.join(nics)} (this host has no such interface, and no RDMA device)"])
    if interfaces and excludes:
        _name_once([f"^{','.join(interfaces)} (set PYXFER_LISTEN to choose an interface)"])
    elif interfaces:
        found |= {"interfaces": ",".join(interfaces), **_listen_on(interfaces)}
        if not nics:
            found["without_rdma"] = "yes"
    return found


def _listen_on(interfaces: list[str]) -> Settings:
    """The first IPv4 address that they have, with loopback's last."""
    for name in sorted(interfaces, key="lo".__eq__):
        with socket.socket() as probe, contextlib.suppress(OSError):
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
            return {"listen": socket.inet_ntoa(answer[20:24])}
    return {}


def _as(setting: str) -> Callable[[str], Settings]:
    def read(value: str) -> Settings:
        word = {"y": "yes", "n": "no"}.get(value.lower(), value.lower())
        return {} if word in ("auto", "default", "try") else {setting: word}

    return read


def _log_level(value: str) -> Settings | None:
    return {"log_level": level} if (level := _LEVELS.get(value.lower())) else None


#: Each gives settings, or None if the value has no counterpart. Later ones win.
_VARIABLES: dict[str, Callable[[str], Settings | None]] = {
    "UCX_TLS": _transports,
    "UCX_NET_DEVICES": _devices,
    "UCX_TCP_PORT_RANGE": lambda value: {} if value == "0" else {"ports": value},
    "UCX_IB_GID_INDEX": _as("gids"),
    "UCX_IB_SL": _as("rdma_service_level"),
    "UCX_IB_TRAFFIC_CLASS": _as("rdma_traffic_class"),
    "UCX_IB_PATH_MTU": _as("rdma_mtu"),
    "UCX_IB_PCI_RELAXED_ORDERING": _as("rdma_relaxed_ordering"),
    "UCX_LOG_LEVEL": _log_level,
    "NIXL_LOG_LEVEL": _log_level,
    "NIXL_TELEMETRY_ENABLE": lambda value: {},  # see `wants_telemetry`
}


def wants_telemetry() -> bool:
    return variable("NIXL_TELEMETRY_ENABLE").lower() in ("y", "yes", "on", "true", "enable", "1")


def translate(parameters: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The engine's settings, and where each comes from. A PYXFER_* variable wins."""
    given = {name: variable(name) for name in os.environ if name.startswith(("UCX_", "NIXL_"))}
    given |= {name: str(value).strip() for name, value in parameters.items()}
    given = {name: value for name, value in given.items() if value}
    readers = {"device_list": _devices} | _VARIABLES
    if "UCX_NET_DEVICES" in given:
        del readers["device_list"]
    settings: Settings = {}
    sources: dict[str, str] = {}
    ignored = set(given) - readers.keys()
    for name in filter(given.__contains__, readers):
        if (found := readers[name](given[name])) is None:
            ignored.add(name)
        else:
            settings |= found
            sources |= dict.fromkeys(found, name)
    if settings.pop("without_rdma", None):
        allowed = settings.get("transports", ",".join(_TRANSPORTS)).split(",")
        settings["transports"] = ",".join(name for name in allowed if name != "rdma") or "rdma"
    _name_once(sorted(ignored))
    settings = {n: value for n, value in settings.items() if not variable(f"PYXFER_{n.upper()}")}
    return settings, {name: sources[name] for name in settings if name in sources}


def _name_once(names: Iterable[str]) -> None:
    if new := [name for name in names if name not in _named]:
        _named.update(new)
        log.warning("these settings of NIXL or UCX have no effect on pyxfer: %s", ", ".join(new))

"""Mooncake's arguments, MC_* variables and configuration file, as pyxfer's settings."""

import contextlib
import functools
import json
import logging
import os
from pathlib import Path
from typing import Any

from pyxfer import _native
from pyxfer._errors import InvalidError
from pyxfer.compat import _listening
from pyxfer.compat._text import join_address as join_address
from pyxfer.compat._text import number as number
from pyxfer.compat._text import split_address as split_address
from pyxfer.compat._text import variable as variable
from pyxfer.metadata._directory import is_peer_to_peer as is_peer_to_peer

log = logging.getLogger("pyxfer")

_SETTINGS = {
    "MC_CUSTOM_TOPO_JSON": "nic_matrix",
    "MC_GID_INDEX": "gids",
    "MC_IB_PORT": "rdma_port",
    "MC_IB_SL": "rdma_service_level",
    "MC_IB_TC": "rdma_traffic_class",
    "MC_MTU": "rdma_mtu",
    "MC_NUM_QP_PER_EP": "rdma_lanes",
    "MC_PKEY_INDEX": "rdma_pkey_index",
    "MC_TE_FILTERS": "devices",
}
_READ_ELSEWHERE = [
    "MC_FORCE_HCA",
    "MC_FORCE_TCP",
    "MC_HANDSHAKE_CONNECT_TIMEOUT",
    "MC_HANDSHAKE_PORT",
    "MC_IB_PCI_RELAXED_ORDERING",
    "MC_LEGACY_RPC_PORT_BINDING",
    "MC_LOG_LEVEL",
    "MC_MAX_PRC_PORT",
    "MC_MAX_RPC_PORT",
    "MC_METADATA_CLUSTER_ID",
    "MC_MIN_PRC_PORT",
    "MC_MIN_RPC_PORT",
    "MC_REDIS_DB_INDEX",
    "MC_REDIS_PASSWORD",
    "MC_REDIS_USERNAME",
    "MC_TCP_BIND_ADDRESS",
    "MC_TRANSFER_TIMEOUT",
    "MC_USE_IPV6",
]
_INSTEAD = {
    "MC_RDMA_BIND_ADDRESS": " (choose NICs with MC_TE_FILTERS, or addresses with PYXFER_GIDS)"
}
_NOT_THE_ENGINES = ("MC_MS_", "MC_STORE_", "MC_TE_DEVICE", "MC_TE_PROTOCOL")  # the store, LMCache
_MOST_LANES = 16
_LEVELS = {"trace": "debug", "info": "info", "warning": "warning", "error": "error"}
_ROLES = {"prefill": 0, "kv_producer": 0, "decode": 1, "kv_consumer": 1}


def with_scheme(metadata: str, scheme: str) -> str:
    metadata, scheme = metadata.strip(), scheme.strip().lower()
    keep = is_peer_to_peer(metadata) or "://" in metadata or not scheme
    return metadata if keep else f"{scheme}://{metadata}"


def settings(protocol: str, devices: str | None) -> dict[str, Any]:
    """Return the settings that Mooncake's would give, bar those that a PYXFER_* variable has."""
    found: dict[str, Any] = {setting: variable(name) for name, setting in _SETTINGS.items()}
    found = {setting: value for setting, value in found.items() if value != "-1"}  # means unset
    found |= _paths(protocol, devices or "")
    if "MC_FORCE_TCP" in os.environ:
        found["transports"] = "tcp"
    elif "MC_FORCE_HCA" in os.environ:
        found["transports"] = "rdma"
    if ordering := variable("MC_IB_PCI_RELAXED_ORDERING"):
        found["rdma_relaxed_ordering"] = "yes" if ordering == "2" else ordering
    if number("MC_NUM_QP_PER_EP", 0) > _MOST_LANES:  # Mooncake takes more
        found["rdma_lanes"] = _MOST_LANES
    if variable("MC_TRANSFER_TIMEOUT"):
        found["timeout"] = max(number("MC_TRANSFER_TIMEOUT", 0), 5)
    found["log_level"] = _LEVELS.get(variable("MC_LOG_LEVEL").lower())
    found = {
        name: value
        for name, value in found.items()
        if value and not variable(f"PYXFER_{name.upper()}")
    }
    return found | _gid_index_of_nccl(found)


def _gid_index_of_nccl(found: dict[str, Any]) -> dict[str, str]:
    """Mooncake takes NCCL's index for want of its own. It was set for NCCL's NICs, which may be
    others, so one that fits none of ours does not stop the start."""
    index = variable("NCCL_IB_GID_INDEX")
    if index in ("", "-1") or variable("MC_GID_INDEX") or variable("PYXFER_GIDS"):
        return {}
    with contextlib.suppress(InvalidError):  # another setting is wrong, as the engine will say
        error = _native.survey(**found, gids=index)["rdma"]["error"]
        if error and "`gids`" in error:
            log.warning("NCCL_IB_GID_INDEX is %r, and is ignored: %s", index, error)
            return {}
    return {"gids": index}


def blame(error: Exception) -> str:
    """Return the error's text, with the MC_* variable behind any setting that it names."""
    names = [name for name, key in _SETTINGS.items() if variable(name) and key in str(error)]
    causes = [f"{name} sets {_SETTINGS[name]}" for name in names]
    if "`ports`" in str(error) and not variable("PYXFER_PORTS"):
        causes.append("MC_MIN_RPC_PORT and MC_MAX_RPC_PORT set them")
    return str(error) + "".join(f" ({cause})" for cause in causes)


@functools.cache
def name_ignored_variables() -> None:
    ignored = sorted(
        name
        for name in os.environ.keys() - _SETTINGS - set(_READ_ELSEWHERE)
        if name.startswith(("MC_", "WITH_NVIDIA_PEERMEM")) and not name.startswith(_NOT_THE_ENGINES)
    )
    if ignored:
        listed = ", ".join(name + _INSTEAD.get(name, "") for name in ignored)
        log.warning("these Mooncake variables have no effect on pyxfer: %s", listed)


def _paths(protocol: str, devices: str) -> dict[str, str]:
    found = {"devices": devices} if devices.strip(", \t\r\n") else {}
    return found | ({"transports": "tcp"} if protocol.strip().lower() == "tcp" else {})


def engine_arguments(path: str | os.PathLike[str], role: str) -> dict[str, Any]:
    """Return Engine's arguments for one side of vLLM's older `mooncake_config.json`."""
    side = _ROLES.get(str(role).strip().lower())
    if side is None:
        raise InvalidError(f"role is {role!r}, but must be one of {', '.join(_ROLES)}")
    try:
        config = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InvalidError(f"{path} must hold a JSON object")

    def text(field: str) -> str:
        value = config.get(field)
        if not isinstance(value, str | None):
            raise InvalidError(f"{path}: {field} is {value!r:.60}, but must be text")
        return (value or "").strip()

    def address(field: str) -> tuple[str, int]:
        host, port = split_address(text(field), needs_port=True)
        if not host or port is None:
            raise InvalidError(f"{path}: {field} is {text(field)!r:.60}, but must be host:port")
        return host, port

    prefill, decode = address("prefill_url"), address("decode_url")
    if decode == prefill:
        decode = decode[0], decode[1] + 100
    if text("protocol").lower() not in ("", "rdma", "tcp"):
        raise InvalidError(f"{path}: protocol is {text('protocol')!r:.60}, but must be rdma or tcp")
    here = (prefill, decode)[side]
    arguments = {"name": join_address(*here)}
    arguments |= _listening.for_config_file(*here)
    if not is_peer_to_peer(text("metadata_server")):
        arguments["metadata"] = with_scheme(text("metadata_server"), text("metadata_backend"))
    return arguments | settings(text("protocol"), text("device_name"))

"""Opens an agent's engine: where other hosts reach it, and only with its metadata or a secret."""

import secrets
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyxfer
from pyxfer._native import check, lib
from pyxfer.compat._config import log, split_address, variable
from pyxfer.compat.nixl import _settings
from pyxfer.compat.nixl._errors import nixlBackendError
from pyxfer.compat.nixl._metadata import Contact

_PLAIN = "!\"#$&'()*+,/:;<=>?@[\\]^`{|}"


def engine_name(agent_name: str) -> str:
    """An engine would trim a name, and a notification must name its sender exactly."""
    name = urllib.parse.quote(agent_name, _PLAIN, errors="surrogateescape")
    if not 0 < len(name) <= lib.PYXFER_MAX_NAME:
        raise ValueError(
            f"an agent's name must have 1 to {lib.PYXFER_MAX_NAME} characters, where each byte of "
            "a space or of non-ASCII text counts as three"
        )
    return name


def agent_name(engine_name: str) -> str:
    return urllib.parse.unquote(engine_name, errors="surrogateescape")


def open_engine(name: str, parameters: Mapping[str, str] | None) -> tuple[pyxfer.Engine, Contact]:
    """`parameters` are the network back end's. Without one, the engine serves only itself."""
    has_secret = variable("PYXFER_SECRET") or variable("PYXFER_SECRET_FILE")
    secret = None if has_secret else secrets.token_hex(32)
    settings: dict[str, Any] = {"listen": "127.0.0.1", "interfaces": ",", "transports": "shm,tcp"}
    sources: dict[str, str] = {}
    if parameters is not None:
        settings, sources = _settings.translate(parameters)
    settings |= {"name": engine_name(name), "metadata": "P2PHANDSHAKE", "secret": secret}
    try:
        is_placed = "listen" in settings or variable("PYXFER_LISTEN")
        engine = pyxfer.Engine(**settings) if is_placed else _listen_everywhere(settings)
        check(lib.pyxfer_accept_all_notifications(engine._handle))
    except pyxfer.Error as error:
        blamed = [f" ({source} sets {s})" for s, source in sources.items() if s in str(error)]
        raise nixlBackendError(f"{error}{''.join(blamed)}") from None
    report = engine.stats()
    contact = Contact(name, engine.address, report["generation"], secret)
    if parameters is not None and settings.get("log_level") != "error":
        log.warning(
            "pyxfer stands in for NIXL: %s (%s) lets in those who hold %s",
            contact,
            report["address_reason"],
            "its metadata" if secret else "the cluster's secret",
        )
    return engine, contact


def _listen_everywhere(settings: dict[str, Any]) -> pyxfer.Engine:
    engine = pyxfer.Engine(listen="0.0.0.0", **settings)
    if split_address(engine.address)[0] != "127.0.0.1" or not _has_global_ipv6():
        return engine
    engine.close()
    return pyxfer.Engine(listen="::", **settings)


def _has_global_ipv6() -> bool:
    table = Path("/proc/net/if_inet6")
    return table.exists() and any(row.split()[3] == "00" for row in table.read_text().splitlines())

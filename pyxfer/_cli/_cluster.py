"""The doctor's checks of an engine's place in a cluster: its address, the store, and the others."""

import contextlib
import os
import time
from collections.abc import Generator
from typing import Any

from rich.console import RenderableType

import pyxfer
from pyxfer import _monitor
from pyxfer._cli import _session, _show
from pyxfer._cli._findings import Finding, Findings
from pyxfer._core import Core
from pyxfer.compat._text import split_address, variable
from pyxfer.metadata import _join, _location
from pyxfer.metadata._backend import is_loopback
from pyxfer.metadata._claim import LIVE_REFUSALS
from pyxfer.metadata._directory import is_peer_to_peer
from pyxfer.metadata._listing import readable
from pyxfer.metadata._record import Record

Entry = dict[str, Any]

_ANSWER_TIMEOUT = 3.0
_AT_ONCE = 64  # engines, each of which takes a few descriptors
_FIRST_RELEASE = "1.0.0"  # the only one whose records do not name it
_STATES: dict[type, tuple[str, str]] = {
    pyxfer.TimedOutError: (
        "silent",
        "See whether it is frozen with `pyxfer top` on its host, and let its port through the "
        "firewall. If the address is not one that others reach, set PYXFER_ADVERTISE there.",
    ),
    pyxfer.UnauthenticatedError: (
        "refuses",
        "Give every engine, and the doctor, the same PYXFER_SECRET or PYXFER_SECRET_FILE.",
    ),
    pyxfer.NoPathError: ("no path", "Give both ends a transport in common in PYXFER_TRANSPORTS."),
}
_ABSENT = (
    "absent",
    "If it has died, its record ends with its lease. Otherwise mend the cause, or check its "
    "PYXFER_LISTEN and PYXFER_ADVERTISE.",
)
_MISMATCHED = (
    "refuses",
    "Upgrade pyxfer or install libssl at the end that lacks it, or run both without `encrypt`.",
)


def check_store(engine: pyxfer.Engine) -> Findings:
    """The store and the name that the variables give an engine."""
    held = yield from _try_store(engine, variable("PYXFER_METADATA"), "PYXFER_METADATA")
    if holder := readable(held or {}).get(name := variable("PYXFER_NAME")):
        with contextlib.suppress(pyxfer.Error):
            engine._connect_to(holder.address, name).ping(timeout=_ANSWER_TIMEOUT).wait()
            message = f"PYXFER_NAME is {name!r}, which a running engine holds."
            remedy = "Unless that is this server, give each engine a name of its own."
            yield Finding("store", "warning", message, remedy)


def check_address(settings: Entry) -> Findings:
    """The doctor's engine is on loopback, whatever the variables say."""
    if not (variable("PYXFER_LISTEN") or variable("PYXFER_ADVERTISE") or variable("PYXFER_NAME")):
        return
    remedy = "Correct PYXFER_LISTEN, PYXFER_ADVERTISE or PYXFER_NAME."
    try:
        core = Core(settings | {"log": "queue", "log_level": "warning"})
    except pyxfer.Error as error:
        running = [one for process in _monitor.read_host() for one in process["engines"]]
        held = [s["value"] for one in running for s in one["settings"] if s["name"] == "listen"]
        if "in use" in str(error) and variable("PYXFER_LISTEN") in held:
            message = "A running engine has the port in PYXFER_LISTEN, so no second one can start."
            yield Finding("address", "warning", message, "Give each engine a port of its own.")
        else:
            yield Finding("address", "broken", f"No engine can start: {error}.", remedy)
        return
    try:
        report, warnings = core.report(), core.take_log()
    finally:
        core.close()
    host = split_address(report["address"])[0]
    yield Finding("address", "ok", f"Peers are told {host}: {report['address_reason']}.")
    for warning in warnings:
        cause, _, remedy = warning.rpartition(". Set ")
        if cause:
            yield Finding("address", "warning", f"An engine warns: {cause}.", f"Set {remedy}.")


def _try_store(
    engine: pyxfer.Engine, store: str, source: str
) -> Generator[Finding, None, dict[str, bytes] | None]:
    """Claim a name as an engine does, but where none lists it. Return the engines' records."""
    remedy = f"Mend that, or correct {source}."
    try:
        _join.join(engine._core, store or "P2PHANDSHAKE", None, is_trial=True)
    except (pyxfer.Error, ModuleNotFoundError) as error:
        yield Finding("store", "broken", f"No engine can start: {error}.", remedy)
        return None
    if is_peer_to_peer(store):
        return None
    location = _location.parse(store)
    try:
        with contextlib.closing(location.open()) as client:
            held = client.records()
    except Exception as error:  # each store's client has its own
        yield Finding("store", "broken", f"{location} does not list engines: {error}.", remedy)
        return None
    where = f"The store {location} works. Engines in its namespace {location.namespace!r}"
    yield Finding("store", "ok", f"{where}: {len(held)}.")
    return held


def check_cluster(store: str, engines: list[Entry], settings: Entry) -> Findings:
    """An entry for each engine is added to `engines`."""
    source = "--cluster" if store.strip() else "PYXFER_METADATA"
    store = store.strip() or variable(source)
    if is_peer_to_peer(store):
        remedy = "Give its connection string to --cluster, or set PYXFER_METADATA."
        yield Finding("store", "broken", "Only a metadata store knows a cluster's engines.", remedy)
        return
    with _session.open_engine(own_name(), advertise="127.0.0.1", **settings) as engine:
        if (records := (yield from _try_store(engine, store, source))) is None:
            return
        held = sorted(records.items())
        for start in range(0, len(held), _AT_ONCE):
            engines += _examine(engine, held[start : start + _AT_ONCE])
        has_rdma = any(t["name"] == "rdma" and t["available"] for t in engine.stats()["transports"])
    yield from _of_engines(engines, has_rdma, _location.parse(store).is_on_loopback)


def own_name() -> str:
    """Doctors may run on every host at once."""
    return f"pyxfer-doctor-{os.urandom(4).hex()}"


def _examine(engine: pyxfer.Engine, held: list[tuple[str, bytes]]) -> list[Entry]:
    entries, probes = [], []
    with contextlib.ExitStack() as stack:
        for name, data in held:
            blank = "address", "version", "secret", "transport", "reason", "remedy"
            entry: Entry = {"name": name, "labels": {}, "leaving": False} | dict.fromkeys(blank)
            try:
                record = Record.decode(data)
                entry |= {"address": record.address, "version": record.release or _FIRST_RELEASE}
                entry |= {"labels": record.labels, "leaving": record.leaving}
                peer = stack.enter_context(engine._connect_to(record.address, name))
                probes.append((entry, peer, peer.ping(timeout=_ANSWER_TIMEOUT)))
            except ValueError as error:
                remedy = "Upgrade pyxfer here if it says so. Otherwise delete that record."
                entry |= {"state": "unreadable", "reason": str(error), "remedy": remedy}
            entries.append(entry)
        settings = {setting["name"]: setting["value"] for setting in engine.stats()["settings"]}
        secret = "same" if settings["secret"] or settings["secret_file"] else "none"
        for entry, _, probe in probes:
            try:
                probe.wait()
                entry |= {"state": "answers", "secret": secret}
            except pyxfer.Error as error:
                is_alive = any(words in str(error) for words in LIVE_REFUSALS)
                state, remedy = _STATES.get(type(error), _MISMATCHED if is_alive else _ABSENT)
                entry |= {"state": state, "reason": str(error), "remedy": remedy}
                if isinstance(error, pyxfer.UnauthenticatedError):
                    entry["secret"] = "differs"
        _add_transports(engine, [(e, peer) for e, peer, _ in probes if e["state"] == "answers"])
    return entries


def _add_transports(engine: pyxfer.Engine, answering: list[tuple[Entry, pyxfer.Peer]]) -> None:
    """The choice follows the handshake, and may wait for a probe."""
    end = time.monotonic() + _ANSWER_TIMEOUT
    while not all(peer.transport for _, peer in answering) and time.monotonic() < end:
        time.sleep(0.02)
    reasons = {peer["name"]: peer["reason"] for peer in engine.stats()["peers"]}
    for entry, peer in answering:
        entry |= {"transport": peer.transport, "reason": reasons.get(entry["name"])}
        if not entry["transport"]:
            entry["state"], entry["remedy"] = _STATES[pyxfer.NoPathError]


def _is_on_loopback(entry: Entry) -> bool:
    return is_loopback(split_address(entry["address"] or "")[0])


def _of_engines(engines: list[Entry], has_rdma: bool, is_store_local: bool) -> Findings:
    if not engines:
        remedy = "If engines are running, compare their `namespace` and MC_METADATA_CLUSTER_ID."
        yield Finding("engines", "warning", "The store lists no engine.", remedy)
        return
    for entry in engines:
        who = repr(entry["name"]) + (f" at {entry['address']}" if entry["address"] else "")
        if _is_on_loopback(entry) and not is_store_local:
            remedy = "Set PYXFER_LISTEN there, or under Mooncake's API MC_TCP_BIND_ADDRESS."
            yield Finding("engines", "warning", f"{who} is for its own host alone.", remedy)
        if remedy := entry.pop("remedy"):
            yield Finding("engines", "broken", f"{who} cannot be used: {entry['reason']}.", remedy)
        elif has_rdma and entry["transport"] == "tcp":
            message = f"{who} is reached by TCP, though this host has RDMA: {entry['reason']}."
            yield Finding("engines", "warning", message, "Run `pyxfer doctor` on its host.")
    if answering := sum(entry["state"] == "answers" for entry in engines):
        yield Finding("engines", "ok", f"Engines that answer: {answering} of {len(engines)}.")
    if len(versions := sorted({entry["version"] for entry in engines} - {None})) > 1:
        yield Finding("versions", "note", f"The engines run pyxfer {' and '.join(versions)}.")
    if any(entry["secret"] == "none" and not _is_on_loopback(entry) for entry in engines):
        message = "Engines have no secret, so anyone who reaches them can use their memory."
        yield Finding("secret", "warning", message, "Give all hosts one PYXFER_SECRET_FILE.")


def table(engines: list[Entry]) -> RenderableType:
    def row(entry: Entry) -> tuple[object, ...]:
        style = "green" if entry["state"] == "answers" else "red"
        state = _show.text(entry["state"] + ", leaving" * entry["leaving"], style)
        labels = ", ".join(f"{key}={value}" for key, value in entry["labels"].items())
        facts = (entry[key] for key in ("secret", "version", "transport"))
        return entry["name"], entry["address"], state, *facts, labels

    headings = "Engine", "Address", "State", "Secret", "Version", "Transport", "Labels"
    return _show.table("Engines, as this host reaches them", headings, map(row, engines))

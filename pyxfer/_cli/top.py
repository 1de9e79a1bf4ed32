"""Watch the throughput of your running engines on each NIC, and what they wait for.

It sees the Python engines of this user in this network namespace. Ctrl-C ends it.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live

from pyxfer import _monitor
from pyxfer._cli import _arguments, _show

Entry = dict[str, Any]

_IDLE_SHARE = 0.01  # of what the busiest NIC of the same transport carries
# What is passed on from a report. An engine of the first release has none of it.
_COUNTS = (
    *("errors_by_status", "arrivals_by_status", "refused_handshakes"),
    *("grants_by_wait", "transfers_by_wait"),
)
_LISTS = "grants", "waiting_transfers", "unexpected_transfers"
_MOST_SHOWN = 10
_STYLES = {"busy": "green", "idle": "yellow", "failed": "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interval",
        type=_arguments.seconds,
        default=1.0,
        metavar="SECONDS",
        help="between readings (default 1)",
    )
    parser.add_argument("--once", action="store_true", help="print one reading and exit")
    parser.add_argument("--json", action="store_true", help="print each reading as a line of JSON")


def main(args: argparse.Namespace) -> int:
    console = _show.console()
    readings = _readings(args.interval)
    if args.once or args.json or not console.is_terminal:
        for reading in readings:
            if args.json:
                print(json.dumps(reading), flush=True)
            else:
                console.print(_render(reading))
            if args.once:
                break
        return 0
    with Live("Reading...", console=console, screen=True, auto_refresh=False) as live:
        live.refresh()
        for reading in readings:
            live.update(_render(reading), refresh=True)
    return 0


def _readings(interval: float) -> Iterator[Entry]:
    before = None
    while True:
        processes = _monitor.read_host()
        now = {
            report["generation"]: {**report, "pid": process["pid"], "time": process["time"]}
            for process in processes
            for report in process["engines"]
        }
        if before is not None:
            engines = [_compare(before.get(key, report), report) for key, report in now.items()]
            engines.sort(key=lambda engine: engine["name"])
            yield {"nics": _host_nics(engines), "engines": engines, "frozen": _frozen(processes)}
        before = now
        time.sleep(interval)


def _frozen(processes: list[Entry]) -> list[Entry]:
    return [
        {**engine, "pid": process["pid"], "reason": process["frozen"]}
        for process in processes
        if process.get("frozen")
        for engine in process["silent_engines"] or [{"name": None, "address": None}]
    ]


def _nics(report: Entry) -> dict[tuple[str, str], Entry]:
    """A NIC that has never had a rail has no counters, and is the idlest of all."""
    zeros = dict.fromkeys(("bytes_sent", "bytes_received", "errors", "retries"), 0)
    usable = [
        {"transport": transport["name"], "name": nic["name"], **zeros}
        for transport in report["transports"]
        for nic in transport.get("nics", ())
        if nic["used"]
    ]
    return {(nic["transport"], nic["name"]): nic for nic in usable + report["nics"]}


def _compare(old: Entry, new: Entry) -> Entry:
    elapsed = new["time"] - old["time"] or 1
    earlier = _nics(old)

    def rates(then: Entry, now: Entry) -> Entry:
        return {
            f"bytes_{way}_per_second": (now[f"bytes_{way}"] - then.get(f"bytes_{way}", 0)) / elapsed
            for way in ("sent", "received")
        }

    rails = [
        {"peer": peer["name"] or peer["address"], **rail}
        for peer in new["peers"]
        for rail in peer["rails"]
    ]
    count = Counter((rail["transport"], rail["local"], rail["state"]) for rail in rails)
    nics = []
    for key, nic in _nics(new).items():
        nics.append(
            {name: nic[name] for name in ("transport", "name", "errors", "retries")}
            | rates(earlier.get(key, {}), nic)
            | {f"rails_{state}": count[(*key, state)] for state in ("up", "failed")}
        )
    return {
        **{name: new[name] for name in ("name", "address", "pid")},
        **rates(old["counters"], new["counters"]),
        "peers": len({peer["name"] for peer in new["peers"] if peer["state"] == "connected"}),
        "errors": new["counters"]["errors"],
        "failures": new["counters"].get("failures"),
        **{name: new.get(name, {}) for name in _COUNTS},
        **{name: new.get(name, []) for name in _LISTS},
        "nics": nics,
        "failed_rails": [
            {name: rail[name] for name in ("peer", "transport", "local", "remote", "reason")}
            for rail in rails
            if rail["state"] == "failed"
        ],
    }


def _flow(entry: Entry) -> float:
    return float(entry["bytes_sent_per_second"] + entry["bytes_received_per_second"])


def _host_nics(engines: list[Entry]) -> list[Entry]:
    """Each NIC over all engines: a rank rightly leaves the NICs of other GPUs alone."""
    totals: dict[tuple[str, str], Entry] = {}
    for engine in engines:
        for nic in engine["nics"]:
            total = totals.setdefault((nic["transport"], nic["name"]), {})
            for name, value in nic.items():
                total[name] = value if isinstance(value, str) else total.get(name, 0) + value
    nics = list(totals.values())
    for nic in nics:
        most = max(_flow(other) for other in nics if other["transport"] == nic["transport"])
        if nic["rails_failed"] and not nic["rails_up"]:
            nic["state"] = "failed"
        else:
            nic["state"] = "busy" if _flow(nic) > most * _IDLE_SHARE else "idle"
    return sorted(nics, key=lambda nic: (nic["transport"], len(nic["name"]), nic["name"]))


def _render(reading: Entry) -> RenderableType:
    nics, engines = reading["nics"], reading["engines"]
    frozen = reading.get("frozen", [])
    if not engines and not frozen:
        return "No engine of this user is running in this network namespace."

    def speeds(entry: Entry) -> list[str]:
        return [_show.rate(entry[f"bytes_{way}_per_second"]) for way in ("sent", "received")]

    most = max(map(_flow, nics), default=0) or 1
    nic_rows = [
        (
            *(nic["name"], nic["transport"], *speeds(nic), nic["rails_up"], nic["errors"]),
            _show.text(nic["state"], _STYLES[nic["state"]]),
            _show.text(("█" * round(10 * _flow(nic) / most)).ljust(10), "green"),
        )
        for nic in nics
    ]
    engine_rows = [
        (
            *(engine["name"], engine["pid"], *speeds(engine), engine["peers"], engine["errors"]),
            _show.shares({nic["name"]: _flow(nic) for nic in engine["nics"]}),
        )
        for engine in engines
    ]
    failure_rows = [
        (
            *(engine["name"], rail["peer"]),
            _show.text(f"{rail['local'] or rail['transport']} > {rail['remote']}", "red"),
            rail["reason"],
        )
        for engine in engines
        for rail in engine["failed_rails"]
    ]
    frozen_rows = [
        (_show.text(engine["name"], "bold red"), engine["pid"], engine["address"], engine["reason"])
        for engine in frozen
    ]
    flow = "Sent>", "Received>"
    waits = "Engine", "Kind", "Request", "Peer", "Waits for", "For>", "Done>"
    tables: list[tuple[str | None, tuple[str, ...], list[Any]]] = [
        ("Frozen engines", ("Engine", "PID>", "Address", "Why"), frozen_rows),
        (None, ("NIC", "Via", *flow, "Rails>", "Errors>", "State", ""), nic_rows),
        (None, ("Engine", "PID>", *flow, "Peers>", "Errors>", "NICs"), engine_rows),
        ("Failed rails", ("Engine", "Peer", "Rail", "Reason"), failure_rows),
        ("Requests", ("Engine", "What", "How many"), _count_rows(engines)),
        ("Waiting longest", waits, _wait_rows(engines)),
    ]
    parts = [part for table in tables if table[2] for part in ("", _show.table(*table))]
    return Group(*parts[1:])


def _count_rows(engines: list[Entry]) -> list[tuple[object, ...]]:
    titles = {
        "grants_by_wait": "open grants, waiting for",
        "transfers_by_wait": "transfers, waiting for",
        "arrivals_by_status": "arrivals ended",
        "errors_by_status": "transfers' errors",
        "refused_handshakes": "refused handshakes",
    }
    return [
        (engine["name"], title, ", ".join(counts))
        for engine in engines
        for key, title in titles.items()
        if (counts := [f"{word}: {count}" for word, count in engine[key].items() if count])
    ]


def _wait_rows(engines: list[Entry]) -> list[tuple[object, ...]]:
    def row(engine: Entry, kind: str, entry: Entry) -> tuple[object, ...]:
        peers = entry.get("peer") or ", ".join(entry["peers"]) or None
        if "senders" in entry:
            done = f"{entry['senders_done']} of {entry['senders']} senders"
        else:
            done = f"{_show.size(entry['bytes_done'])} of {_show.size(entry['bytes'])}"
        waited = _show.duration(entry["elapsed"])
        return engine["name"], kind, entry["request"], peers, entry["waits_for"], waited, done

    waiting = [
        (engine, kind, entry)
        for engine in engines
        for kind, key in (("grant", "grants"), ("transfer", "waiting_transfers"))
        for entry in engine[key]
    ]
    waiting.sort(key=lambda found: -found[2]["elapsed"])
    unexpected = {
        (engine["name"], "incoming", entry["request"], entry["peer"], "expect", None, None): None
        for engine in engines
        for entry in engine["unexpected_transfers"]
    }
    return [*(row(*found) for found in waiting[:_MOST_SHOWN]), *list(unexpected)[:_MOST_SHOWN]]

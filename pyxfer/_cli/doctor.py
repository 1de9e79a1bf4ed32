"""Check this host, the paths between two, or a cluster, and give a remedy for each problem.

It reads the PYXFER_* variables and Mooncake's, and exits with 1 if something is broken.
Between two hosts, run `pyxfer doctor --listen` on one and `pyxfer doctor --peer HOST` on the other.
"""

import argparse
import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import RenderableType
from rich.table import Table

import pyxfer
from pyxfer import _native
from pyxfer._cli import _cluster, _fabric, _findings, _gpu, _session, _show, _workloads
from pyxfer._cli._findings import Finding, Findings
from pyxfer.compat import _config

Entry = dict[str, Any]

_TRIAL = 4 << 20
_PROBE_TIMEOUT = 20.0
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_STYLES = {"ok": "green", "note": "cyan", "warning": "yellow", "broken": "bold red"}


def configure(parser: argparse.ArgumentParser) -> None:
    _session.add_arguments(parser)
    parser.add_argument(
        "--sysfs", type=Path, metavar="DIR", help="check a saved copy of /sys, and not this host"
    )
    parser.add_argument(
        "--cluster",
        nargs="?",
        const="",
        metavar="STORE",
        help="check a metadata store and every engine in it (default: PYXFER_METADATA)",
    )


def main(args: argparse.Namespace) -> int:
    if args.sysfs and (args.listen or args.peer):
        raise ValueError(
            "--sysfs checks a saved tree, which cannot take part in --listen or --peer"
        )
    if args.cluster is not None and (args.sysfs or args.listen or args.peer):
        raise ValueError("--cluster cannot be given with --sysfs, --listen or --peer")
    if args.sysfs and not (args.sysfs / "class").is_dir():
        raise ValueError(f"{args.sysfs} is no copy of /sys: it has no folder `class`")
    settings = _config.settings("", None)  # what MC_* variables would set under `pyxfer run`
    if args.listen:
        result = _session.listen("doctor", args.listen, "host", _TRIAL, probe_all=True, **settings)
    elif args.peer:
        result = _check_peer(args.peer, settings)
    elif args.cluster is not None:
        result = {"version": pyxfer.__version__, "engines": []}
        _conclude(result, _cluster.check_cluster(args.cluster, result["engines"], settings))
    else:
        result = {"version": pyxfer.__version__}
        _conclude(result, _check_host(result, args.sysfs, settings))
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        console = _show.console()
        for index, part in enumerate(_render(result)):
            console.line(min(index, 1))
            console.print(part)
    return 0 if result["ok"] else 1


def _conclude(result: Entry, findings: Findings) -> None:
    result["findings"] = [finding._asdict() for finding in findings]
    result["ok"] = all(finding["level"] != "broken" for finding in result["findings"])


def _check_host(facts: Entry, saved: Path | None, settings: Entry) -> Findings:
    """The facts that the findings rest on are added to `facts`."""
    if settings:
        listed = ", ".join(f"{name}={value}" for name, value in settings.items())
        yield Finding("settings", "note", f"Under `pyxfer run`, Mooncake's variables set {listed}.")
    gpu_count, no_gpu = 0, None
    try:
        gpu_count = 0 if saved else _gpu.count()
    except _gpu.GpuError as error:
        no_gpu = error
    try:
        survey = _native.survey(sysfs=saved, **settings)
    except pyxfer.InvalidError as error:
        yield Finding("settings", "broken", f"{error}.", "Correct that setting, or unset it.")
        return
    yield from _findings.of_variables(os.environ, survey["settings"])
    rdma = facts["rdma"] = survey["rdma"]
    cuda = facts["cuda"] = None if saved else survey["cuda"]
    live = [] if saved or rdma["error"] else list(_check_engine(facts, gpu_count, settings))
    yield from _fabric.of_topology(rdma)
    yield from _fabric.of_nccl_traffic_class(rdma, os.environ.get("NCCL_IB_TC", ""))
    if no_gpu:
        remedy = "If the host has GPUs, check `nvidia-smi`, and pass them to the container."
        yield Finding("cuda", "note", f"No GPU can be used: {no_gpu}.", remedy)
    yield from _findings.of_gpu_routes(rdma, cuda)
    for variable in filter(os.environ.get, _ALLOCATOR_VARIABLES):
        yield from _findings.of_allocator(variable, os.environ[variable])
    yield from live


def _check_engine(facts: Entry, gpu_count: int, settings: Entry) -> Findings:
    rdma = facts["rdma"]
    yield from _findings.of_memlock(rdma)
    try:
        engine = _session.open_engine(_cluster.own_name(), advertise="127.0.0.1", **settings)
    except pyxfer.Error as error:
        remedy = "Mend that, or correct the PYXFER_* variables."
        yield Finding("transports", "broken", f"No engine can start: {error}.", remedy)
        return
    with engine:
        yield from _cluster.check_store(engine)
        yield from _findings.of_transports(engine.stats(), rdma, gpu_count > 0)
        memories = ["host", *(f"cuda:{ordinal}" for ordinal in range(gpu_count))]
        facts["trials"] = [_try_memory(engine, memory) for memory in memories]
        for transport in engine.stats()["transports"]:
            if transport["name"] == "rdma":  # having opened the NICs, it knows more than a survey
                rdma.update({key: transport[key] for key in rdma.keys() & transport.keys()})
                rdma["gpu_buffers"] = transport.get("gpu_buffers", [])
    yield from _cluster.check_address(settings)
    for trial in facts["trials"]:
        yield from _findings.of_registration(trial)
    yield from _findings.of_gpu_buffers(rdma.get("gpu_buffers", []))


def _try_memory(engine: pyxfer.Engine, memory: str) -> Entry:
    """Register some, then write bytes to it and read them back."""
    trial: Entry = {"memory": memory, "routes": {}, "error": None}
    sent = np.random.default_rng().integers(0, 256, _TRIAL, np.uint8)
    received = np.zeros_like(sent)
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(engine.register(_allocate(memory), name=memory))
            (region,) = (entry for entry in engine.stats()["regions"] if entry["name"] == memory)
            trial["routes"] = region["routes"]
            peer = stack.enter_context(engine.connect(engine.address))
            remote = peer.region(memory)
            for move, array in (peer.write, sent), (peer.read, received):
                with engine.register(array, access="local") as local:
                    move(local, remote).wait()
    except (pyxfer.Error, OSError, RuntimeError) as error:
        return trial | {"error": str(error)}
    return trial if np.array_equal(sent, received) else trial | {"error": "wrong bytes arrived"}


def _allocate(memory: str) -> Any:
    if memory == "host":
        return np.zeros(_TRIAL, np.uint8)
    if any(map(os.environ.get, _ALLOCATOR_VARIABLES)):  # then PyTorch's memory is of another kind
        with contextlib.suppress(ImportError):
            import torch

            if torch.cuda.is_available():
                return torch.zeros(_TRIAL, dtype=torch.uint8, device=memory)
    return _gpu.Buffer(int(memory[5:]), _TRIAL)


def _check_peer(address: str, settings: Entry) -> Entry:
    result: Entry = {"version": pyxfer.__version__, "peer": address, "pairs": []}
    client = _session.Client("doctor", address, "host", _TRIAL, probe_all=True, **settings)
    with client.engine:
        _conclude(result, _check_paths(client, result))
        client.finish(result)
    return result


def _check_paths(client: _session.Client, facts: Entry) -> Findings:
    try:
        client.greet()
        for operation in "write", "read":
            cell = _workloads.Cell(operation, "list", 64 << 10, _TRIAL >> 17)
            if not (trial := _workloads.measure(client, cell, 0))["verified"]:
                raise pyxfer.DeviceError(f"a {operation} brought wrong bytes")
        carriers = " and ".join(trial["transports"])
        yield Finding("transfer", "ok", f"A write and a read arrived intact, by {carriers}.")
    except pyxfer.Error as error:
        remedy = (
            "Start `pyxfer doctor --listen` there first, let its port through the firewall, and "
            "give both ends the same PYXFER_SECRET and a transport in common."
        )
        yield Finding("transfer", "broken", f"No transfer works: {error}.", remedy)
    end = time.monotonic() + _PROBE_TIMEOUT
    while True:
        report = client.engine.stats()
        rails = [rail for peer in report["peers"] for rail in peer["rails"]]
        if all(rail["state"] != "probing" for rail in rails) or time.monotonic() > end:
            break
        time.sleep(0.05)
    pairs: dict[tuple[str, ...], Entry] = {}
    for rail in sorted(rails, key=lambda rail: rail["state"] != "up"):  # one of its lanes will do
        pair = {key: rail[key] for key in ("transport", "local", "remote", "state", "detail")}
        if rail["transport"] not in ("control", "cuda"):  # which prove nothing about a path
            pairs.setdefault(tuple(pair.values())[:3], pair | {"reason": rail["reason"]})
    facts["pairs"] = [pairs[key] for key in sorted(pairs)]
    rdma = next(entry for entry in report["transports"] if entry["name"] == "rdma")
    yield from _fabric.of_pairs(facts["pairs"], rdma.get("nics", []))


def _render(result: Entry) -> Iterator[RenderableType]:
    rdma = result.get("rdma")
    if rdma and (nics := _fabric.own_nics(rdma)):
        headings: tuple[str, ...] = "Port", "Link", "State", "Rate", "MTU>", "PCI", "NUMA>", "Used"
        yield _show.table("RDMA ports", headings, map(_port_row, nics))
        headings = "Port", "Index>", "Address", "Kind", "Interface", ""
        yield _show.table("GIDs, best first", headings, _gid_rows(nics))
        yield _distances(rdma["locations"], nics)
    if result.get("pairs"):
        yield _show.table(
            "Pairs, from the --peer end to the --listen end",
            ("Via", "From", "To", "Result", "Detail"),
            map(_pair_row, result["pairs"]),
        )
    if result.get("engines"):
        yield _cluster.table(result["engines"])
    findings = Table.grid(padding=(0, 2))
    findings.add_column(no_wrap=True)
    findings.add_column(overflow="fold")
    for finding in result["findings"]:
        level = finding["level"]
        findings.add_row(_show.text(level, _STYLES[level]), _show.text(finding["message"]))
        if finding["remedy"]:
            findings.add_row("", _show.text(f"Remedy: {finding['remedy']}", "italic"))
    yield findings
    levels = Counter(finding["level"] for finding in result["findings"])
    verdict = f"Broken: {levels['broken']}." if levels["broken"] else "Nothing is broken."
    yield _show.text(f"{verdict} Warnings: {levels['warning']}.", "bold")


def _port_row(nic: Entry) -> tuple[object, ...]:
    state = _show.text(nic["state"], "" if nic["state"] == "active" else "red")
    node = nic["numa_node"] if nic["numa_node"] >= 0 else None
    used = "yes" if nic["used"] else "no"
    rate = nic["rate"].partition(" (")[0]
    return nic["name"], nic["link"], state, rate, nic["mtu"], nic["pci"], node, used


def _gid_rows(nics: list[Entry]) -> Iterator[tuple[object, ...]]:
    for nic in nics:
        for gid in nic["gids"]:
            notes = ["chosen"] if nic["used"] and gid is _fabric.first_gid(nic) else []
            notes += [f"also on {', '.join(gid['shared_with'])}"] if gid["shared_with"] else []
            notes += ["another namespace's"] if gid["foreign"] else []
            style = "yellow" if gid["shared_with"] or gid["foreign"] else "green"
            name = nic["name"] if gid is nic["gids"][0] else ""
            cells = gid["index"], gid["address"], gid["kind"], gid["interface"]
            yield name, *cells, _show.text("; ".join(notes), style)


def _distances(places: list[Entry], nics: list[Entry]) -> RenderableType:
    """NICs are the rows, as their names are the longer."""

    def cell(place: Entry, nic: str) -> object:
        distance = place["distances"][nic]
        return _show.text(f"{distance}*", "bold green") if nic in place["preferred"] else distance

    return _show.table(
        "PCIe distances (* chosen; nearest first: PIX, PXB, PHB, NODE, SYS)",
        (
            "Port",
            *(place["name"].replace("cuda:", "GPU").replace("cpu:", "CPU") for place in places),
        ),
        ((nic["name"], *(cell(place, nic["name"]) for place in places)) for nic in nics),
    )


def _pair_row(pair: Entry) -> tuple[object, ...]:
    word, style = {"up": ("works", "green"), "failed": ("fails", "red")}.get(
        pair["state"], (pair["state"], "")
    )
    reason = None if pair["state"] == "up" else pair["reason"]
    detail = "; ".join(filter(None, (reason, pair["detail"])))
    return pair["transport"], pair["local"], pair["remote"], _show.text(word, style), detail

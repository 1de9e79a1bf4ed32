"""What the doctor makes of its facts: each finding in plain words, with its remedy."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pyxfer._cli import _show

Entry = dict[str, Any]
Level = Literal["ok", "note", "warning", "broken"]


class Finding(NamedTuple):
    check: str
    level: Level
    message: str
    remedy: str | None = None


Findings = Iterator[Finding]

_USELESS_MEMLOCK = 64 << 20  # the most that distributions and container runtimes give by default
_GPU_ROUTES = (
    "Load the peer-memory module (`modprobe nvidia-peermem`), or get dma-buf: NVIDIA's open kernel "
    "modules, Linux 5.12 and rdma-core 34, or later ones."
)
_PLAIN_ALLOCATOR = (
    "Take expandable_segments and cudaMallocAsync out of the settings of PyTorch's allocator."
)
_MEMLOCK = (
    "Run `ulimit -l unlimited`. For Docker give `--ulimit memlock=-1`, for systemd "
    "`LimitMEMLOCK=infinity`, and for Kubernetes the capability IPC_LOCK."
)


def gpus(rdma: Entry) -> list[Entry]:
    return [place for place in rdma["locations"] if place["name"].startswith("cuda")]


def used_nics(rdma: Entry) -> list[Entry]:
    return [nic for nic in rdma["nics"] if nic["used"] and nic["state"] == "active"]


def names_of(entries: Iterable[Entry]) -> str:
    return ", ".join(entry["name"] for entry in entries)


def of_variables(names: Iterable[str], settings: list[Entry]) -> Findings:
    """An engine reads only the variables that it knows, so it cannot notice a mistyped one."""
    known = ["LABELS", "METADATA", "PROMETHEUS", *(one["name"].upper() for one in settings)]
    for name in sorted(names):
        prefix, _, rest = name.partition("_")
        if prefix.upper() == "PYXFER" and (prefix != "PYXFER" or rest not in known):
            likely = difflib.get_close_matches(rest.upper(), known, 1)
            remedy = f"If you mean PYXFER_{likely[0]}, rename it." if likely else None
            level: Level = "warning" if likely else "note"
            yield Finding("settings", level, f"{name} is no setting, and has no effect.", remedy)


def of_gpu_routes(rdma: Entry, cuda: Entry | None) -> Findings:
    """`cuda` is None for a saved tree, which cannot show whether dma-buf works."""
    seen = cuda["gpus"] if cuda else []
    if not used_nics(rdma) or not (seen or gpus(rdma)):
        return
    routes = [f"the module {rdma['peer_memory']}"] if rdma["peer_memory"] else []
    nics_lacking = [nic for nic in used_nics(rdma) if not nic["dmabuf"]]
    gpus_lacking = [f"cuda:{gpu['ordinal']}" for gpu in seen if not gpu["dma_buf"]]
    if seen and not nics_lacking and not gpus_lacking:
        routes.insert(0, "dma-buf")
    if routes:
        yield Finding("gpudirect", "ok", f"NICs can reach GPU memory by {' and by '.join(routes)}.")
        return
    if seen:
        lacking = ", ".join(gpus_lacking) or names_of(nics_lacking)
        dma_buf = f"and there is no dma-buf support for {lacking}, so NICs"
    else:
        dma_buf = "so unless dma-buf works, which only a running CUDA driver can tell, NICs"
    yield Finding(
        "gpudirect",
        "warning",
        f"No peer-memory module is loaded, {dma_buf} refuse GPU memory with EFAULT (errno 14). "
        "pyxfer then stages it through pinned host memory, which works but is slower.",
        _GPU_ROUTES,
    )


def of_memlock(rdma: Entry) -> Findings:
    if not used_nics(rdma):
        return
    if (limit := rdma["memlock"]) is None:
        yield Finding("memlock", "ok", "Locked memory is not limited.")
    else:
        yield Finding(
            "memlock",
            "broken" if limit <= _USELESS_MEMLOCK else "warning",
            f"Locked memory is limited to {_show.size(limit)}, and registered host memory counts "
            "against that once for each NIC.",
            _MEMLOCK,
        )


def of_allocator(variable: str, value: str) -> Findings:
    """`variable` configures PyTorch's allocator."""
    setting = re.sub(r"\s", "", value).lower()
    if "expandable_segments:true" in setting:
        yield Finding(
            "allocator",
            "warning",
            f"{variable} has expandable_segments:True. NICs may refuse such memory with EFAULT "
            "(errno 14), and pyxfer then stages it. A region goes stale if PyTorch remaps it.",
            f"Take expandable_segments:True out of {variable}.",
        )
    elif "backend:cudamallocasync" in setting:
        yield Finding(
            "allocator",
            "warning",
            f"{variable} has backend:cudaMallocAsync. Neither NICs nor other processes can map "
            "such memory, so pyxfer stages it through pinned host memory, which is slower.",
            f"Take backend:cudaMallocAsync out of {variable}.",
        )
    else:
        yield Finding("allocator", "ok", f"{variable} holds nothing that hinders transfers.")


def of_transports(report: Entry, rdma: Entry, has_gpus: bool) -> Findings:
    settings = {setting["name"]: setting["value"] for setting in report["settings"]}
    transports = [entry for entry in report["transports"] if has_gpus or entry["name"] != "cuda"]
    working = [transport for transport in transports if transport["available"]]
    yield Finding("transports", "ok", f"An engine starts, with the transports {names_of(working)}.")
    for transport in transports:
        name = transport["name"]
        if transport["available"] or (name == "rdma" and not rdma["nics"]):
            continue
        message = f"{name} is not available: {transport['reason']}."
        allowed = settings["transports"].lower() or ("" if settings["encrypt"] else name)
        if name == "rdma" and used_nics(rdma) and name in allowed:
            remedy = (
                "Install libibverbs and its providers (rdma-core). A container also needs the "
                "devices in /dev/infiniband."
            )
            yield Finding("transports", "broken", message, remedy)
        else:
            yield Finding("transports", "note", message)


def of_registration(trial: Entry) -> Findings:
    memory = trial["memory"]
    if trial["error"]:
        message = f"A trial with {memory} memory failed: {trial['error']}."
        remedy = _MEMLOCK if memory == "host" else "Check with `nvidia-smi` that it has room."
        yield Finding("registration", "broken", message, remedy)
        return
    routes = "; ".join(f"by {name}, {route}" for name, route in trial["routes"].items() if route)
    message = (
        f"A trial with {memory} memory registered it and moved intact bytes. Routes: {routes}."
    )
    route = trial["routes"].get("rdma") or ""
    if "staged" not in route:
        yield Finding("registration", "ok", message)
    elif "(used only for failover)" in route:
        yield Finding("registration", "note", message)
    elif memory == "host":
        yield Finding("registration", "warning", message, _MEMLOCK)
    else:
        remedy = _PLAIN_ALLOCATOR if "ALLOC_CONF" in route else _GPU_ROUTES
        yield Finding("registration", "warning", message, remedy)


def of_gpu_buffers(entries: list[Entry]) -> Findings:
    """`entries` has one for each GPU whose memory an engine with RDMA has registered."""
    if served := [entry for entry in entries if entry["bytes"]]:
        yield Finding(
            "buffers",
            "ok",
            "Small pieces between GPUs are gathered into large RDMA writes, through "
            f"{_show.size(served[0]['bytes'])} of buffers on each GPU that an engine uses.",
        )
    lacking = defaultdict(list)
    for entry in entries:
        if not entry["bytes"]:
            lacking[entry["reason"]].append(entry["pci"])
    for reason, addresses in lacking.items():
        yield Finding(
            "buffers",
            "note",
            f"RDMA has no buffers on the GPUs at {', '.join(addresses)}, so small pieces take a "
            f"request each, or go through host memory: {reason}.",
        )

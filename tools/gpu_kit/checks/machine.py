"""What the run's figures belong to, and whether the peers' libraries can load here."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

import pyxfer


def show(what: str, found: object) -> None:
    print(json.dumps({"what": what, "found": found}))


cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
show("CPU", f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}")
show("system", f"Linux {platform.release()}, {' '.join(platform.libc_ver())}")
show("Python", platform.python_version())
show("torch", torch.__version__)
for name in "pyxfer", "mooncake-transfer-engine-cuda13", "nixl-cu13":
    show(name, importlib.metadata.version(name))
with contextlib.suppress(FileNotFoundError):
    query = "--query-gpu=name,driver_version,memory.total,memory.used"
    smi = subprocess.run(["nvidia-smi", query, "--format=csv,noheader"], capture_output=True)
    show("nvidia-smi", smi.stdout.decode())
show("GPUs", [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())])
with pyxfer.Engine() as engine:
    for transport in engine.stats()["transports"]:
        show(f"transport {transport['name']}", transport.get("reason") or "available")

# NVIDIA's libraries come with the driver and with torch, which loads them first.
site = Path(pyxfer.__file__).parents[1]
for file in site / "mooncake/engine.so", *site.glob("nixl_cu13/*.so"):
    listing = subprocess.run(["ldd", file], capture_output=True, text=True)
    faults = re.findall(r"^(?!\s*libcuda(?:rt)?\.).*not found.*", listing.stdout, re.MULTILINE)
    if faults or listing.returncode:
        print(json.dumps({"what": file.name, "error": " ".join(faults) + listing.stderr}))
    else:
        show(f"libraries of {file.relative_to(site)}", "all found")

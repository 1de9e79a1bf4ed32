"""Objects of 1 MiB that come and go as under Ray, through the stand-in for NIXL.

python benchmarks/nixl_churn.py

For each one both ends register, the reader loads the metadata and reads, and both deregister.
Without a GPU, its memory is the driver double's, with a real driver's delays.
"""

import ctypes
import statistics
import sys
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from gpu.gpus import GpuNode

from harness import MIB, pattern
from pyxfer.compat.nixl import nixl_agent

OBJECTS = 100


def start(here, name, kind):
    here.agent, here.kind, here.array = nixl_agent(name), kind, np.empty(MIB, np.uint8)
    here.address = here.gpu.allocate(MIB) if kind == "VRAM" else here.array.ctypes.data


def offer(here, seed):
    data = pattern(MIB, seed)
    if here.kind == "VRAM":
        here.gpu.upload(here.address, data)
    else:
        ctypes.memmove(here.address, data.ctypes, MIB)
    began = time.perf_counter()
    here.offered = here.agent.register_memory([(here.address, MIB, 0, "")], here.kind)
    offered = here.offered.trim(), here.agent.get_agent_metadata()
    return time.perf_counter() - began, offered


def read(here, descs, metadata, seed):
    agent, began = here.agent, time.perf_counter()
    agent.remove_remote_agent("owner")
    agent.add_remote_agent(metadata)
    handle = agent.initialize_xfer("READ", here.offered.trim(), descs, "owner", b"UUID")
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    took = time.perf_counter() - began
    got = here.gpu.download(here.address, MIB) if here.kind == "VRAM" else here.array
    assert np.array_equal(got, pattern(MIB, seed))
    return took


def withdraw(here):
    began = time.perf_counter()
    here.agent.deregister_memory(here.offered)
    return time.perf_counter() - began


def measure(kind):
    env = {"PYXFER_LISTEN": "127.0.0.1", "NIXL_LOG_LEVEL": "error"}
    with GpuNode(env=env, habits=["slow"]) as owner, GpuNode(env=env, habits=["slow"]) as reader:
        owner.call(start, "owner", kind)
        reader.call(start, "reader", kind)
        rows = []
        for seed in range(1, OBJECTS + 1):
            reader.call(offer, 0)
            offering, offered = owner.call(offer, seed)
            rows.append((offering, reader.call(read, *offered, seed), owner.call(withdraw)))
            reader.call(withdraw)
        where = owner.runs_on[0] if kind == "VRAM" else "host"
    print(
        f"{where:<8}",
        *(f"{statistics.median(each) * 1e3:>11.2f}" for each in zip(*rows, strict=True)),
    )


if __name__ == "__main__":
    print(f"{'ms':<8}", *(f"{title:>11}" for title in ("register", "read", "deregister")))
    for kind in "DRAM", "VRAM":
        measure(kind)

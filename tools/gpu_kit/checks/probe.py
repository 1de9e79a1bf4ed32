"""Time what the double makes free: registering, mapping and unmapping a large KV pool."""

import json
import threading
import time
from typing import Any

from gpu.gpus import GpuNode, has_real_gpu

import pyxfer

REGIONS, PAGE, STALL = 64, 32768, 3  # the last in seconds
NBYTES = (448 if has_real_gpu() else 4) << 20  # 28 GiB in each of two processes


def since(began: float) -> float:
    return round((time.monotonic() - began) * 1e3, 2)


def register(here: Any) -> dict[str, Any]:
    addresses = [here.gpu.allocate(NBYTES) for _ in range(REGIONS)]
    here.stream, here.event = here.gpu.stream(), here.gpu.get("cuEventCreate", 2)
    began = time.monotonic()
    for number, address in enumerate(addresses):
        here.regions[number] = here.engine.register_address(address, NBYTES, f"r{number}")
    flags = here.gpu.get("cuCtxGetFlags").value or 0
    return {"ms": since(began), "note": f"the context's flags are {flags:#x}"}


def write(here: Any) -> dict[str, Any]:
    fields = [
        pyxfer.Field(here.regions[n], here.peer.region(f"r{n}"), PAGE) for n in range(REGIONS)
    ]
    began = time.monotonic()
    transfer = here.peer.write_grid(fields, range(0, 64, 2), range(1, 64, 2))
    transfer.wait()
    ms, transports = since(began), transfer.stats()["transports"]
    return {"ms": ms, "transport": "+".join(transports)}


def stall_a_stream(here: Any) -> None:
    release = here.gpu.fill_later(here.stream, here.regions[0].address, 1, 0)
    here.other_stream, here.stall = here.gpu.stream(), threading.Timer(STALL, release)
    here.stall.start()


def longest_driver_call(here: Any) -> dict[str, Any]:
    """Does the model's thread still get into the driver while pyxfer unmaps?"""
    longest, end = 0.0, time.monotonic() + 2
    while (began := time.monotonic()) < end:
        here.gpu.call("cuStreamWaitEvent", here.other_stream, here.event, 0)
        here.gpu.driver.cuStreamQuery(here.other_stream)
        longest = max(longest, since(began))
        time.sleep(0.01)
    here.stall.join()
    return {"ms": longest}


def unregister(here: Any) -> dict[str, Any]:
    began = time.monotonic()
    try:
        here.regions[1].unregister()
    except pyxfer.StillMappedError:
        return {"ms": since(began), "note": "still mapped: unmapping waits for the peer's GPU work"}
    return {"ms": since(began)}


def probe(allocator: str) -> None:
    def show(step: str, found: dict[str, Any]) -> None:
        print(json.dumps({"allocator": allocator, "step": step} | found))

    with GpuNode(allocator=allocator) as sender, GpuNode(allocator=allocator) as receiver:
        for node in sender, receiver:
            node.start(register)
        show("register at the sender", sender.result())
        show("register at the receiver", receiver.result())
        sender.connect(receiver.address)
        for which in "first", "second", "third":
            show(f"{which} write", sender.call(write))
        receiver.call(stall_a_stream)
        show("write while a stream of the receiver stalls", sender.call(write))
        receiver.start(longest_driver_call)
        show("unregister meanwhile", sender.call(unregister))
        show("the receiver's longest driver call meanwhile", receiver.result())


if __name__ == "__main__":
    for name in "default", "expandable":
        probe(name)

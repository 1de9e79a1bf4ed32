#!/usr/bin/env python3
"""What transfers and a model cost each other when they share the receiving process's GPU.

The receiver replays a CUDA graph of matrix products, back to back, while the sender writes a batch
of pages at a steady rate. Each row gives the transfers' latency with the receiver idle and busy,
and how much longer a replay takes during the transfers than before and after them. Every row is
measured with the driver's default hardware queues, and with CUDA_DEVICE_MAX_CONNECTIONS=1. The last
batch's bytes are compared, and any error makes the exit status 1.
"""

import argparse
import itertools
import multiprocessing
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gpu_process import Process, Row, blocks, exit_with, fill, new_pool, print_rows, require_equal

import pyxfer
from yardstick import WORKLOADS, choose, isolate

LAYERS = 32


class Receiver:
    def __init__(self, transports: str, stop: Any, args: argparse.Namespace) -> None:
        self.stop = stop
        self.pool = new_pool(args.pool_mib << 20)
        kind = {"dtype": torch.bfloat16, "device": "cuda"}
        self.weights = torch.randn(args.width, args.width, **kind) / args.width**0.5
        self.tokens = torch.randn(args.width // 4, args.width, **kind)
        torch.matmul(self.tokens, self.weights)  # the library sets itself up outside the capture
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            hidden = self.tokens
            for _ in range(LAYERS):
                hidden = hidden @ self.weights
        self.engine = pyxfer.Engine(transports=transports)
        self.region = self.engine.register(self.pool, "kv")

    def address(self) -> str:
        return self.engine.address

    def replay(self) -> float:
        """Keep two replays queued until told to stop. Return the seconds that one takes."""
        queued, replays, start = [], 0, time.perf_counter()
        while not (replays and self.stop.is_set()):
            self.graph.replay()
            replays += 1
            queued.append(torch.cuda.current_stream().record_event())
            if len(queued) == 2:
                queued.pop(0).synchronize()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / replays

    def check(self, size: int, source_slots: Any, slots: Any) -> None:
        sent = blocks(fill(new_pool(self.pool.nbytes), 0), size)[torch.as_tensor(source_slots)]
        require_equal(blocks(self.pool, size)[torch.as_tensor(slots)], sent, "the last batch")


class Sender:
    def __init__(self, transports: str, args: argparse.Namespace) -> None:
        self.rate, self.rng = args.rate, np.random.default_rng(0)
        torch.cuda.set_device(args.sender_gpu)
        self.pool = fill(new_pool(args.pool_mib << 20), 0)
        torch.cuda.synchronize()
        self.engine = pyxfer.Engine(transports=transports)
        self.local = self.engine.register(self.pool)

    def connect(self, address: str) -> None:
        self.peer = self.engine.connect(address)
        self.remote = self.peer.region("kv")

    def write_for(self, seconds: float, count: int, size: int) -> tuple[list[float], set[str], Any]:
        """Return each transfer's time, the transports, and the last batch's slots at both ends."""
        times, transports, start = [], set(), time.perf_counter()
        while not times or time.perf_counter() - start < seconds:
            slots = [self.rng.choice(self.pool.nbytes // size, count, False) for _ in range(2)]
            offsets = [side * size for side in slots]
            time.sleep(max(0, start + len(times) / self.rate - time.perf_counter()))
            began = time.perf_counter()
            transfer = self.peer.write(self.local, self.remote, *offsets, size)
            transfer.wait()
            times.append(time.perf_counter() - began)
            transports.update(transfer.stats()["transports"])
        return times, transports, slots


def measure(transports: str, connections: str, args: argparse.Namespace) -> Iterator[Row]:
    env = {} if connections == "default" else {"CUDA_DEVICE_MAX_CONNECTIONS": connections}
    stop, timeout = multiprocessing.get_context("fork").Event(), args.seconds + args.timeout
    with (
        Process(Receiver, transports, stop, args, env=env, timeout=timeout) as receiver,
        Process(Sender, transports, args, env=env, timeout=timeout) as sender,
    ):

        def beside_model(work: Any, *arguments: Any) -> tuple[Any, float]:
            stop.clear()
            receiver.start("replay")
            result = work(*arguments)
            stop.set()
            return result, receiver.result()

        sender.call("connect", receiver.call("address"))
        for name in args.workloads:
            batch = WORKLOADS[name].count, WORKLOADS[name].size
            sender.call("write_for", args.seconds / 10, *batch)
            idle, _, _ = sender.call("write_for", args.seconds / 2, *batch)
            beside_model(time.sleep, args.seconds / 2)  # the clocks settle under load
            _, before = beside_model(time.sleep, args.seconds / 2)
            written, shared = beside_model(sender.call, "write_for", args.seconds, *batch)
            _, after = beside_model(time.sleep, args.seconds / 2)
            busy, used, slots = written
            receiver.call("check", batch[1], *slots)
            alone = (before + after) / 2
            yield {
                "workload": name,
                "transport": "+".join(sorted(used)),
                "transfers": len(busy),
                "idle_p99_us": round(np.percentile(idle, 99) * 1e6),
                "busy_p50_us": round(np.percentile(busy, 50) * 1e6),
                "busy_p99_us": round(np.percentile(busy, 99) * 1e6),
                "replay_us": round(alone * 1e6),
                "slowdown_percent": round(100 * (shared / alone - 1), 1),
                "drift_percent": round(100 * abs(after - before) / alone, 1),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--transports", type=choose(["cuda", "shm", "tcp"]), default="cuda,tcp")
    add("--workloads", type=choose(list(WORKLOADS)), default="mla,paged")
    add("--seconds", type=float, default=5, help="of transfers beside the model, for each row")
    add("--rate", type=float, default=100, help="the most transfers in a second")
    add("--sender-gpu", type=int, default=0, help="the receiver has GPU 0")
    add("--width", type=int, default=8192, help="of the matrices: the default fills an H100")
    add("--pool-mib", type=int, default=2048, help="of each process")
    add("--timeout", type=float, default=60, help="seconds before a process counts as hung")
    args = parser.parse_args()
    isolate()
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    exit_with(
        print_rows({"allowed": allowed, "max_connections": queues}, measure(allowed, queues, args))
        for queues, allowed in itertools.product(["default", "1"], args.transports)
    )


if __name__ == "__main__":
    main()

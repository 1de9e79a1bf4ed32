#!/usr/bin/env python3
"""What transfers and a model cost each other when they share the receiving process's GPU.

The receiver replays a CUDA graph of matrix products, back to back, while the sender writes a batch
of pages at a steady rate. Each row gives the transfers' latency with the receiver idle and busy,
and how much longer a replay takes during the transfers than without them. Every row is measured
with the driver's default hardware queues, and with CUDA_DEVICE_MAX_CONNECTIONS=1.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

import pyxfer
from yardstick import WORKLOADS, choose, isolate

POOL_BYTES = 2 << 30
LAYERS, WIDTH, TOKENS = 32, 8192, 2048  # each product fills every multiprocessor


def capture_model() -> Any:
    weights = torch.randn(WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda") / WIDTH**0.5
    tokens = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16, device="cuda")
    torch.matmul(tokens, weights)  # the library sets itself up outside the capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hidden = tokens
        for _ in range(LAYERS):
            hidden = hidden @ weights
    return graph, (weights, tokens)


def replay_until_told(graph: Any, link: Connection) -> float:
    """Keep two replays queued, so that the GPU never idles. Return the seconds that one takes."""
    queued, replays, start = [], 0, time.perf_counter()
    while not link.poll():
        graph.replay()
        replays += 1
        queued.append(torch.cuda.current_stream().record_event())
        if len(queued) == 2:
            queued.pop(0).synchronize()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    link.recv()
    return elapsed / replays


def pages(pool: Any, size: int, slots: Any) -> Any:
    return pool[: POOL_BYTES // size * size].view(-1, size)[torch.as_tensor(slots)].cpu().numpy()


def receive(transports: str, link: Connection) -> None:
    pool = torch.zeros(POOL_BYTES, dtype=torch.uint8, device="cuda")
    graph, _inputs = capture_model()
    with pyxfer.Engine(transports=transports) as engine:
        engine.register(pool, "kv")
        link.send(engine.address)
        while order := link.recv():
            link.send(replay_until_told(graph, link) if order == "replay" else pages(pool, *order))


def send(transports: str, link: Connection, args: argparse.Namespace) -> None:
    pool = torch.empty(POOL_BYTES, dtype=torch.uint8, device=f"cuda:{args.sender_gpu}").random_()
    torch.cuda.synchronize(pool.device)
    rng = np.random.default_rng(0)
    with pyxfer.Engine(transports=transports) as engine:
        local, peer = engine.register(pool), engine.connect(link.recv())
        remote = peer.region("kv")

        def write_for(seconds: float, count: int, size: int) -> tuple[list[float], Any, Any]:
            times, start = [], time.perf_counter()
            while not times or time.perf_counter() - start < seconds:
                ours, theirs = (rng.choice(POOL_BYTES // size, count, False) for _ in range(2))
                time.sleep(max(0, start + len(times) / args.rate - time.perf_counter()))
                began = time.perf_counter()
                peer.write(local, remote, ours * size, theirs * size, size).wait()
                times.append(time.perf_counter() - began)
            return times, ours, theirs

        def beside_model(work: Any, *arguments: Any) -> tuple[Any, float]:
            link.send("replay")
            result = work(*arguments)
            link.send("stop")
            return result, link.recv()

        for name in args.workloads:
            count, size = WORKLOADS[name].count, WORKLOADS[name].size
            write_for(0.2, count, size)
            idle, _, _ = write_for(args.seconds, count, size)
            beside_model(time.sleep, 1)  # the clocks settle under load
            _, alone = beside_model(time.sleep, args.seconds)
            (busy, ours, theirs), shared = beside_model(write_for, args.seconds, count, size)
            link.send((size, theirs))
            row = {
                "transports": transports,
                "max_connections": os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "default"),
                "workload": name,
                "transfers": len(busy),
                "idle_p99_us": round(np.percentile(idle, 99) * 1e6),
                "busy_p50_us": round(np.percentile(busy, 50) * 1e6),
                "busy_p99_us": round(np.percentile(busy, 99) * 1e6),
                "replay_us": round(alone * 1e6),
                "model_slowdown": round(shared / alone, 3),
                "verified": np.array_equal(link.recv(), pages(pool, size, ours)),
            }
            print(json.dumps(row), flush=True)
            if not row["verified"]:
                raise SystemExit("the pages did not arrive intact")
    link.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transports", type=choose(["cuda", "shm", "tcp"]), default="cuda,tcp")
    parser.add_argument("--workloads", type=choose(list(WORKLOADS)), default="mla,paged")
    parser.add_argument("--seconds", type=float, default=5, help="for each measurement")
    parser.add_argument("--rate", type=float, default=100, help="the most transfers in a second")
    parser.add_argument("--sender-gpu", type=int, default=0, help="the receiver has GPU 0")
    args = parser.parse_args()
    isolate()
    spawn = multiprocessing.get_context("spawn")
    for transports, connections in itertools.product(args.transports, [None, "1"]):
        os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
        if connections:
            os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = connections
        near, far = spawn.Pipe()
        with near, far:
            sides = [
                spawn.Process(target=receive, args=(transports, far)),
                spawn.Process(target=send, args=(transports, near, args)),
            ]
            for side in sides:
                side.start()
        for side in sides:
            side.join()
        if any(side.exitcode for side in sides):
            raise SystemExit(1)


if __name__ == "__main__":
    main()

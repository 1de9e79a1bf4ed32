"""Do transfers of host memory gain from more cores? It compares one worker with the default."""

import contextlib
import itertools
import json
import os
import statistics
import time

import numpy as np

import pyxfer
from harness import KIB, MIB, Node, pattern

NBYTES, PAGE, ROUNDS = 256 * MIB, 32 * KIB, 7  # the bytes are shared among the peers
MANY_CORES, LEAST_GAIN = 8, 1.5  # with that many, several peers must be served so much faster


def speed(source: np.ndarray, transport: str, peers: int, workers: int) -> tuple[float, set[str]]:
    """Write scattered pages to all peers at once. Return GB/s, and the transports."""
    nbytes, settings = NBYTES // peers, {"transports": transport, "workers": workers}
    offsets = np.random.default_rng(0).permutation(nbytes // PAGE) * PAGE
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(pyxfer.Engine(**settings))
        nodes = [stack.enter_context(Node(**settings)) for _ in range(peers)]
        local, ends, times = engine.register(source), [], []
        for number, node in enumerate(nodes):
            node.register("pool", nbytes, fill=1)
            peer = engine.connect(node.address)
            ends.append((peer, peer.region("pool"), offsets + number * nbytes))
        for _ in range(ROUNDS):
            began = time.perf_counter()
            started = [peer.write(local, to, ours, offsets, PAGE) for peer, to, ours in ends]
            for transfer in started:
                transfer.wait()
            times.append(time.perf_counter() - began)
        for node, share in zip(nodes, np.split(source, peers), strict=True):
            assert np.array_equal(node.memory("pool"), share), "WRONG BYTES"
        used = {name for transfer in started for name in transfer.stats()["transports"]}
    return NBYTES / statistics.median(times) / 1e9, used


def main() -> None:
    source, cores = pattern(NBYTES, 0), len(os.sched_getaffinity(0))
    for transport, peers in itertools.product(["shm", "tcp"], [1, 4]):
        one, _ = speed(source, transport, peers, workers=1)
        many, used = speed(source, transport, peers, workers=0)
        row = {
            "allowed": transport,
            "transport": "+".join(sorted(used)),
            "peers": peers,
            "one_worker_gb_per_s": round(one, 1),
            "default_gb_per_s": round(many, 1),
            "gain": round(many / one, 2),
        }
        if cores >= MANY_CORES and peers > 1 and many < LEAST_GAIN * one:
            row["error"] = f"{cores} cores gain less than {LEAST_GAIN} times"
        print(json.dumps(row))


if __name__ == "__main__":
    main()

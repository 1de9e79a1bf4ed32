"""Encrypted TCP, against what the cipher and the sockets together allow on the same cores.

Each byte crosses the sockets once, and the cipher once at each end. So its least time is that of
the yardstick's best TCP limit, plus two passes of `openssl speed` shared among the cores. That
takes the cipher at its best: on one record that stays in the cache, with no framing.
"""

import argparse
import dataclasses
import os
import statistics
import subprocess

import pytest

from yardstick import ENGINES, OPS, WORKLOADS, Limits, Pair

ARGUMENTS = argparse.Namespace(timeout=60, seconds=1, verbose=False)
SOCKETS = ["tcp-iov-1", "tcp-iov-2", "tcp-spin"]
CORES = sorted(os.sched_getaffinity(0))[:2]  # the limits use no more
TURN = 0.15  # seconds


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    allowed, plain = os.sched_getaffinity(0), ENGINES["pyxfer-native-tcp"]
    env = plain.env | {"PYXFER_SECRET": os.urandom(16).hex(), "PYXFER_ENCRYPT": "yes"}
    os.sched_setaffinity(0, CORES)
    pair = Pair(dataclasses.replace(plain, env=env), ARGUMENTS)
    limits = Limits(tmp_path_factory.mktemp("limits"), ARGUMENTS)
    yield pair, limits
    pair.close()
    limits.close()
    os.sched_setaffinity(0, allowed)


def cipher_rate():
    """Bytes a second, of all the cores together."""
    speed = f"openssl speed -mr -seconds 1 -bytes 16384 -multi {len(CORES)} -evp aes-128-gcm"
    lines = subprocess.run(speed.split(), capture_output=True, text=True, check=True).stdout
    return float(lines.splitlines()[-1].rpartition(":")[2])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("workload", ["paged", "bulk"])
def test_encrypted(benchmark, rivals, workload, op):
    (pair, limits), nbytes, turns = rivals, WORKLOADS[workload].nbytes, []

    def turn():
        sockets = min(limits.turn(technique, workload, op, TURN).p50 for technique in SOCKETS)
        ours = pair.turn(workload, op, 4 * TURN).p50
        turns.append((ours, sockets + 2 * nbytes / cipher_rate()))

    benchmark.pedantic(turn, rounds=3)
    ours, limit = map(statistics.median, zip(*turns, strict=True))
    benchmark.extra_info.update(
        {"GB/s": nbytes / ours / 1e9, "the limit": nbytes / limit / 1e9, "%": 100 * limit / ours}
    )

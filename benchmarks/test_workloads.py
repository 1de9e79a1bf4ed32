"""The yardstick's workloads on pyxfer and, where they are installed, on Mooncake and NIXL.

Each round is one of the yardstick's verified turns, and counts as that turn's median transfer.
"""

import argparse
import socket

import pytest

from yardstick import ENGINES, OPS, WORKLOADS, Failure, Pair

PEERS = ["mooncake-tcp", "nixl-tcp", "nixl-local"]


class Clock:
    """Advances by the time that the initiator's process measured."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


@pytest.fixture(scope="module", params=[*(name for name in ENGINES if "pyxfer" in name), *PEERS])
def pair(request):
    if request.param in PEERS and len(socket.if_nameindex()) > 1:
        pytest.skip("this engine listens on every interface: use `make bench`, which isolates it")
    pair = Pair(ENGINES[request.param], argparse.Namespace(timeout=60, seconds=1, verbose=False))
    try:
        pair.open()
        yield pair
    except Failure as failure:
        if failure.status != "missing" or request.param not in PEERS:
            raise
        pytest.skip(str(failure))
    finally:
        pair.close()


@pytest.mark.benchmark(timer=Clock.read)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_workload(benchmark, pair, workload, op):
    def turn():
        Clock.now += pair.turn(workload, op, 0.1).p50

    benchmark.group = f"{workload} {op}"
    benchmark.pedantic(turn, rounds=3)
    benchmark.extra_info["GB/s"] = WORKLOADS[workload].nbytes / benchmark.stats["median"] / 1e9

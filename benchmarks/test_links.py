"""TCP between two network namespaces, over links that are shared, slow or dead."""

import time

import numpy as np
import pytest

from harness import MIB, eventually, flood, pattern
from rdma.links import Links
from rdma.pairs import rails


def time_writes(here, count, **options):
    def elapsed():
        start = time.perf_counter()
        here.write(**options).wait()
        return time.perf_counter() - start

    return [elapsed() for _ in range(count)]


def wait_for_links(sender, count):
    eventually(lambda: len({ends[0] for ends in rails(sender.stats(), "up", "tcp")}) == count)


@pytest.mark.parametrize("link", [0, 1], ids=["with the messages", "without"])
def test_failover(benchmark, link):
    """How much longer the slowest write takes, when one of two links falls silent."""
    stalls = []

    def cut_while_writing():
        with Links([1000, 1000]) as links:
            sender, receiver = links.pair(MIB)
            wait_for_links(sender, 2)
            sender.start(time_writes, 100, notify=b"!")
            time.sleep(0.1)
            links.cut(link)
            times = sender.result()
            stalls.append(max(times) - times[-1])
            assert np.array_equal(receiver.memory("pool"), pattern(MIB, 1))

    benchmark.pedantic(cut_while_writing, rounds=5)
    benchmark.extra_info.update(
        {"median ms": np.median(stalls) * 1e3, "worst ms": max(stalls) * 1e3}
    )


@pytest.mark.parametrize("mebibytes", [1, 32])
def test_slow_second_link(benchmark, mebibytes):
    """Writes over links of 1,000 and 8 Mbit/s, beside those over the first alone."""

    def seconds(*megabits):
        with Links(megabits) as links:
            sender, _ = links.pair(mebibytes * MIB)
            wait_for_links(sender, len(megabits))
            return sum(sender.call(time_writes, 256 // mebibytes))

    alone, both = benchmark.pedantic(lambda: (seconds(1000), seconds(1000, 8)))
    benchmark.extra_info["times the time alone"] = both / alone


@pytest.mark.parametrize("mebibytes", [1, 16])
@pytest.mark.parametrize("peers", [1, 2])
def test_high_beside_low(benchmark, peers, mebibytes):
    """High priority on a link of 1 Gbit/s that low priority fills, to the same peer or another."""

    def measure(here, address):
        count, other = 64 // mebibytes, here.engine.connect(address) if address else here.peer
        alone = np.median(time_writes(here, count, priority="high"))
        low = flood(other.write, here.regions["bulk"], other.region("bulk"), priority="low")
        times = []
        for _ in range(count):
            time.sleep(0.05)  # low takes the whole link again
            times += time_writes(here, 1, priority="high")
        low.cancel()
        return np.median(times) / alone

    with Links([1000]) as links:
        sender, receiver = links.pair(mebibytes * MIB)
        other = links.node(1) if peers > 1 else receiver
        for node in sender, other:
            node.register("bulk", 16 * MIB, fill=1)
        ratio = benchmark.pedantic(lambda: sender.call(measure, peers > 1 and other.address))
    benchmark.extra_info["times the time alone"] = ratio

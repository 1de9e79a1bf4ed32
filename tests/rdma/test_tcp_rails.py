"""TCP over several interfaces takes the same rails as RDMA. benchmarks/rdma has its speed."""

import numpy as np
import pytest

from harness import MIB, eventually, pattern
from rdma.links import Links
from rdma.pairs import bytes_by_nic, rails

NBYTES = 48 * MIB


@pytest.fixture
def links():
    with Links([200, 200, 200, 50]) as links:
        yield links


def carried(sender):
    return bytes_by_nic(sender.stats(), transport="tcp")


def start(sender):
    sender.call(lambda here: setattr(here, "transfer", here.write()))


def finish(sender, receiver):
    stats = sender.call(lambda here: here.transfer.wait() and here.transfer.stats())
    assert np.array_equal(receiver.memory("pool"), pattern(NBYTES, 1))
    return stats


def test_each_link_is_paired_with_itself_and_the_slow_one_takes_least(links):
    sender, receiver = links.pair(NBYTES)
    start(sender)
    finish(sender, receiver)
    assert set(rails(sender.stats(), "up", "tcp")) >= {(f"link{i}", f"link{i}") for i in range(4)}
    shares = carried(sender)
    assert len(shares) == 4 and min(shares, key=shares.get) == "link3"


@pytest.mark.parametrize(("link", "fault"), [(0, "cut"), (1, "down"), (3, "cut")])
def test_losing_a_link_in_mid_transfer_loses_nothing(links, link, fault):
    sender, receiver = links.pair(NBYTES)
    name = f"link{link}"
    eventually(lambda: len(rails(sender.stats(), "up", "tcp")) >= 4)
    receiver.freeze()  # so that the transfer cannot end first
    start(sender)
    getattr(links, fault)(link)
    receiver.thaw()
    assert finish(sender, receiver)["retries"]

    links.heal(link)
    before = carried(sender)[name]
    eventually(
        lambda: sender.call(lambda here: here.write().wait()) and carried(sender)[name] > before
    )

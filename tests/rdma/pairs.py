"""Two engines in this process, and transfers between them that check every byte."""

import collections
import itertools
import os
import time

import numpy as np

from harness import MIB, PATIENCE, eventually, pattern


class Pair:
    """An initiator on the NICs a*, connected to a target on b*. `first` and `second` hold settings
    for just that engine."""

    def __init__(self, make_engine, nbytes=4 * MIB, first=(), second=(), **both):
        both = {"transports": "rdma"} | both
        self.initiator = make_engine(**{"devices": "a"} | both | dict(first))
        self.target = make_engine(**{"devices": "b"} | both | dict(second))
        self.ours, self.theirs = np.zeros(nbytes, np.uint8), np.zeros(nbytes, np.uint8)
        self.local = self.initiator.register(self.ours)
        self.region = self.target.register(self.theirs, "pool")
        self.peer = self.initiator.connect(self.target.address)
        self.remote = self.peer.region("pool")
        self._seeds = itertools.count()

    def move(self, direction="write", here=0, there=0, length=None, **options):
        """Move fresh bytes in pieces of one length, by default one piece, and give the stats."""
        length = length or len(self.ours)
        ends = [(self.ours, here), (self.theirs, there)]
        (source, starts), (destination, places) = ends if direction == "write" else ends[::-1]
        source[:] = pattern(len(source), next(self._seeds))
        expected = destination.copy()
        for start, place in np.broadcast(starts, places):
            expected[place : place + length] = source[start : start + length]
        move = getattr(self.peer, direction)
        transfer = move(self.local, self.remote, here, there, length, **options)
        transfer.wait()
        assert np.array_equal(destination, expected)
        return transfer.stats()

    def rails(self, state=None):
        return rails(self.initiator.stats(), state)

    def carried(self, end="local"):
        return bytes_by_nic(self.initiator.stats(), end)

    def wait_until_it_carries(self, nic):
        end = "local" if nic.startswith("a") else "remote"
        before = self.carried(end)[nic]
        eventually(lambda: self.move() and self.carried(end)[nic] > before)

    def wait_until_up(self, count):
        return eventually(lambda: len(up := self.rails("up")) >= count and up)

    def close(self):
        self.initiator.close()
        self.target.close()


def fork_a_sleeper(here):
    """For a node: fork a child that stays, and give its id once it runs."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(writing, b"!")
        time.sleep(PATIENCE)
        os._exit(0)
    os.read(reading, 1)
    return pid


def rails(stats, state=None, transport="rdma"):
    """The rails to an engine's one peer, by their NICs and, after the first, their lane."""
    (peer,) = (peer for peer in stats["peers"] if peer["direction"] == "outgoing")
    return {
        (rail["local"], rail["remote"], *[rail["lane"]] * bool(rail["lane"])): rail
        for rail in peer["rails"]
        if rail["transport"] == transport and state in (None, rail["state"])
    }


def bytes_by_nic(stats, end="local", transport="rdma"):
    """What an engine has moved through each NIC at one end, for those that have carried any."""
    counts = collections.Counter()
    for rail in rails(stats, transport=transport).values():
        counts[rail[end]] += rail["bytes_sent"] + rail["bytes_received"]
    return +counts


def rdma_report(stats):
    return next(entry for entry in stats["transports"] if entry["name"] == "rdma")

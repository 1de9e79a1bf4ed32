"""Agents with a pool each, here or in a child."""

import numpy as np

from harness import KIB, MIB, eventually, pattern
from pyxfer.compat.nixl import nixl_agent, nixl_agent_config

PAGE, POOL = 4 * KIB, 8 * MIB


class Side:
    """An agent, and a pool of `pattern(POOL, seed)` in which nothing is registered yet."""

    def __init__(self, name, seed, **config):
        self.name, self.agent = name, nixl_agent(name, nixl_agent_config(**config))
        self.pool = pattern(POOL, seed)
        self.base = self.pool.ctypes.data

    @property
    def engine(self):
        return self.agent._open.engine

    def offer(self, *ranges):
        descs = [(self.base + at, nbytes, 0, "") for at, nbytes in ranges or [(0, POOL)]]
        self.agent.register_memory(descs, "DRAM")
        return self.agent.get_agent_metadata()

    def withdraw(self, at=0, nbytes=POOL):
        self.agent.deregister_memory(
            self.agent.get_reg_descs([(self.base + at, nbytes, 0, "")], "cpu")
        )

    def make(self, operation, peer, at=0, nbytes=PAGE, times=1, notification=b""):
        """The same bytes on both sides."""
        lists = [
            self.agent.get_xfer_descs([(base + at, nbytes, 0)] * times, "DRAM")
            for base in (self.base, peer.base)
        ]
        return self.agent.initialize_xfer(operation, *lists, peer.name, notification)

    def pages(self, peer, at=0, count=1):
        return [
            self.agent.prep_xfer_dlist(name, np.array([[base + at, PAGE, 0, PAGE, count]]), "DRAM")
            for name, base in (("", self.base), (peer.name, peer.base))
        ]

    def run(self, handle):
        return run(self.agent, handle)

    def notifications(self, count, sender):
        found = []
        eventually(
            lambda: found.extend(self.agent.get_new_notifs().get(sender, [])) or len(found) >= count
        )
        return found


def finish(agent, handle):
    eventually(lambda: agent.check_xfer_state(handle) == "DONE")
    return handle


def run(agent, handle):
    assert agent.transfer(handle) in ("DONE", "PROC")
    return finish(agent, handle)


class Far:
    """A `Side` in a child, as `here.side`, with all of its pool registered."""

    def __init__(self, child, name, seed):
        def start(here):
            here.side = Side(name, seed)
            return here.side.base, here.side.offer()

        self.child, self.name = child, name
        self.base, self.metadata = child.call(start)

    @property
    def pool(self):
        return self.child.peek(self.base, POOL)

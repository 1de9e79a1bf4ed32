"""The chaos test's processes, and its records of their transfers and requests."""

from dataclasses import dataclass
from pathlib import Path

from harness import Node
from proof import chaos_node as inside
from proof.chaos_model import ARENA, REGION, REGIONS, Arena, Cargo, region_offset

# Each process's transports and workers. The first two are never killed, so that leaks add up.
SETTINGS = [("shm,tcp", 4), ("tcp", 2), ("shm,tcp", 4), ("shm,tcp", 1)]
NEVER_KILLED = 2
PEER_TIMEOUT = 1.5


class Host:
    """One process, through all of its lives."""

    def __init__(self, number, random):
        self.name, self.arena = f"node-{number}", Arena(f"node-{number}", random)
        self.transports, self.workers = SETTINGS[number]
        # An address of its own, so that no outgoing connection takes its port while it is down.
        self.address = f"127.0.0.{number + 2}"
        self.handles, self.work = {}, {}
        self.frozen_until = None

    def start(self):
        self.node = Node(
            self.name,
            # Or each thread's cache of freed blocks would count as memory in use.
            env={"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"},
            listen=self.address,
            transports=self.transports,
            workers=self.workers,
            peer_timeout=PEER_TIMEOUT,
            secret="chaos",
        )
        self.address = self.node.address
        self.node.call(inside.start, self.arena.path, ARENA)
        self.stale_handles = dict(self.handles)
        for index in range(REGIONS):
            self.register(index)
        self.idle = self.resources()

    def register(self, index):
        self.handles[index] = self.node.call(inside.register, index, region_offset(index), REGION)

    def resources(self):
        rings = Path(f"/proc/{self.node.pid}/maps").read_text().count("pyxfer-ring")
        return {
            "descriptors": self.node.descriptors(),
            "threads": self.node.threads(),
            "rings": rings,
        }


@dataclass(eq=False)
class Move:
    key: int
    initiator: Host
    target: Host
    cargo: Cargo
    request: "Request | None"
    notifies: bool = False
    is_stale: bool = False
    notified: bool = False
    outcome: object = None  # True, or the error
    due: float = 0


@dataclass(eq=False)
class Request:
    key: int
    receiver: Host
    writes: bool
    senders: int
    unsent: list  # (sender, more)
    moves: list
    is_expected: bool = False
    outcome: object = None
    due: float = 0

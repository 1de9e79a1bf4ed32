"""64 engines find one another through etcd, and each writes to every other."""

import resource

import numpy as np

import pyxfer
from cluster import stores
from harness import MIB, pattern

PROCESSES, EACH, SLOT = 8, 8, 4096
ENGINES = PROCESSES * EACH


def message(sender, receiver):
    return pattern(SLOT, sender * ENGINES + receiver)


def load(here):
    import etcd3gw  # noqa: F401

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def start(here, first, url):
    here.members = []
    for rank in range(first, first + EACH):
        engine = pyxfer.Engine(f"rank-{rank}", metadata=url, workers=1, timeout=90, peer_timeout=60)
        inbox = np.zeros((ENGINES, SLOT), np.uint8)
        engine.register(inbox, "inbox")
        outbox = engine.register(np.stack([message(rank, to) for to in range(ENGINES)]))
        here.members.append((rank, engine, inbox, outbox))


def send(here):
    here.peers = []
    for rank, engine, _, outbox in here.members:
        for name in engine.wait_for_peers(ENGINES - 1):
            here.peers.append(peer := engine.connect(name))
            offsets = int(name.removeprefix("rank-")) * SLOT, rank * SLOT
            peer.write(outbox, peer.region("inbox"), *offsets, SLOT).wait()


def count_intact(here):
    return sum(
        (inbox[sender] == message(sender, rank)).all()
        for rank, _, inbox, _ in here.members
        for sender in range(ENGINES)
    )


def test_64_engines(tmp_path, stack, make_child):
    server = stack.enter_context(stores.etcd(tmp_path))
    children = [make_child() for _ in range(PROCESSES)]

    def everywhere(function, arguments=lambda index: ()):
        for index, child in enumerate(children):
            child.start(function, *arguments(index))
        return [child.result(110) for child in children]

    everywhere(load)
    before = [(child.threads(), child.rss()) for child in children]
    everywhere(start, lambda index: (index * EACH, server.url))
    idle_threads = [child.threads() for child in children]
    everywhere(send)
    assert sum(everywhere(count_intact)) == ENGINES * (ENGINES - 1)
    for child, (threads, rss), idle in zip(children, before, idle_threads, strict=True):
        # Control, worker, small lanes, log and store for each engine, and the process's monitor.
        assert child.threads() == idle <= threads + 5 * EACH + 1
        assert child.rss() - rss < 32 * MIB * EACH

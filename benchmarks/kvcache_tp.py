"""Llama-3-70B's cache for 4,096 tokens, from one TP4 rank to two TP8 ranks, over TCP.

That is 1.3 million pieces of 256 B in scattered 16-token pages. Its rate is set against the `tiny`
workload (16,384 scattered pieces of 256 B, through Mooncake's calls), in alternating turns on the
same processes. Every turn's bytes are verified. Exits 1 if KVCache is the slower.

    python benchmarks/kvcache_tp.py [--turns 7] [--transport tcp]
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import sys
import time
import zlib

import numpy as np

import pyxfer
from pyxfer.compat.mooncake import TransferEngine

LAYERS, PAGE, DIM, PAGES = 80, 16, 128, 4096 // 16
AXES = "kv page token head dim"
PIECE, PIECES, TINY_POOL = 256, 16384, 512 << 20
TINY_ROWS = TINY_POOL // (2 * PIECE * PIECES)  # every other slot, so that no neighbours merge


class Rank:
    """A paged cache with room for two prompts, and a pool for the `tiny` workload."""

    def __init__(self, seed: int, heads: int, first_head: int, tiny: bool) -> None:
        rng = np.random.default_rng(seed)
        shape = LAYERS, 2, 2 * PAGES, PAGE, heads, DIM
        self.kv = rng.bit_generator.random_raw(np.prod(shape) // 4).view(np.uint16).reshape(shape)
        self.pages = rng.permutation(2 * PAGES).reshape(2, PAGES)
        self.engine = pyxfer.Engine()
        self.cache = pyxfer.KVCache(self.engine, self.kv, axes=AXES, first_head=first_head)
        self.card = {"address": self.engine.address, "pages": self.pages}
        if tiny:
            self.pool = rng.bit_generator.random_raw(TINY_POOL // 8).reshape(-1, PIECE // 8)
            self.slots = 2 * rng.permutation(TINY_ROWS * PIECES).reshape(TINY_ROWS, PIECES)
            self.mooncake = TransferEngine()
            assert self.mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
            assert self.mooncake.register_memory(self.pool.ctypes.data, TINY_POOL) == 0
            self.card["session"] = f"127.0.0.1:{self.mooncake.get_rpc_port()}"
            self.card["pieces"] = self.pool.ctypes.data + PIECE * self.slots

    def kv_digest(self, half: int, head: int = 0) -> list[int]:
        return [zlib.crc32(layer[:, :, :, head].take(self.pages[half], 1)) for layer in self.kv]

    def tiny_digest(self) -> list[int]:
        return [zlib.crc32(self.pool[row]) for row in self.slots]


def decode(rank: int, pipe) -> None:
    here = Rank(seed=1 + rank, heads=1, first_head=rank, tiny=rank == 0)
    pipe.send(here.card)
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(here, method)(*arguments))


def ask(pipe, *call):
    pipe.send(call)
    return pipe.recv()


def kvcache_turn(here: Rank, pipes, peers, cards, half: int) -> float:
    """Return GB/s."""
    here.kv += 1  # so that stale bytes cannot pass
    start = time.perf_counter()
    transfers = [
        here.cache.send(peer, here.pages[half], card["pages"][half])
        for peer, card in zip(peers, cards, strict=True)
    ]
    for transfer in transfers:
        transfer.wait()
    seconds = time.perf_counter() - start
    for head, pipe in enumerate(pipes):
        assert ask(pipe, "kv_digest", half) == here.kv_digest(half, head), "wrong bytes"
    assert sum(transfer.stats()["pieces"] for transfer in transfers) == LAYERS * 2 * 4096 * 2
    return here.kv.nbytes / 2 / seconds / 1e9


def tiny_turn(here: Rank, pipe, card) -> float:
    """Return the GB/s of the median batch."""
    here.pool += 1
    lengths, times = [PIECE] * PIECES, []
    for local, remote in zip(here.card["pieces"].tolist(), card["pieces"].tolist(), strict=True):
        start = time.perf_counter()
        code = here.mooncake.batch_transfer_sync_write(card["session"], local, remote, lengths)
        times.append(time.perf_counter() - start)
        assert code == 0
    assert ask(pipe, "tiny_digest") == here.tiny_digest(), "wrong bytes"
    return PIECE * PIECES / statistics.median(times) / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--transport", choices=["tcp", "shm"], default="tcp")
    args = parser.parse_args()
    os.environ["PYXFER_TRANSPORTS"] = args.transport

    context, pipes = multiprocessing.get_context("spawn"), []
    for rank in range(2):
        ours, theirs = context.Pipe()
        context.Process(target=decode, args=(rank, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    here = Rank(seed=0, heads=2, first_head=0, tiny=True)
    cards = [pipe.recv() for pipe in pipes]
    peers = [here.engine.connect(card["address"]) for card in cards]

    turns = [
        (kvcache_turn(here, pipes, peers, cards, half), tiny_turn(here, pipes[0], cards[0]))
        for half in itertools.islice(itertools.cycle((0, 1)), 1 + args.turns)
    ]
    medians = []
    for name, rates in zip(("KVCache", "tiny"), zip(*turns[1:], strict=True), strict=True):
        medians.append(statistics.median(rates))
        print(f"{name:8}{medians[-1]:5.2f} GB/s  (from {min(rates):.2f} to {max(rates):.2f})")
    print(f"ratio   {medians[0] / medians[1]:5.2f}")
    return 0 if medians[0] >= medians[1] else 1


if __name__ == "__main__":
    sys.exit(main())

"""Move a prompt's KV cache, shaped like Llama-3-8B's, between two processes, and check each byte.

Set PYXFER_TRANSPORTS=tcp to see the path that two hosts without RDMA would take.
"""

import argparse
import multiprocessing
import signal
import statistics
import time
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

import pyxfer
from pyxfer._cli._session import open_engine

_LAYERS, _HEADS, _DIM, _PAGE = 32, 8, 128, 16
_TOKENS, _ROUNDS = 1024, 5
_USED, _POOL = _TOKENS // _PAGE, 2 * _TOKENS // _PAGE  # pages
_AXES = "kv page token head dim"


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo has no options. `pyxfer bench` has many."""


def _pool() -> NDArray[np.uint16]:
    return np.full((_LAYERS, 2, _POOL, _PAGE, _HEADS, _DIM), 0, np.uint16)


def _prompt() -> NDArray[np.uint16]:
    """The prompt's pages. Both processes can compute them, so the check trusts no transfer."""
    shape = _LAYERS, 2, _USED, _PAGE, _HEADS, _DIM
    words = np.random.PCG64(0).random_raw(int(np.prod(shape)) // 4)
    return words.view(np.uint16).reshape(shape)


def _scattered(seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(_POOL)[:_USED]


def _decode(pipe: Connection) -> None:
    """Receive the prompt into other pages each round, and report whether all is as it should be."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    pool, prompt = _pool(), _prompt()
    with open_engine("decode", advertise="127.0.0.1") as engine:
        cache = pyxfer.KVCache(engine, pool, axes=_AXES)
        pipe.send(engine.address)
        for request in range(_ROUNDS):
            pages = _scattered(request + 1)
            with cache.expect(request) as arrival:
                pipe.send(pages)
                arrival.wait()
            pipe.recv()  # checking now would slow the sender's clock
            arrived = all(np.array_equal(pool[i][:, pages], prompt[i]) for i in range(_LAYERS))
            pool[:, :, pages] = 0
            pipe.send(arrived and not pool.view(np.uint64).max())


def _prefill(engine: pyxfer.Engine, pipe: Connection) -> int:
    pool, pages = _pool(), _scattered(0)
    pool[:, :, pages] = _prompt()
    cache = pyxfer.KVCache(engine, pool, axes=_AXES)
    peer = engine.connect(pipe.recv())
    times = []
    for request in range(_ROUNDS):
        remote_pages = pipe.recv()
        start = time.perf_counter()
        transfer = cache.send(peer, pages, remote_pages, request=request)
        transfer.wait()
        times.append(time.perf_counter() - start)
        pipe.send(None)
        if not pipe.recv():
            print(f"  check      FAILED: round {request + 1} left wrong bytes at the receiver")
            return 1
    stats, seconds = transfer.stats(), statistics.median(times)
    print(f"  moved      {stats['bytes'] / 2**20:.0f} MiB in {stats['pieces']:,} scattered pieces")
    print(f"  transport  {', '.join(stats['transports'])}")
    print(f"  time       {seconds * 1e3:.1f} ms, the median of {_ROUNDS} rounds")
    print(f"  speed      {stats['bytes'] / seconds / 1e9:.2f} GB/s")
    print("  check      every byte verified, and the other pages untouched")
    return 0


def main(args: argparse.Namespace) -> int:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with open_engine("prefill", advertise="127.0.0.1") as engine:
        print(f"A Llama-3-8B KV cache of {_TOKENS:,} tokens, from one process to another")
        decoder = context.Process(target=_decode, args=[theirs], daemon=True)
        decoder.start()
        theirs.close()
        try:
            return _prefill(engine, ours)
        except EOFError:
            raise pyxfer.PeerLostError("the receiving process ended early") from None
        finally:
            decoder.terminate()
            decoder.join()

#!/usr/bin/env python3
"""Move a model's KV cache between two processes on a GPU, and compare every byte of both pools.

The cache has the shape of Llama 3 8B's, with a bfloat16 tensor for each layer's K and V. Prefill
sends each layer while the kernel that writes it is still queued, then sends half of its heads to a
cache of another layout and page size, and decode fetches a third request. Each is a line of JSON,
whose time includes first-use costs. Any error makes the exit status 1.
"""

import argparse
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gpu_process import Process, Row, exit_with, fill, new_pool, print_rows, require_equal

import pyxfer
from yardstick import isolate

DIM = 128
PRODUCER_CYCLES = 2_000_000  # about 1 ms: a transfer that did not wait would send the old bytes


class Layout(NamedTuple):
    axes: str
    page_size: int
    heads: range


WHOLE = Layout("page token head dim", 16, range(8))
SHARD = Layout("page head token dim", 32, range(4, 8))


class Pool:
    """A paged cache. Its contents follow from a seed, so either process can make the other's."""

    def __init__(self, layout: Layout, args: argparse.Namespace) -> None:
        self.layout, self.tokens, self.count = layout, args.tokens, 2 * args.layers
        self.needed = -(-args.tokens // layout.page_size)
        sizes = {"page": 3 * self.needed, "token": layout.page_size, "head": len(layout.heads)}
        self.shape = [sizes.get(axis, DIM) for axis in layout.axes.split()]

    def contents(self, seed: int, number: int) -> torch.Tensor:
        """As integers, because a NaN equals nothing."""
        words = fill(new_pool(2 * math.prod(self.shape)), seed * self.count + number)
        return words.view(torch.int16).view(self.shape)

    def pages(self, seed: int) -> list[int]:
        return np.random.default_rng(seed).permutation(3 * self.needed)[: self.needed].tolist()

    def by_token(self, tensor: torch.Tensor, seed: int) -> tuple[torch.Tensor, Any]:
        """A view as (page, token, head, dim), and the index of the request's tokens in it."""
        axes, position = self.layout.axes.split(), torch.arange(self.tokens)
        view = tensor.permute([axes.index(axis) for axis in WHOLE.axes.split()])
        pages = torch.tensor(self.pages(seed))[position // self.layout.page_size]
        return view, (pages, position % self.layout.page_size)


class Side:
    def __init__(self, layout: Layout, transports: str | None, args: argparse.Namespace) -> None:
        self.pool, self.args = Pool(layout, args), args
        self.tensors = [self.pool.contents(0, number) for number in range(self.pool.count)]
        torch.cuda.synchronize()
        halves = [tensor.view(torch.bfloat16) for tensor in self.tensors]
        self.engine = pyxfer.Engine(transports=transports)
        layers = zip(halves[::2], halves[1::2], strict=True)
        self.cache = pyxfer.KVCache(
            self.engine, layers, axes=layout.axes, first_head=layout.heads.start
        )

    def address(self) -> str:
        return self.engine.address

    def fill(self, seed: int) -> list[int]:
        for number, tensor in enumerate(self.tensors):
            tensor.copy_(self.pool.contents(seed, number))
        torch.cuda.synchronize()
        return self.pool.pages(seed)

    def expect(self, request: int) -> None:
        self.arrival = self.cache.expect(request)

    def await_arrival(self) -> None:
        self.arrival.wait()

    def send_by_layer(self, address: str, seed: int, remote_pages: list[int]) -> Row:
        peer, pages, transfers = self.engine.connect(address), self.pool.pages(seed), []
        began = time.perf_counter()
        with torch.cuda.stream(torch.cuda.Stream()):
            for layer in range(self.args.layers):
                torch.cuda._sleep(PRODUCER_CYCLES)
                for number in 2 * layer, 2 * layer + 1:
                    self.tensors[number].copy_(self.pool.contents(seed, number))
                which = {"tokens": self.args.tokens, "layers": layer, "request": seed}
                transfers.append(self.cache.send(peer, pages, remote_pages, **which))
        return finish(transfers, began)

    def move(self, verb: str, address: str, seed: int, remote_pages: list[int]) -> Row:
        peer, began = self.engine.connect(address), time.perf_counter()
        pages = self.pool.pages(seed), remote_pages
        return finish([getattr(self.cache, verb)(peer, *pages, tokens=self.args.tokens)], began)

    def check(self, seed: int, source_seed: int | None = None) -> None:
        """All must be as it was filled, but for the request's tokens if they were sent here."""
        source, heads = Pool(WHOLE, self.args), self.pool.layout.heads
        for number, tensor in enumerate(self.tensors):
            wanted = self.pool.contents(seed, number)
            if source_seed is not None:
                sent, there = source.by_token(source.contents(source_seed, number), source_seed)
                view, here = self.pool.by_token(wanted, seed)
                view[here] = sent[there][:, heads.start : heads.stop]
            require_equal(tensor, wanted, f"{'KV'[number % 2]} of layer {number // 2}")


def finish(transfers: list[pyxfer.Transfer], began: float) -> Row:
    for transfer in transfers:
        transfer.wait()
    elapsed, stats = time.perf_counter() - began, [transfer.stats() for transfer in transfers]
    return {
        "transport": "+".join(sorted({name for one in stats for name in one["transports"]})),
        "mib": round(sum(one["bytes"] for one in stats) / 2**20, 1),
        "ms": round(elapsed * 1e3, 1),
    }


def measure(transports: str | None, args: argparse.Namespace) -> Iterator[Row]:
    def start(layout: Layout) -> Process:
        return Process(Side, layout, transports, args, env={}, timeout=args.timeout)

    with start(WHOLE) as prefill, start(WHOLE) as decode, start(SHARD) as shard:

        def checked(case: str, row: Row, sink: Process, seed: int, source_seed: int) -> Row:
            sink.call("check", seed, source_seed)
            prefill.call("check", source_seed)
            return {"case": case} | row

        pages = decode.call("fill", 1)
        decode.call("expect", 2)
        prefill.start("send_by_layer", decode.call("address"), 2, pages)
        decode.start("await_arrival")
        decode.start("check", 1, 2)  # at once: the arrival alone must make the bytes visible
        row = prefill.result()
        decode.result(), decode.result()
        yield checked("send by layer", row, decode, 1, 2)

        row = prefill.call("move", "send", shard.call("address"), 2, shard.call("fill", 3))
        yield checked("send to a shard", row, shard, 3, 2)

        decode.call("fill", 4)
        row = decode.call("move", "fetch", prefill.call("address"), 4, prefill.call("fill", 5))
        yield checked("fetch", row, decode, 4, 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=32)
    add("--tokens", type=int, default=4091, help="of the request; each pool holds three times that")
    add("--timeout", type=float, default=60, help="seconds before a process counts as hung")
    args = parser.parse_args()
    isolate()
    exit_with(print_rows({"allowed": one or "all"}, measure(one, args)) for one in (None, "tcp"))


if __name__ == "__main__":
    main()

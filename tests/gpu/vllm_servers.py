"""Processes that use the Mooncake stand-in as vLLM's workers do, with memory that can sleep."""

import importlib
import os
import sys

import numpy as np

from harness import KIB, MIB, pattern
from pyxfer.compat.mooncake import TransferEngine

SIZE = 4 * MIB
PAGES = np.arange(0, SIZE, 64 * KIB)


class Server:
    """In its node are `here.allocator`, `here.mooncake`, and `here.at`, each region's address.

    The regions are "weights" and "kv_cache", which have those tags, and "other", outside the pool.
    """

    def __init__(self, node, prepare=lambda module: None, **variables):
        def start(here):
            module = importlib.import_module("gpu.sleeping_pool")
            sys.modules["vllm.device_allocator.cumem"] = module
            prepare(module)
            os.environ.update(variables)
            here.allocator, here.mooncake = module.CuMemAllocator(), TransferEngine()
            here.at = {tag: here.allocator.allocate(SIZE, tag) for tag in ("weights", "kv_cache")}
            here.at["other"] = here.gpu.allocate(SIZE)
            assert here.mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
            assert here.mooncake.batch_register_memory(list(here.at.values()), [SIZE] * 3) == 0
            return f"127.0.0.1:{here.mooncake.get_rpc_port()}", here.at

        self.node = node
        self.session, self.at = node.call(start)

    def allocator(self, method, *arguments, **keywords):
        self.node.call(lambda here: getattr(here.allocator, method)(*arguments, **keywords))

    def fill(self, name, seed):
        self.node.call(lambda here: here.gpu.upload(here.at[name], pattern(SIZE, seed)))

    def holds(self, name, seed):
        found = self.node.call(lambda here: here.gpu.download(here.at[name], SIZE))
        return np.array_equal(found, pattern(SIZE, seed))

    def move(self, verb, name, peer, remote_name=None):
        """Read or write a whole region in pages, and return Mooncake's code."""
        session, there = peer.session, peer.at[remote_name or name]
        pieces = (self.at[name] + PAGES).tolist(), (there + PAGES).tolist(), [64 * KIB] * len(PAGES)
        method = f"batch_transfer_sync_{verb}"
        return self.node.call(lambda here: getattr(here.mooncake, method)(session, *pieces))

    def stats(self):
        return self.node.call(lambda here: here.mooncake._session.engine.stats())

    def registered(self):
        addresses = {region["address"] for region in self.stats()["regions"]}
        return {name for name, address in self.at.items() if address in addresses}


def check_cycles(prefill, decode):
    """Each sleeps and wakes in turn. Transfers fail meanwhile, and carry new bytes afterwards."""
    for seed, sleeper in enumerate([None, prefill, decode, prefill]):
        if sleeper:
            sleeper.allocator("sleep", offload_tags=("weights",))
            assert sleeper.registered() == {"other"}
            assert prefill.move("write", "kv_cache", decode) < 0
            assert decode.move("read", "kv_cache", prefill) < 0
            sleeper.allocator("wake_up", None)
        prefill.fill("kv_cache", seed)
        assert prefill.move("write", "kv_cache", decode) == 0 and decode.holds("kv_cache", seed)
        prefill.fill("kv_cache", seed + 10)
        assert decode.move("read", "kv_cache", prefill) == 0 and decode.holds("kv_cache", seed + 10)

"""KVCache's requests, shared bytes and copies within an engine, on GPU memory."""

import types

import numpy as np
import pytest

import pyxfer
from harness import KIB, SETTLE, pattern

PAGES, PAGE = 16, 4 * KIB
SIZE = PAGES * PAGE


def on_gpu(here, seed):
    here.at = here.gpu.allocate(SIZE)
    here.gpu.upload(here.at, pattern(SIZE, seed))


def make_cache(here, name="kv-cache", page=PAGE, **arguments):
    interface = {"data": (here.at, False), "shape": (SIZE // page, page), "typestr": "|u1"}
    layer = types.SimpleNamespace(__cuda_array_interface__=interface)
    cache = pyxfer.KVCache(here.engine, [layer], axes="page dim", name=name, **arguments)
    vars(here).setdefault("caches", {})[name] = cache


def pages_of(node):
    return node.call(lambda here: here.gpu.download(here.at, SIZE)).reshape(PAGES, PAGE)


def first(seed):
    return pattern(SIZE, seed).reshape(PAGES, PAGE)


@pytest.fixture
def nodes(make_node, transport):
    allowed = "cuda,shm" if transport == "cuda" else transport  # the layout is in host memory
    nodes = [make_node(transports=allowed) for _ in range(2)]
    for seed, node in enumerate(nodes):
        node.call(on_gpu, seed)
    nodes[0].connect(nodes[1].address)
    return nodes


def test_a_first_send_follows_the_stream_as_it_was_at_the_call(nodes, transport):
    def send(here):
        stream = here.gpu.stream()
        produce = here.gpu.fill_later(stream, here.at, SIZE, 7)
        cache, options = here.caches["kv-cache"], {"request": "a", "after": stream.value}
        transfer = cache.send(here.peer, [1, 2], [9, 4], **options)
        was_early = transfer.wait(SETTLE)
        produce()
        assert transfer.wait() and not was_early
        with pytest.raises(pyxfer.DeniedError):
            cache.send(here.peer, [1], [5], request="b").wait()
        return transfer.stats()["transports"]

    def expect(here):
        here.arrivals = [here.caches["kv-cache"].expect(one, pages=[4, 9]) for one in "ab"]

    for node in nodes:
        node.call(make_cache)
    nodes[1].call(expect)
    assert nodes[0].call(send) == [transport]
    assert nodes[1].call(lambda here: here.arrivals[0].wait() and not here.arrivals[1].done())
    wanted = first(1)
    wanted[[4, 9]] = 7
    np.testing.assert_array_equal(pages_of(nodes[1]), wanted)


@pytest.mark.parametrize("verb", ["send", "fetch"])
def test_a_group_outlives_another_over_the_same_bytes(nodes, transport, verb):
    def move(here, name, *pages):
        transfer = getattr(here.caches[name], verb)(here.peer, *pages)
        return transfer.wait() and transfer.stats()["transports"]

    for node in nodes:
        node.call(make_cache, "full", overlap=True)
        node.call(make_cache, "window", 2 * PAGE, overlap=True)
    assert nodes[0].call(move, "full", [0], [0]) == [transport]
    assert nodes[0].call(move, "window", [1], [1]) == [transport]
    for node in nodes:
        node.call(lambda here: here.caches["full"].close())
    assert nodes[0].call(move, "window", [3], [3]) == [transport]
    to, moved = verb == "send", [0, 2, 3, 6, 7]
    wanted = first(int(to))
    wanted[moved] = first(int(not to))[moved]
    np.testing.assert_array_equal(pages_of(nodes[to]), wanted)


@pytest.mark.parametrize("access", [None, "read"])
def test_pages_go_to_a_host_pool_and_come_back(make_node, access):
    def offload(here):
        memory, gpu, stream = (
            np.zeros((1, 64, PAGE), np.uint8),
            here.caches["gpu"],
            here.gpu.stream(),
        )
        host = pyxfer.KVCache(here.engine, memory, axes="page dim", name="host", access=access)
        produce = here.gpu.fill_later(stream, here.at, PAGE, 7)
        transfer = gpu.send(host, [0, 5], [40, 3], after=stream.value)
        was_early = transfer.wait(SETTLE)
        produce()
        assert transfer.wait() and not was_early
        gpu.fetch(host, [8, 9], [3, 40]).wait()
        (within := gpu.send(gpu, [1], [2])).wait()
        return memory[0], within.stats()["transports"]

    node = make_node()
    node.call(on_gpu, 0)
    node.call(make_cache, "gpu")
    memory, transports = node.call(offload)
    wanted = first(0)
    wanted[0] = 7
    np.testing.assert_array_equal(memory[[40, 3]], wanted[[0, 5]])
    wanted[[8, 9, 2]] = wanted[[5, 0, 1]]
    np.testing.assert_array_equal(pages_of(node), wanted)
    assert transports == ["cuda"]

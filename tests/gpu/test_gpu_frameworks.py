"""Mooncake's calls and KVCache on GPU memory."""

import os
import threading
import types

import numpy as np
import pytest

import pyxfer
from harness import KIB, pattern
from pyxfer.compat.mooncake import TransferEngine

SIZE = 64 * KIB


def start_mooncake(here, transport, seed):
    os.environ["PYXFER_TRANSPORTS"] = transport
    here.mooncake, here.at = TransferEngine(), here.gpu.allocate(SIZE)
    here.gpu.upload(here.at, pattern(SIZE, seed))
    assert here.mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
    assert here.mooncake.batch_register_memory([here.at], [SIZE]) == 0
    return f"127.0.0.1:{here.mooncake.get_rpc_port()}", here.at


def contents(here):
    return here.gpu.download(here.at, SIZE)


def test_the_on_cuda_calls_follow_their_stream_and_then_return(make_node, transport):
    initiator, target = make_node(), make_node()
    initiator.call(start_mooncake, transport, 1)
    name, there = target.call(start_mooncake, transport, 2)

    def write_sevens(here, method, *pieces):
        stream = here.gpu.stream()
        threading.Timer(0.1, here.gpu.fill_later(stream, here.at, SIZE, 7)).start()
        assert getattr(here.mooncake, method)(name, *pieces, stream_ptr=stream.value) is None

    initiator.call(lambda here: write_sevens(here, "transfer_write_on_cuda", here.at, there, 100))
    wanted = pattern(SIZE, 2)
    wanted[:100] = 7
    np.testing.assert_array_equal(target.call(contents), wanted)

    pieces = [there, there + KIB], [KIB, SIZE - KIB]
    read = "batch_transfer_read_on_cuda"
    initiator.call(lambda here: write_sevens(here, read, [here.at, here.at + KIB], *pieces))
    np.testing.assert_array_equal(initiator.call(contents), wanted)

    with pytest.raises(RuntimeError, match="0x40"):
        initiator.call(lambda here: here.mooncake.transfer_read_on_cuda(name, here.at, 64, 8))
    with pytest.raises(RuntimeError, match="0 lengths"):
        initiator.call(lambda here: here.mooncake.batch_transfer_write_on_cuda(name, [8], [8], []))


def test_a_kv_cache_changes_layout_between_gpus(make_node, transport):
    def make_cache(here, shape, axes, first_head, seed):
        here.at = here.gpu.allocate(SIZE)
        here.gpu.upload(here.at, pattern(SIZE, seed))
        interfaces = (
            {"data": (here.at + half * SIZE // 2, False), "shape": shape, "typestr": "|u1"}
            for half in range(2)
        )
        layer = [types.SimpleNamespace(__cuda_array_interface__=one) for one in interfaces]
        here.cache = pyxfer.KVCache(here.engine, [layer], axes=axes, first_head=first_head)

    allowed = "cuda,shm" if transport == "cuda" else transport  # the layout is in host memory
    source, target = make_node(transports=allowed), make_node(transports=allowed)
    source.call(make_cache, (8, 16, 4, 64), "page token head dim", 0, 1)
    target.call(make_cache, (8, 2, 32, 64), "page head token dim", 2, 2)
    source.connect(target.address)
    source.call(lambda here: here.cache.send(here.peer, [5, 1], [3], tokens=21).wait())

    sent, wanted = pattern(SIZE, 1).reshape(2, 8, 16, 4, 64), pattern(SIZE, 2)
    tokens = sent[:, [5, 1]].reshape(2, 32, 4, 64)[:, :21, 2:]
    wanted.reshape(2, 8, 2, 32, 64)[:, 3, :, :21] = tokens.swapaxes(1, 2)
    np.testing.assert_array_equal(target.call(contents), wanted)

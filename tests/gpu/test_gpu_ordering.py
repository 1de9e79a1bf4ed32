"""Streams, events, graph captures and contexts: the engine as a guest on the application's GPU."""

import ctypes
import os
import sys
import threading
import time
import types
from collections import namedtuple
from ctypes import byref, c_void_p

import numpy as np
import pytest
from gpu.gpus import has_real_gpu

import cuda_double
import pyxfer
from harness import MIB, eventually, pattern


def start_after_producer(here, follows, **options):
    """Start `here.transfer` behind a producer of sevens, which `here.release()` lets run."""
    gpu, local, remote = here.gpu, here.regions["kv"], here.peer.region("kv")
    stream = c_void_p(0) if follows == "default stream" else gpu.stream()
    here.release = gpu.fill_later(stream, local.address, local.nbytes, 7)
    after = stream.value or 0
    if follows == "event":
        event = gpu.get("cuEventCreate", 2)
        gpu.call("cuEventRecord", event, stream)
        after = types.SimpleNamespace(cuda_event=event.value)
    here.transfer = here.peer.write(local, remote, after=after, **options)
    if follows == "event":  # what happens to it from now on must not matter
        gpu.call("cuEventRecord", event, gpu.stream())
        gpu.call("cuEventDestroy_v2", event)


def test_a_transfer_follows_a_stream_or_an_event_without_blocking(make_pair, transport):
    initiator, target = make_pair(MIB)
    for follows in "stream", "default stream", "event":
        target.call(lambda h: h.gpu.upload(h.regions["kv"].address, np.zeros(MIB, np.uint8)))
        initiator.call(lambda h: h.gpu.upload(h.regions["kv"].address, pattern(MIB, 1)))
        initiator.call(start_after_producer, follows)
        assert not initiator.call(lambda here: here.transfer.wait(0.05)), follows
        assert not target.memory("kv").any()
        initiator.call(lambda here: here.release())
        initiator.finish()
        assert (target.memory("kv") == 7).all(), follows


@pytest.mark.parametrize("transports", [None, "tcp"])
@pytest.mark.parametrize("allocator", ["default", "async"])
def test_a_transfer_sees_a_synchronous_call_that_has_returned(make_pair, allocator, transports):
    initiator, target = make_pair(MIB, allocator=allocator, transports=transports)
    initiator.move("write", "kv", "kv")

    def set_and_write(here):
        local = here.regions["kv"]
        threading.Timer(0.2, here.gpu.fill_later(None, local.address, MIB, 1)).start()
        here.gpu.call("cuMemsetD8_v2", c_void_p(local.address), 7, ctypes.c_size_t(MIB))
        here.peer.write(local, here.peer.region("kv")).wait()

    initiator.call(set_and_write)
    assert (target.memory("kv") == 7).all()


def test_the_contexts_flags_are_left_alone_without_a_nic(make_pair):
    nodes = make_pair(MIB, allocator="expandable", double={})
    nodes[0].move("write", "kv", "kv")
    assert [node.count("cuCtxSetFlags") for node in nodes] == [0, 0]


def test_a_stalled_stream_delays_only_its_own_transfer_and_not_past_the_deadline(make_pair):
    initiator, target = make_pair(MIB)
    initiator.register("other", MIB, seed=9)
    initiator.call(start_after_producer, "event", timeout=0.3)
    initiator.call(lambda h: h.peer.write(h.regions["other"], h.peer.region("kv")).wait())
    with pytest.raises(pyxfer.TimedOutError):
        initiator.finish()
    initiator.call(lambda here: here.release())
    assert eventually(lambda: (initiator.memory("kv") == 7).all())
    initiator.call(lambda here: here.peer.ping().wait())
    assert np.array_equal(target.memory("kv"), pattern(MIB, 9))


def test_transfers_behind_one_stream_cost_one_poll(make_pair):
    initiator, target = make_pair(MIB, double={})
    count, least_pause = 1000, 10e-6

    def polls_a_second(here):
        gpu, local, remote = here.gpu, here.regions["kv"], here.peer.region("kv")
        stream, other = gpu.stream(), gpu.stream()
        release = gpu.fill_later(stream, local.address, count, 7)
        transfers = [
            here.peer.write(local, remote, at, at, 1, after=stream.value) for at in range(count)
        ]
        release_other = gpu.fill_later(other, local.address + count, 1, 7)
        independent = here.peer.write(local, remote, count, count, 1, after=other.value)
        release_other()
        independent.wait()
        start, before = time.monotonic(), gpu.driver.double_count(b"cuEventQuery")
        assert not transfers[0].wait(0.1)
        rate = (gpu.driver.double_count(b"cuEventQuery") - before) / (time.monotonic() - start)
        release()
        for transfer in transfers:
            transfer.wait()
        return rate

    assert initiator.call(polls_a_second) < 1 / least_pause
    assert (target.memory("kv")[: count + 1] == 7).all()
    assert initiator.count("events") == target.count("events")


def test_host_memory_follows_an_event_from_a_thread_that_has_no_context(make_node):
    initiator, target = make_node(), make_node()
    for node in initiator, target:
        node.register("kv", MIB, kind="pinned")
    initiator.connect(target.address)

    def write(here):
        gpu, local, remote = here.gpu, here.regions["kv"], here.peer.region("kv")
        stream, event = gpu.stream(), gpu.get("cuEventCreate", 2)
        release = gpu.fill_later(stream, local.address, MIB, 7)
        gpu.call("cuEventRecord", event, stream)
        gpu.call("cuCtxSetCurrent", None)
        after = types.SimpleNamespace(cuda_event=event.value)
        transfer = here.peer.write(local, remote, after=after)
        try:
            assert not transfer.wait(0.05)
        finally:
            release()
        transfer.wait()

    initiator.call(write)
    assert (target.memory("kv") == 7).all()


def test_closing_ends_a_wait_and_frees_all_that_the_engine_made(make_pair):
    initiator, _ = make_pair(MIB, double={})
    initiator.move("read", "kv", "kv")
    initiator.call(start_after_producer, "stream")

    def close(here):
        """Freeing waits for the GPU, but the transfer ends before that."""
        closing = threading.Thread(target=here.engine.close)
        closing.start()
        with pytest.raises(pyxfer.ClosedError):
            here.transfer.wait()
        here.release()
        closing.join()

    initiator.call(close)
    left = {name: initiator.count(name) for name in ("pinned", "events", "mappings", "streams")}
    assert left == {"pinned": 0, "events": 0, "mappings": 0, "streams": 1}  # the producer's


def begin_capture(here):
    """Capture a graph in global mode on another thread, until `here.end_capture()`."""
    begun, over, result = threading.Event(), threading.Event(), []

    def capture():
        here.gpu.use(0)
        here.capturing = here.gpu.stream()
        here.gpu.call("cuStreamBeginCapture_v2", here.capturing, 0)
        begun.set()
        over.wait()
        result.append(here.gpu.driver.cuStreamEndCapture(here.capturing, byref(c_void_p())))

    thread = threading.Thread(target=capture, daemon=True)
    thread.start()
    begun.wait()
    here.end_capture = lambda: over.set() or thread.join() or result[0]


@pytest.mark.parametrize(
    ("transports", "allocator"), [("cuda", "default"), ("cuda", "expandable"), ("tcp", "default")]
)
def test_another_threads_graph_capture_survives(make_node, transports, allocator):
    nodes = initiator, target = [
        make_node(transports=transports, allocator=allocator) for _ in range(2)
    ]

    def register_during_capture(here):
        address, here.stream = here.gpu.allocate(4 * MIB), here.gpu.stream()
        begin_capture(here)
        here.regions["kv"] = here.engine.register_address(address, 4 * MIB, "kv")

    for node in nodes:
        node.call(register_during_capture)
    initiator.connect(target.address)
    offsets = np.arange(0, 4 * MIB, 4096)
    for direction in "write", "read":
        stream = initiator.call(lambda here: here.stream.value)
        initiator.move(direction, "kv", "kv", offsets, offsets, 1000, after=stream)
    with pytest.raises(pyxfer.InvalidError, match="capturing"):
        initiator.move("write", "kv", "kv", after=initiator.call(lambda h: h.capturing.value))
    for node in nodes:
        node.call(lambda here: here.regions["kv"].unregister())
    assert [node.call(lambda here: here.end_capture()) for node in nodes] == [0, 0]


def test_the_callers_context_and_capture_mode_stay_as_they_were(make_pair):
    initiator, _ = make_pair(MIB, transports="shm")

    def transfer_with_no_context(here):
        address = here.gpu.allocate(MIB)
        here.gpu.call("cuCtxSetCurrent", None)
        with here.engine.register_address(address, MIB) as region:
            here.peer.read(region, here.peer.region("kv"), after=0).wait()
        mode = ctypes.c_int(0)
        here.gpu.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        return here.gpu.get("cuCtxGetCurrent").value, mode.value

    assert initiator.call(transfer_with_no_context) == (None, 0)


def test_cuda_is_neither_loaded_nor_started_for_a_process_that_has_not(make_child):
    def use_host_memory(here):
        with pyxfer.Engine() as engine:
            source, target = engine.register(pattern(MIB, 1)), engine.register(bytearray(MIB), "to")
            peer = engine.connect(engine.address)
            peer.write(source, peer.region(target.name)).wait()
            with pytest.raises(pyxfer.InvalidError, match="has not started CUDA"):
                peer.write(source, peer.region(target.name), after=0).wait()
        with open("/proc/self/maps") as maps:
            return "libcuda" in maps.read()

    child = make_child(env={} if has_real_gpu() else cuda_double.environment())
    assert not child.call(use_host_memory)
    child.call(lambda here: setattr(here, "driver", ctypes.CDLL("libcuda.so.1")))
    assert child.call(use_host_memory)
    not_initialized = 3
    assert child.call(lambda h: h.driver.cuDeviceGetCount(byref(ctypes.c_int()))) == not_initialized


def test_a_forked_child_of_a_gpu_process_can_use_host_memory(make_pair):
    initiator, target = make_pair(MIB)
    initiator.move("read", "kv", "kv")

    def fork(here, address):
        if pid := os.fork():
            return os.waitpid(pid, 0)[1]
        try:
            with pyxfer.Engine() as engine:
                peer, array = engine.connect(address), np.zeros(MIB, np.uint8)
                peer.read(engine.register(array), peer.region("kv")).wait()
            os._exit(int(not np.array_equal(array, pattern(MIB, 1))))
        finally:
            os._exit(2)

    assert initiator.call(fork, target.address) == 0
    assert initiator.move("read", "kv", "kv") == ["cuda"]


def test_a_tensor_asks_torch_for_its_stream_unless_told_not_to(make_pair):
    initiator, target = make_pair(MIB, double={})

    def write(here):
        """Just enough of torch for a tensor in the double's memory."""
        space, stream = types.SimpleNamespace, here.gpu.stream()
        address, remote = here.gpu.allocate(MIB), here.peer.region("kv")
        gpu = namedtuple("device", "type")("cuda")

        class Tensor:
            device, layout, dtype = (
                gpu,
                "torch.strided",
                "torch.uint8",
            )
            shape, is_cuda = (MIB,), True

            def __getattr__(self, method):
                return lambda: {"data_ptr": address, "element_size": 1, "stride": (1,)}.get(method)

        cuda = space(current_stream=lambda device: space(cuda_stream=stream.value))
        sys.modules["torch"] = space(Tensor=Tensor, cuda=cuda)
        region = here.engine.register(Tensor())
        release = here.gpu.fill_later(stream, address, MIB, 7)
        transfer = here.peer.write(region, remote)
        here.peer.write(region, remote, after=False).wait()
        assert not transfer.wait(0.05)
        release()
        transfer.wait()

    initiator.call(write)
    assert (target.memory("kv") == 7).all()


def test_torch_tensors_follow_the_current_stream(make_pair, allocator):
    if not has_real_gpu():
        pytest.skip("needs a real GPU")
    initiator, target = make_pair(MIB, allocator=allocator)

    def produce_and_write(here):
        import torch

        tensor = torch.zeros(MIB, dtype=torch.uint8, device="cuda")
        region, remote = here.engine.register(tensor), here.peer.region("kv")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
            tensor.fill_(7)
            here.peer.write(region, remote).wait()

    initiator.call(produce_and_write)
    assert (target.memory("kv") == 7).all()

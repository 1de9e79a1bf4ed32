"""`Weights` on GPU memory."""

import ctypes
import sys
import threading
import types

import numpy as np
import pytest
import weights_cases
from gpu.gpus import has_real_gpu

import cuda_double
import pyxfer
from harness import KIB, ROOT, SETTLE, pattern

DOUBLE = str(ROOT / "tests/gpu/torch_double")


def extend_double_to_threads(here):
    """torch keeps its modes by thread, and an update casts on a thread of its own."""
    sys.path.append(DOUBLE)
    import torch  # noqa: F401
    import torch_on_double

    def run(thread, run=threading.Thread.run):
        torch_on_double.driver()
        assert ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(context) == 0
        with torch_on_double.OnDouble():
            run(thread)

    context = ctypes.c_void_p()
    assert torch_on_double.driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    threading.Thread.run = run


@pytest.fixture
def make_torch(make_child):
    def make():
        if has_real_gpu():
            return make_child()
        path = {"PYTHONPATH": DOUBLE, "OMP_NUM_THREADS": "1"}
        child = make_child(env=cuda_double.environment() | path)
        child.call(extend_double_to_threads)
        return child

    return make


@pytest.mark.timeout(300)
def test_random_models_are_updated_and_fetched(make_torch):
    first, second = make_torch(), make_torch()
    carriers = set()
    for seed in range(102, 106):
        settings = {"transports": ["cuda,shm", "shm", "tcp"][seed % 3], "gpu_buffers": 2}
        carriers |= weights_cases.run(seed, first, second, "cuda", settings)
    assert carriers == {"cuda", "shm", "tcp"}


def test_nothing_moves_until_the_gpus_earlier_work_has_ended(make_torch):
    def update(here, side):
        import torch

        busy, gate = torch.cuda.Stream(), threading.Event()
        late = types.SimpleNamespace(synchronize=gate.wait)
        stalled = types.SimpleNamespace(record_event=lambda: late)

        def call(who, function, *arguments):
            torch.cuda.current_stream = lambda device=None: stalled if who == side else busy
            return function(*arguments)

        source, target = torch.ones(KIB, device="cuda"), torch.zeros(KIB, device="cuda")
        with pyxfer.Engine() as trainer, pyxfer.Engine() as replica:
            ours, theirs = (
                pyxfer.Weights(trainer, {"w": source}),
                pyxfer.Weights(replica, {"w": target}),
            )
            arrival = call("receiver", theirs.expect, 1)
            sending = call("sender", ours.send, [trainer.connect(replica.address)], 1)
            assert not arrival.wait(3 * SETTLE) and not target.any()
            source.fill_(7)  # the kernel that was queued
            torch.cuda.synchronize()
            gate.set()
            assert sending.wait() and arrival.wait() and (target == 7).all()

    child = make_torch()
    for side in "sender", "receiver":
        child.call(update, side)


def test_other_gpu_arrays_are_moved_and_staged_but_not_cast(make_node):
    def make(here, name, seed, shape, typestr="<f4", **more):
        here.at = here.gpu.allocate(64 * KIB)
        here.gpu.upload(here.at, pattern(64 * KIB, seed))
        interface = {"data": (here.at, False), "shape": shape, "typestr": typestr}
        state = {"w": types.SimpleNamespace(__cuda_array_interface__=interface)}
        here.weights = pyxfer.Weights(here.engine, state, name=name, **more)

    def memory(here):
        return here.gpu.download(here.at, 64 * KIB)

    source, target = make_node(), make_node()
    source.connect(target.address)
    source.call(make, "a", 1, (128, 128))
    target.call(make, "a", 2, (128, 64), shards={"w": ((0, 64), (128, 128))}, staged=True)
    target.start(lambda here: here.weights.expect(1).wait())
    source.call(lambda here: here.weights.send([here.peer], 1).wait())
    wanted = pattern(64 * KIB, 2)
    assert target.result() and np.array_equal(target.call(memory), wanted)
    assert target.call(lambda here: here.weights.commit()) == 1
    wanted[: 32 * KIB] = pattern(64 * KIB, 1).reshape(128, 512)[:, 256:].ravel()
    assert np.array_equal(target.call(memory), wanted)

    source.call(make, "b", 1, (128, 128))
    target.call(make, "b", 2, (128, 128), "<f2")
    target.start(lambda here: here.weights.expect(1).wait())
    with pytest.raises(pyxfer.InvalidError, match="only torch's tensors can be cast"):
        source.call(lambda here: here.weights.send([here.peer], 1).wait())
    with pytest.raises(pyxfer.SenderFailedError):
        target.result()
    assert np.array_equal(target.call(memory), pattern(64 * KIB, 2))

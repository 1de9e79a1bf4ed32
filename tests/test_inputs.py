"""Every kind of memory and index gives the right bytes, or a clear error."""

import array
import ctypes
import gc
import mmap
import pickle
import types
import weakref

import ml_dtypes
import numpy as np
import pytest

import pyxfer
from harness import pattern
from pyxfer import _memory, _native, _submit
from pyxfer._arrays import uint64_array
from pyxfer._native import _ERRORS, ffi, lib
from pyxfer._options import fill

NBYTES = 4096


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def ends(engine):
    """A connection to the engine itself, and the array and handle of its "remote" region."""
    theirs = np.zeros(NBYTES, np.uint8)
    engine.register(theirs, "remote")
    peer = engine.connect(engine.address)
    return peer, theirs, peer.region("remote")


def check_round_trip(engine, ends, source, contents):
    """`source` has NBYTES of memory, which `contents()` shows."""
    peer, theirs, remote = ends
    local = engine.register(source)
    assert (local.nbytes, local.memory, local.access) == (NBYTES, "host", "read-write")
    theirs[:] = pattern(NBYTES, 1)
    peer.read(local, remote).wait()
    assert bytes(contents()) == bytes(theirs)
    theirs[:] = 0
    peer.write(local, remote).wait()
    assert np.array_equal(theirs, pattern(NBYTES, 1))


class OnlyDLPack:
    def __init__(self, source):
        self.__dlpack__ = source.__dlpack__


class OldDLPack:
    def __init__(self, source):
        self.__dlpack__ = lambda stream=None: source.__dlpack__()


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(NBYTES),
        lambda: memoryview(bytearray(NBYTES + 3))[3:],
        lambda: array.array("d", bytes(NBYTES)),
        lambda: mmap.mmap(-1, NBYTES),
        lambda: (ctypes.c_int32 * (NBYTES // 4))(),
    ],
)
def test_buffers(engine, ends, make):
    source = make()
    check_round_trip(engine, ends, source, lambda: memoryview(source))


@pytest.mark.parametrize("dtype", ["u1", ">f4", "c16", "M8[s]", "i2,f2", ml_dtypes.bfloat16])
def test_numpy_arrays(engine, ends, dtype):
    source = np.zeros(3 * NBYTES, np.uint8).view(dtype).reshape(3, 1, 4, -1)[1]
    check_round_trip(engine, ends, source, source.tobytes)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, OnlyDLPack, OldDLPack])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int64", "complex64"])
def test_torch_tensors_and_dlpack(engine, ends, torch, dtype, wrap):
    raw = torch.zeros(3, NBYTES, dtype=torch.uint8)
    source = wrap(raw.view(getattr(torch, dtype)).reshape(3, 4, -1)[1])
    assert _memory.describe(source).dtype == dtype
    check_round_trip(engine, ends, source, lambda: raw[1].numpy())
    assert not raw[0].any() and not raw[2].any()


def test_dlpack_gives_the_shape_of_what_is_also_a_buffer():
    class Both(bytes):
        def __dlpack__(self):
            return np.zeros((2, 3), np.float32).__dlpack__()

    memory = _memory.describe(Both(24))
    assert (memory.shape, memory.dtype, memory.read_only) == ((2, 3), "float32", True)


def test_parameters_and_inference_tensors(engine, ends, torch):
    weights = torch.nn.Parameter(torch.zeros(NBYTES // 4))
    check_round_trip(engine, ends, weights, lambda: weights.detach().numpy())
    with torch.inference_mode():
        cache = torch.zeros(NBYTES // 4)
    check_round_trip(engine, ends, cache, cache.numpy)


def test_the_cuda_array_interface(engine, ends):
    backing = np.zeros((8, NBYTES // 16), np.float16)  # the engine tells memory by its pointer
    source = types.SimpleNamespace(__cuda_array_interface__=backing.__array_interface__)
    check_round_trip(engine, ends, source, backing.tobytes)


def test_a_raw_range(engine, ends):
    peer, theirs, remote = ends
    ours = pattern(2 * NBYTES, 1)
    local = engine.register_address(ours.ctypes.data + 5, NBYTES, "raw", owner=ours)
    peer.write(local, remote).wait()
    assert np.array_equal(theirs, ours[5 : 5 + NBYTES])
    assert (local.name, local.address) == ("raw", ours.ctypes.data + 5)
    # Such is the mapping that holds GPU memory which the driver has freed, or does not know.
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    forbidden = pages.ctypes.data + mmap.PAGESIZE
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(forbidden), mmap.PAGESIZE, 0)
    unreadable = (forbidden, 8), (forbidden - 8, 9)
    engine.register_address(forbidden - 8, 8).unregister()
    for address, nbytes in [(0, 8), (-8, 8), (4096, 0), (2**64 - 4, 8), (4096.0, 8), *unreadable]:
        with pytest.raises(pyxfer.InvalidError):
            engine.register_address(address, nbytes)


@pytest.mark.parametrize("wrap", [bytes, lambda source: source, OnlyDLPack])
def test_read_only_memory_is_never_written(engine, ends, wrap):
    peer, theirs, remote = ends
    frozen = pattern(NBYTES, 1)
    frozen.flags.writeable = False
    source = wrap(frozen)
    with pytest.raises(pyxfer.InvalidError, match="read-only"):
        engine.register(source, access="read-write")
    local = engine.register(source)
    assert local.access == "read"
    with pytest.raises(pyxfer.DeniedError):
        peer.read(local, remote)
    peer.write(local, remote).wait()
    assert np.array_equal(theirs, pattern(NBYTES, 1))


def test_what_cannot_be_registered_is_explained(engine, torch):
    square = np.zeros((4, 4), np.float32)
    for source, message in [
        (square.T, "not contiguous"),
        (square[:, :2], "not contiguous"),
        (square[0, ::-1], "not contiguous"),
        (np.broadcast_to(square[0], (4, 4)), "not contiguous"),
        (memoryview(bytearray(8))[::2], "not contiguous"),
        (OnlyDLPack(square.T), "not contiguous"),
        (OnlyDLPack(square.astype("M8[s]")), "refuses DLPack"),
        (torch.zeros(4, 4).t(), "not contiguous"),
        (torch.zeros(4).expand(4, 4), "not contiguous"),
        (torch.zeros(4, dtype=torch.complex64).conj(), "conjugate"),
        (torch.eye(4).to_sparse(), "sparse"),
        (torch.zeros(4, device="meta"), "meta"),
        (np.array([None, 1]), "Python objects"),
        (np.zeros((0, 4)), "empty"),
        (b"", "empty"),
        ([1, 2], "list holds no memory"),
        (square.ctypes.data, "register_address"),
    ]:
        with pytest.raises(pyxfer.InvalidError, match=message):
            engine.register(source)
    with pytest.raises(pyxfer.InvalidError, match="read-write, read, write, local"):
        engine.register(square, access="rw")
    assert engine.stats()["regions"] == []


def test_a_name_or_a_range_is_registered_once(engine):
    pages = np.zeros(64, np.uint8)
    with engine.register(pages[:32], "kv") as region:
        with pytest.raises(pyxfer.ExistsError, match="kv"):
            engine.register(pages[32:], "kv")
        with pytest.raises(pyxfer.OverlapError):
            engine.register(pages[31:])
    region.unregister()
    assert engine.register(pages, "kv").nbytes == 64


def test_registered_memory_is_kept_alive(engine, ends):
    peer, theirs, remote = ends
    source, growing = pattern(NBYTES, 1).copy(), bytearray(8)
    alive = weakref.ref(source)
    regions = engine.register(OnlyDLPack(source)), engine.register(growing)
    del source
    gc.collect()
    peer.write(regions[0], remote).wait()
    assert np.array_equal(theirs, pattern(NBYTES, 1))
    with pytest.raises(BufferError):
        growing.extend(bytes(NBYTES))
    for region in regions:
        region.unregister()
    assert alive() is None
    growing.extend(bytes(NBYTES))
    with pytest.raises(pyxfer.StaleError):
        peer.write(regions[0], remote)


def test_a_tensor_cannot_move_unnoticed(engine, ends, torch):
    peer, theirs, remote = ends
    tensor = torch.ones(NBYTES, dtype=torch.uint8)
    local = engine.register(tensor, "tensor")
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(100 * NBYTES)
    tensor.set_(torch.zeros(NBYTES, dtype=torch.uint8))
    with pytest.raises(pyxfer.StaleError, match="moved"):
        peer.write_grid([pyxfer.Field(local, remote, NBYTES)], [0], [0])
    assert not theirs.any()
    assert [region.name for region in peer.regions()] == ["remote"]


def test_a_tensor_on_a_gpu_that_is_not_cudas_is_refused(engine, torch):
    if _native.survey()["cuda"]["available"]:
        pytest.skip("this process has started CUDA")

    class OnAnotherGpu(torch.Tensor):
        is_cuda = True  # as torch says under ROCm

    with pytest.raises(pyxfer.DeviceError, match="ROCm"):
        engine.register(torch.ones(8).as_subclass(OnAnotherGpu))
    assert engine.stats()["regions"] == []


def test_indexes_of_any_integer_kind(engine, ends, torch):
    peer, theirs, remote = ends
    ours, wanted = pattern(NBYTES, 1), np.array([96, 0, 32, 64])
    local = engine.register(ours)
    unaligned = np.zeros(33, np.uint8)[1:].view(np.int64)
    unaligned[:] = wanted
    for offsets in [
        *(wanted.astype(dtype) for dtype in ("i1", "u2", "i4", "u4", "i8", "u8", ">i8", ">u2")),
        *(torch.tensor(wanted, dtype=dtype) for dtype in (torch.int32, torch.int64)),
        *(kind(wanted) for kind in (list, tuple)),
        np.repeat(wanted, 2)[::2],
        wanted[::-1].copy()[::-1],
        unaligned,
        wanted.tolist(),
        array.array("H", wanted),
    ]:
        theirs[:] = 0
        peer.write(local, remote, offsets, range(0, 64, 16), np.int32(16)).wait()
        assert bytes(theirs[:64]) == b"".join(bytes(ours[at : at + 16]) for at in wanted)
        assert not theirs[64:].any()


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_wide_arrays_are_not_copied(dtype):
    offsets = np.arange(8, dtype=dtype)
    assert int(ffi.cast("uintptr_t", uint64_array(offsets, "offsets"))) == offsets.ctypes.data


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        (([0, -8], [0, 8], 8), r"local_offsets\[1\] is -8"),
        (([0, 8], np.array([0, -8]), 8), r"remote_offsets\[1\] is -8"),
        (([0, 8], [0, 8], np.array([8, -1], np.int8)), r"lengths\[1\] is -1"),
        (([0, 2**64], [0, 8], 8), r"local_offsets\[1\]"),
        ((-1, 0, 8), "local_offsets is -1"),
        ((0, 0, -8), "lengths is -8"),
        (([0, 8.0], [0, 8], 8), r"local_offsets\[1\] must be an integer"),
        ((np.array([0.0, 8.0]), [0, 8], 8), "integers, not float64"),
        ((np.array([True, False]), [0, 8], 8), "integers, not bool"),
        (([0, 8], [0, 8], 8.0), "lengths must be an integer"),
        ((np.zeros((2, 1), int), [0, 8], 8), "one dimension"),
        ((bytes(2), [0, 8], 8), "raw bytes"),
        ((bytearray(2), [0, 8], 8), "raw bytes"),
        ((memoryview(bytes(2)), [0, 8], 8), "raw bytes"),
        (([True, False], [0, 8], 8), "integers, not bool"),
        ((np.ma.array([0, 8], mask=[0, 1]), [0, 8], 8), "masked"),
        (({0, 8}, [0, 8], 8), "one dimension"),
        ((0, [0, 8], 8), "local_offsets must be a list"),
        ((0, 0, [8, 8]), "lengths must be an integer"),
        (([0, 8], [0], 8), "2 entries, but remote_offsets has 1"),
        (([0, 8], [0, 8], [8]), "2 entries, but lengths has 1"),
        (([0, 8], [0, 8]), "give all of"),
        ((), "64 bytes and the remote one 4096"),
    ],
)
def test_bad_pieces_are_explained(engine, ends, pieces, message):
    peer, theirs, remote = ends
    with pytest.raises(pyxfer.InvalidError, match=message):
        peer.write(engine.register(pattern(64, 1)), remote, *pieces)
    assert not theirs.any()


def test_bad_arguments_are_explained(engine, ends, make_engine):
    peer, _, remote = ends
    local = engine.register(bytearray(NBYTES))
    for options, message in [
        ({"timeout": 0}, "positive"),
        ({"timeout": float("nan")}, "positive"),
        ({"timeout": "1"}, "must be a number"),
        ({"timeuot": 1}, "no option 'timeuot'; there are: timeout"),
        ({"notify": "text"}, "must be bytes"),
        ({"request": -1}, "request is -1"),
        ({"request": b"id"}, "request must be an integer or a str"),
        ({"request": ""}, "text id is empty"),
        ({"request": "a\0b"}, "NUL"),
        ({"request": "é" * 128}, "at most 255 bytes"),
        ({"more": True}, "needs a request"),
        ({"after": True}, "CUDA stream"),
    ]:
        with pytest.raises(pyxfer.InvalidError, match=message):
            peer.write(local, remote, **options)
    with pytest.raises(TypeError, match="not RemoteRegion and Region"):
        peer.read(remote, local)
    with pytest.raises(pyxfer.InvalidError, match="local_stride is -8"):
        peer.write_grid([pyxfer.Field(local, remote, 8, local_stride=-8)], [0], [0])
    with pytest.raises(pyxfer.InvalidError, match="remote_indexes has 2"):
        peer.write_grid([pyxfer.Field(local, remote, 8)], [0], [0, 1])
    for fields in (pyxfer.Field(local, remote, 8), [(local, remote, 8)]):
        with pytest.raises(pyxfer.InvalidTypeError, match="list of pyxfer"):
            peer.write_grid(fields, [0], [0])
    with pytest.raises(pyxfer.StaleError):
        peer.write(make_engine().register(bytearray(NBYTES)), remote)
    with pytest.raises(pyxfer.InvalidError):
        engine.expect(1, senders=0)
    assert peer.write(local, remote, timeout=float("inf")).wait(float("inf"))


def test_streams_and_events(torch, monkeypatch):
    def ordering(gpus=(), **options):
        fill(c_options := ffi.new("pyxfer_transfer_options *"), gpus, **options)
        return c_options.flags, c_options.after

    stub, on_gpu = types.SimpleNamespace, {3}
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stub(cuda_stream=device * 10))
    assert ordering(on_gpu) == (lib.PYXFER_AFTER_STREAM, 30)
    assert ordering(on_gpu, after=False) == ordering() == (0, 0)
    assert ordering(on_gpu, after=0) == (lib.PYXFER_AFTER_STREAM, 0)
    assert ordering(after=stub(__cuda_stream__=lambda: (0, 5))) == (lib.PYXFER_AFTER_STREAM, 5)
    assert ordering(on_gpu, after=stub(cuda_event=6)) == (lib.PYXFER_AFTER_EVENT, 6)
    assert ordering(after=stub(cuda_event=0)) == ordering({3, 4}, after=False) == (0, 0)
    with pytest.raises(pyxfer.InvalidError, match="several GPUs"):
        ordering({3, 4})


def test_each_status_has_its_own_exception():
    statuses = set(ffi.typeof("pyxfer_status").elements) - {lib.PYXFER_OK, lib.PYXFER_PENDING}
    assert set(_ERRORS) == statuses and len(set(_ERRORS.values())) == len(statuses)
    for kind in _ERRORS.values():
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert isinstance(copy, pyxfer.Error) and str(copy) == "why"
        assert getattr(pyxfer, kind.__name__) is kind and kind.__module__ == "pyxfer"
    assert issubclass(pyxfer.TimedOutError, TimeoutError)
    assert issubclass(pyxfer.OutOfRangeError, ValueError)
    for kind in (pyxfer.RefusedError, pyxfer.UnauthenticatedError, pyxfer.PeerLostError):
        assert issubclass(kind, ConnectionError)


def test_words_and_addresses_as_they_are_typed(engine):
    assert engine.register(bytearray(1), access=" Read").access == "read"
    assert engine.connect(f" {engine.address}\r\n").address == engine.address
    with pytest.raises(pyxfer.InvalidError, match="one of read-write"):
        engine.register(bytearray(1), access=["read"])


def test_memory_that_is_mapped_read_only_is_never_written(engine, ends):
    peer, theirs, remote = ends
    pages = np.frombuffer(mmap.mmap(-1, NBYTES), np.uint8)
    pages[:] = 7
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(pages.ctypes.data), NBYTES, mmap.PROT_READ
    )
    with pytest.raises(pyxfer.DeniedError, match="read-only"):
        engine.register_address(pages.ctypes.data, NBYTES, access="write")
    for access in (None, "read", "local"):
        with engine.register_address(pages.ctypes.data, NBYTES, access=access) as local:
            assert local.access == (access or "read")
            assert peer.write(local, remote).wait() and (theirs == 7).all()
            with pytest.raises(pyxfer.DeniedError):
                peer.read(local, remote)


def test_the_c_calls_refuse_what_they_would_misread(engine):
    arrival, key = engine.expect(1), ffi.new("pyxfer_region *")
    assert lib.pyxfer_wait(arrival._handle, float("nan")) == lib.PYXFER_INVALID
    directions, memory = lib.PYXFER_READ | lib.PYXFER_WRITE, ffi.new("char[8]")
    status = lib.pyxfer_register(engine._handle, memory, 8, ffi.NULL, directions, key)
    assert status == lib.PYXFER_INVALID


def test_an_unknown_flag_is_refused(engine, target):
    peer = engine.connect(target.address)
    submitter = _submit.Submitter(engine, peer._connection, 1 << 16)
    with pytest.raises(pyxfer.InvalidError, match="does not know"):
        submitter.submit(_submit.WRITE, _submit.EMPTY)

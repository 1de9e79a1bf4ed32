"""Child processes that use a GPU: the real one if there is one, and otherwise the driver double."""

import ctypes
import functools
import subprocess
import sys
from ctypes import byref, c_size_t, c_void_p

import numpy as np

import cuda_double
from harness import KIB, MIB, Node, pattern

TORCH_ALLOCATORS = {
    "default": "expandable_segments:False",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
MARGIN = 4 * KIB  # of other bytes around each region in its allocation
MARGIN_BYTE = 0xA5
CHUNK = 2 * MIB
HARSH = ["slow", "exclusive", "sticky"]  # all the double's habits


@functools.cache
def has_real_gpu():
    """Whether a real driver has a GPU, and there is a torch whose allocators can be tried on it."""
    probe = (
        "import ctypes; driver = ctypes.CDLL('libcuda.so.1')\n"
        "assert driver.cuInit(0) == 0 and not hasattr(driver, 'double_count')\n"
        "import torch; assert torch.cuda.is_available()"
    )
    return not subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode


class Gpu:
    """What an application does with its GPU. This lives in the child, as `here.gpu`."""

    def __init__(self, real):
        self.real = real
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.kept = []
        self.call("cuInit", 0)

    def call(self, name, *arguments):
        result = getattr(self.driver, name)(*arguments)
        assert result == 0, f"{name} gave {result}"

    def get(self, name, *arguments):
        """Call a function whose first argument is its result."""
        out = c_void_p()
        self.call(name, byref(out), *arguments)
        return out

    def use(self, ordinal):
        self.ordinal = ordinal
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", ordinal))

    def allocate(self, nbytes):
        if not self.real:
            return self.get("cuMemAlloc_v2", c_size_t(nbytes)).value
        import torch

        self.kept.append(torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{self.ordinal}"))
        torch.cuda.synchronize()
        return self.kept[-1].data_ptr()

    def upload(self, address, array):
        self.call("cuMemcpyHtoD_v2", c_void_p(address), array.ctypes, c_size_t(array.nbytes))
        self.call("cuStreamSynchronize", None)

    def download(self, address, nbytes):
        array = np.empty(nbytes, np.uint8)
        self.call("cuMemcpyDtoH_v2", array.ctypes, c_void_p(address), c_size_t(nbytes))
        return array

    def stream(self):
        return self.get("cuStreamCreateWithPriority", 1, 0)

    def fill_later(self, stream, address, nbytes, byte):
        """Queue a producer that does not run until the function that this returns is called."""
        libc, gate = ctypes.CDLL(None), (ctypes.c_long * 8)()
        self.kept.append(gate)
        libc.sem_init(gate, 0, 0)
        self.call("cuLaunchHostFunc", stream, libc.sem_wait, gate)
        self.call("cuMemsetD8Async", c_void_p(address), byte, c_size_t(nbytes), stream)
        return lambda: libc.sem_post(gate)


class Pool:
    """Addresses whose pages come and go, as those of vLLM's allocator do in its sleep mode."""

    def __init__(self, gpu, chunks):
        self.gpu, self.nbytes = gpu, chunks * CHUNK
        self.address = gpu.get(
            "cuMemAddressReserve", c_size_t(self.nbytes), *[c_size_t(0)] * 3
        ).value

    def _each(self, chunks):
        chunks = range(self.nbytes // CHUNK) if chunks is None else chunks
        return [(c_void_p(self.address + chunk * CHUNK), c_size_t(CHUNK)) for chunk in chunks]

    def wake(self, byte, chunks=None):
        """Map new pages, and fill them."""
        pinned = descriptor = device = 1
        capable_of_rdma, read_and_write = 1 << 8, 3
        words = [pinned, descriptor, device, self.gpu.ordinal, 0, 0, capable_of_rdma, 0]
        access = (ctypes.c_int * 3)(device, self.gpu.ordinal, read_and_write)
        for start, size in self._each(chunks):
            handle = self.gpu.get("cuMemCreate", size, (ctypes.c_int * 8)(*words), c_size_t(0))
            self.gpu.call("cuMemMap", start, size, c_size_t(0), handle, c_size_t(0))
            self.gpu.call("cuMemRelease", handle)
            self.gpu.call("cuMemSetAccess", start, size, access, c_size_t(1))
            self.gpu.upload(start.value, np.full(CHUNK, byte, np.uint8))

    def sleep(self, chunks=None):
        for start, size in self._each(chunks):
            self.gpu.call("cuMemUnmap", start, size)

    def bytes_in(self, chunk):
        """The different values that a chunk holds."""
        return set(np.unique(self.gpu.download(self.address + chunk * CHUNK, CHUNK)).tolist())


class GpuNode(Node):
    """A node whose regions are on a GPU unless they are said to be "host" or "pinned".

    `double` holds arguments of `cuda_double.environment`, and asks for the double even if there is
    a real GPU. `habits` are the double's, if it is used. The process starts CUDA after its
    engine, as servers often do.
    """

    def __init__(
        self, name=None, *, allocator="default", double=None, gpu=0, env=(), habits=(), **settings
    ):
        real = double is None and has_real_gpu()
        self.runs_on = "GPU" if real else "double", allocator
        if real:
            base = {"PYTORCH_CUDA_ALLOC_CONF": TORCH_ALLOCATORS[allocator]}
        else:
            base = cuda_double.environment(allocator=allocator, habits=habits, **double or {})
        super().__init__(name, env=base | dict(env), **settings)

        def start(here):
            here.gpu = Gpu(real)
            here.gpu.use(gpu)

        self.call(start)

    def register(self, name, nbytes, *, seed=None, kind="gpu", access=None):
        def register(here):
            array = np.full(nbytes + 2 * MARGIN, MARGIN_BYTE, np.uint8)
            array[MARGIN:-MARGIN] = 0 if seed is None else pattern(nbytes, seed)
            if kind == "gpu":
                start = here.gpu.allocate(array.nbytes)
                here.gpu.upload(start, array)
            elif kind == "pinned":
                start = here.gpu.get("cuMemHostAlloc", c_size_t(array.nbytes), 0).value
                ctypes.memmove(start, array.ctypes, array.nbytes)
            else:
                start = array.ctypes.data
                here.arrays[name] = array
            here.regions[name] = here.engine.register_address(
                start + MARGIN, nbytes, name, access=access
            )
            return start

        self._spans[name] = self.call(register), nbytes + 2 * MARGIN, kind

    def register_pool(self, chunks, byte):
        """Register `here.pool` as "kv"."""

        def register(here):
            here.pool = pool = Pool(here.gpu, chunks)
            pool.wake(byte)
            here.regions["kv"] = here.engine.register_address(pool.address, pool.nbytes, "kv")

        self.call(register)

    def memory(self, name):
        """A copy of a region. The bytes around it must be intact."""
        start, size, kind = self._spans[name]
        if kind == "gpu":
            array = self.call(lambda here: here.gpu.download(start, size))
        else:
            array = self.peek(start, size)
        assert (array[:MARGIN] == MARGIN_BYTE).all() and (array[-MARGIN:] == MARGIN_BYTE).all()
        return array[MARGIN:-MARGIN]

    def start_move(self, direction, local, remote, *pieces, **options):
        """Start `here.transfer`, a "read" or a "write" between two named regions."""

        def start(here):
            ends = here.regions[local], here.peer.region(remote)
            here.transfer = getattr(here.peer, direction)(*ends, *pieces, **options)

        self.call(start)

    def finish(self):
        """Wait for `here.transfer`, and return the transports that carried it."""
        return self.call(lambda here: here.transfer.wait() and here.transfer.stats()["transports"])

    def move(self, *arguments, **options):
        self.start_move(*arguments, **options)
        return self.finish()

    def route(self, name):
        (region,) = (region for region in self.stats()["regions"] if region["name"] == name)
        return region["routes"]

    def count(self, name):
        """See double_count()."""
        return self.call(lambda here: here.gpu.driver.double_count(name.encode()))

    def delay(self, what, seconds):
        """See double_delay()."""
        microseconds = int(seconds * 1e6)
        self.call(lambda here: here.gpu.driver.double_delay(what.encode(), microseconds))

    def counting(self, *names):
        """Return a function that gives how much these counts have grown since now."""
        before = [self.count(name) for name in names]
        return lambda: [self.count(name) - old for name, old in zip(names, before, strict=True)]

    def fail(self, name, result):
        """See double_fail()."""
        self.call(lambda here: here.gpu.driver.double_fail(name.encode(), result))


def scatter(seed, lengths, nbytes):
    """Offsets for pieces of these lengths, in random order, at any alignment and not touching."""
    rng, lengths = np.random.default_rng(seed), np.asarray(lengths)
    order = rng.permutation(len(lengths))
    gaps = rng.integers(1, (nbytes - lengths.sum()) // len(lengths) + 1, len(lengths))
    offsets = np.empty(len(lengths), np.int64)
    offsets[order] = np.cumsum(lengths[order] + gaps) - lengths[order]
    return offsets


def copied(destination, source, to, start, lengths):
    """What `destination` should hold after the pieces have come from `source`."""
    result = destination.copy()
    for t, s, length in np.broadcast(to, start, lengths):
        result[t : t + length] = source[s : s + length]
    return result


def check_move(initiator, target, direction, lengths, *, offsets=None, seed=0):
    """Move pieces between the regions "kv", check every byte of both, and give the transports."""
    ours, theirs = initiator.memory("kv"), target.memory("kv")
    here, there = offsets or (scatter(np.append(seed, end), lengths, len(ours)) for end in (0, 1))
    transports = initiator.move(direction, "kv", "kv", here, there, lengths)
    if direction == "write":
        theirs = copied(theirs, ours, there, here, lengths)
    else:
        ours = copied(ours, theirs, here, there, lengths)
    assert np.array_equal(initiator.memory("kv"), ours)
    assert np.array_equal(target.memory("kv"), theirs)
    return transports

"""A module shaped like vLLM's `device_allocator.cumem`, on the driver's own calls.

It is imported in a `GpuNode`, which has made a context current.
"""

import ctypes
import dataclasses
import types
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

driver = ctypes.CDLL("libcuda.so.1")
PINNED = ON_DEVICE = DESCRIPTOR = 1
READ_WRITE = 3


def call(name, *arguments):
    if result := getattr(driver, name)(*arguments):
        raise RuntimeError(f"{name} gave {result}")


libcudart = types.SimpleNamespace(cudaDeviceSynchronize=lambda: call("cuCtxSynchronize"))


def create_and_map(handle):
    device, size, address, pages = handle
    properties = (c_int * 8)(PINNED, DESCRIPTOR, ON_DEVICE, device)
    access, span = (c_int * 3)(ON_DEVICE, device, READ_WRITE), (c_uint64(address), c_size_t(size))
    call("cuMemCreate", byref(pages), c_size_t(size), properties, c_uint64(0))
    call("cuMemMap", *span, c_size_t(0), pages, c_uint64(0))
    call("cuMemSetAccess", *span, access, c_size_t(1))


def unmap_and_release(handle):
    _, size, address, pages = handle
    call("cuMemUnmap", c_uint64(address), c_size_t(size))
    call("cuMemRelease", pages)


@dataclasses.dataclass
class Allocation:
    handle: tuple
    tag: str
    saved: object = None
    is_asleep: bool = False


class CuMemAllocator:
    def __init__(self):
        self.pointer_to_data = {}
        self.before_copy = lambda tag: None  # for tests, as contents are saved or restored

    def allocate(self, size, tag):
        start, zero = c_void_p(), c_uint64(0)
        call("cuMemAddressReserve", byref(start), c_size_t(size), zero, zero, zero)
        self.pointer_to_data[start.value] = Allocation((0, size, start.value, c_uint64()), tag)
        create_and_map(self.pointer_to_data[start.value].handle)
        return start.value

    def sleep(self, offload_tags=()):
        for address, data in self.pointer_to_data.items():
            if data.tag in offload_tags and not data.is_asleep:
                self.before_copy(data.tag)
                data.saved = ctypes.create_string_buffer(size := data.handle[1])
                call("cuMemcpyDtoH_v2", data.saved, c_uint64(address), c_size_t(size))
            self._release(data)

    def discard(self, tags):
        for data in self.pointer_to_data.values():
            if data.tag in tags:
                self._release(data)

    def _release(self, data):
        if not data.is_asleep:
            unmap_and_release(data.handle)
            data.is_asleep = True

    def wake_up(self, tags=None):
        for address, data in self.pointer_to_data.items():
            if data.is_asleep and (tags is None or data.tag in tags):
                create_and_map(data.handle)
                data.is_asleep, saved, data.saved = False, data.saved, None
                if saved is not None:
                    self.before_copy(data.tag)
                    call("cuMemcpyHtoD_v2", c_uint64(address), saved, c_size_t(len(saved)))

"""GPU memory straight from the CUDA driver, so that the commands need no framework."""

import ctypes
import functools
from typing import Any


class GpuError(OSError):
    pass


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise GpuError("there is no CUDA driver (libcuda.so.1) here") from None


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise GpuError(f"{function} failed with {(name.value or b'error').decode()} ({status})")


def count() -> int:
    """Start CUDA, which the library never does itself, and count the GPUs."""
    _call("cuInit", 0)
    found = ctypes.c_int()
    _call("cuDeviceGetCount", ctypes.byref(found))
    return found.value


class Buffer:
    """Bytes on a GPU, for the rest of the process's life."""

    def __init__(self, ordinal: int, length: int) -> None:
        if ordinal >= (gpus := count()):
            raise GpuError(f"there is no cuda:{ordinal}; this process sees {gpus} GPUs")
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._address = ctypes.c_uint64()
        _call("cuDeviceGet", ctypes.byref(device), ordinal)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        _call("cuCtxSetCurrent", context)
        _call("cuMemAlloc_v2", ctypes.byref(self._address), ctypes.c_size_t(length))
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (length,),
            "typestr": "|u1",
            "data": (self._address.value, False),
        }

    def upload(self, source: int, length: int) -> None:
        _call("cuMemcpyHtoD_v2", self._address, ctypes.c_void_p(source), ctypes.c_size_t(length))
        _call("cuCtxSynchronize")  # a copy from pageable memory may return before it is done

    def download(self, target: int, length: int) -> None:
        _call("cuMemcpyDtoH_v2", ctypes.c_void_p(target), self._address, ctypes.c_size_t(length))

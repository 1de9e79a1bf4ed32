"""Lets a program that is written for torch on a GPU run, unchanged, on the driver double.

A tensor that is made on "cuda", or moved there, lies in the double's device memory and gives pyxfer
its device address. torch computes on the CPU, at once, through the double's alias of that memory.
So this tries a program's logic and its calls to pyxfer, but not its use of streams.
"""

import contextlib
import ctypes
import functools
import types
import weakref

import torch
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 0)
addresses = {}  # of each allocation on the device, by its alias
capture = None  # the calls of the graph that is being captured


@functools.cache
def driver():
    library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    library.double_backing.restype = ctypes.c_void_p
    assert library.cuInit(0) == library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert library.cuCtxSetCurrent(context) == 0
    return library


def to_device(tensor):
    address, size = ctypes.c_void_p(), ctypes.c_size_t(max(tensor.nbytes, 1))
    assert driver().cuMemAlloc_v2(ctypes.byref(address), size) == 0
    alias = driver().double_backing(address, size)
    memory, addresses[alias] = (ctypes.c_char * size.value).from_address(alias), address.value
    weakref.finalize(memory, lambda: (addresses.pop(alias), driver().cuMemFree_v2(address)))
    flat = torch.frombuffer(memory, dtype=torch.uint8)[: tensor.nbytes]
    return flat.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def is_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class OnDouble(TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.Tensor.data_ptr, *PROPERTIES):
            alias = args[0].untyped_storage().data_ptr()
            if alias in addresses:
                return PROPERTIES.get(function) or function(*args) - alias + addresses[alias]
        moved = function is torch.Tensor.to and any(map(is_gpu, args))
        if moved or is_gpu(kwargs.get("device")):
            args = ["cpu" if is_gpu(value) else value for value in args]
            kwargs = {key: "cpu" if is_gpu(value) else value for key, value in kwargs.items()}
            return to_device(function(*args, **kwargs))
        if capture is not None:
            capture.append(functools.partial(function, *args, **kwargs))
        return function(*args, **kwargs)


class Stream:
    cuda_stream = 0

    def record_event(self):
        return types.SimpleNamespace(synchronize=lambda: None)


class Graph(list):
    def replay(self):
        for call in self:
            call()


@contextlib.contextmanager
def capturing(graph):
    global capture
    capture = graph
    yield
    capture = None


PROPERTIES = {torch.Tensor.device.__get__: GPU, torch.Tensor.is_cuda.__get__: True}
OnDouble().__enter__()
vars(torch.cuda).update(
    CUDAGraph=Graph,
    Stream=Stream,
    _sleep=lambda cycles: None,
    current_stream=lambda device=None: Stream(),
    graph=capturing,
    is_available=lambda: True,
    is_current_stream_capturing=lambda: capture is not None,
    set_device=lambda device: None,
    stream=contextlib.nullcontext,
    synchronize=lambda device=None: None,
)

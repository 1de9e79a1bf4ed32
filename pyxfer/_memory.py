"""Finds the memory behind an array, a tensor or a buffer."""

import sys
from typing import Any

from pyxfer._errors import InvalidError, InvalidTypeError
from pyxfer._native import ffi
from pyxfer._view import Memory, packed_strides


def is_instance(source: object, module: str, kind: str) -> bool:
    """Imports nothing: whoever holds such an object has imported its module."""
    return isinstance(source, getattr(sys.modules.get(module), kind, ()))


def is_tensor(source: object) -> bool:
    return is_instance(source, "torch", "Tensor")


def describe(source: Any) -> Memory:
    """Describe a torch tensor, a NumPy or CUDA array, a buffer or a DLPack producer."""
    if is_tensor(source):
        return _of_tensor(source)
    if is_instance(source, "numpy", "ndarray"):
        return _of_array(source, source.__array_interface__, source.dtype)
    if interface := getattr(source, "__cuda_array_interface__", None):
        import numpy

        return _of_array(source, interface, numpy.dtype(interface["typestr"]))
    try:
        view = memoryview(source)
    except (TypeError, ValueError, BufferError):
        view = None
    if hasattr(source, "__dlpack__"):
        from pyxfer._dlpack import describe_dlpack

        memory = describe_dlpack(source)
        # Before 1.0, DLPack had no way to say that memory is read-only.
        return memory._replace(read_only=True) if view is not None and view.readonly else memory
    if view is None:
        raise InvalidTypeError(
            f"a {type(source).__name__} holds no memory to register: pass a NumPy array, a "
            "torch tensor, a DLPack object or a buffer, or use register_address()"
        )
    return _of_buffer(view)


def _of_tensor(tensor: Any) -> Memory:
    if tensor.device.type not in ("cpu", "cuda"):
        raise InvalidError(f"the tensor is on {tensor.device}, but must be on the CPU or CUDA")
    if str(tensor.layout) != "torch.strided" or tensor.is_conj() or tensor.is_neg():
        raise InvalidError(
            "the tensor's memory does not hold its values: it is sparse, or a conjugate or "
            "negative view"
        )
    itemsize = tensor.element_size()
    strides = tuple(stride * itemsize for stride in tensor.stride())
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Memory(tensor.data_ptr(), tuple(tensor.shape), strides, itemsize, dtype, False, tensor)


def hold_storage(tensor: Any) -> Any:
    """Keep a tensor's present memory allocated while the result is held, as far as torch allows."""
    storage = tensor.untyped_storage()
    if not tensor.is_cuda:
        # Resizing would free memory that peers still write to. After numpy(), torch refuses it.
        torch = sys.modules["torch"]
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return storage


def _of_array(array: Any, interface: dict[str, Any], dtype: Any) -> Memory:
    if dtype.hasobject:
        raise InvalidTypeError("the array holds Python objects, which mean nothing to a peer")
    address, read_only = interface["data"]
    shape = tuple(interface["shape"])
    strides = tuple(interface.get("strides") or packed_strides(shape, dtype.itemsize))
    return Memory(address, shape, strides, dtype.itemsize, str(dtype), bool(read_only), array)


def _of_buffer(view: memoryview) -> Memory:
    if view.format.endswith("O"):
        raise InvalidTypeError("the buffer holds Python objects, which mean nothing to a peer")
    if not view.c_contiguous:
        raise InvalidError("the buffer is not contiguous: register the memory that it is a view of")
    address = int(ffi.cast("uintptr_t", ffi.from_buffer(view)))
    return Memory(address, (view.nbytes,), (1,), 1, "uint8", view.readonly, view)

"""A strided view of memory, whatever object it came from."""

import math
from typing import Any, NamedTuple


class Memory(NamedTuple):
    """A strided view of memory, which stays allocated while `owner` is held."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    dtype: str  # as NumPy and torch spell it, such as "bfloat16"
    read_only: bool
    owner: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def contiguous(self) -> bool:
        packed = packed_strides(self.shape, self.itemsize)
        axes = zip(self.shape, self.strides, packed, strict=True)
        return all(stride == wanted for size, stride, wanted in axes if size > 1)


def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

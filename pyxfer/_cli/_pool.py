"""Memory to transfer, and a way to check it that two hosts can share."""

import zlib

import numpy as np
from numpy.typing import NDArray

from pyxfer._cli import _gpu

Digests = NDArray[np.uint64]

_ODD = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 1 << 16  # words made at a time


def _noise(start: int, stop: int) -> NDArray[np.uint64]:
    """Words that all differ, and are the same on every host."""
    words = np.arange(start + 1, stop + 1, dtype=np.uint64)
    words *= _ODD
    words ^= words >> np.uint64(29)
    return words


class Pool:
    """`memory` is "host" or "cuda:N". Each method works on the first `span` bytes."""

    def __init__(self, memory: str, length: int) -> None:
        self._words = np.zeros(-(-length // 8), np.uint64)  # for a GPU, a copy on the host
        self._bytes = self._words.view(np.uint8)[:length]
        self._gpu = None if memory == "host" else _gpu.Buffer(int(memory[5:]), length)
        self.buffer = self._gpu or self._bytes

    def fill(self, span: int) -> None:
        words = -(-span // 8)
        for start in range(0, words, _BLOCK):
            stop = min(start + _BLOCK, words)
            self._words[start:stop] = _noise(start, stop)
        self._upload(span)

    def clear(self, span: int) -> None:
        self._bytes[:span] = 0
        self._upload(span)

    def digests(self, span: int, size: int) -> Digests:
        """A weighted sum for each slot of `size` bytes. Any one wrong word changes it, and a
        cleared slot gives 0. So the sums of a destination can be foretold from the source's."""
        if self._gpu:
            self._gpu.download(self._bytes.ctypes.data, span)
        width = min(size & -size, 8)
        slots = self._bytes[:span].view(f"u{width}").reshape(-1, size // width)
        sums: Digests = np.einsum("ij,j->i", slots, _noise(0, size // width) | np.uint64(1))
        return sums

    def checksum(self, span: int, size: int) -> int:
        return checksum(self.digests(span, size))

    def _upload(self, span: int) -> None:
        if self._gpu:
            self._gpu.upload(self._bytes.ctypes.data, span)


def checksum(digests: Digests) -> int:
    return zlib.crc32(digests.data)

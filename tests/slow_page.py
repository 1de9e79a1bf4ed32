"""A page that takes as long to fault in as a test likes, as if it were swapped out.

A thread that copies to it stops in the middle of that copy. See userfaultfd(2).
"""

import ctypes
import fcntl
import mmap
import os
import select
import struct

import numpy as np
import pytest

from harness import PATIENCE

USERFAULTFD = {"x86_64": 323, "aarch64": 282}[os.uname().machine]
USER_MODE_ONLY = 1  # needs no privilege. So keep transfers small, or the kernel would do the copy
API, REGISTER, MODE_MISSING = 0xC018AA3F, 0xC020AA00, 1


class SlowPage:
    """`array` is ordinary memory until `arm`, which also clears it."""

    def __init__(self):
        flags = os.O_CLOEXEC | os.O_NONBLOCK | USER_MODE_ONLY
        fd = ctypes.CDLL(None, use_errno=True).syscall(USERFAULTFD, flags)
        if fd < 0:
            pytest.skip(f"userfaultfd is refused here: {os.strerror(ctypes.get_errno())}")
        self._faults = os.fdopen(fd, "rb", buffering=0)
        fcntl.ioctl(fd, API, struct.pack("3Q", 0xAA, 0, 0))
        self._mapping = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self.array = np.frombuffer(self._mapping, np.uint8)

    def arm(self):
        self._mapping.madvise(mmap.MADV_DONTNEED)
        span = self.array.ctypes.data, mmap.PAGESIZE
        fcntl.ioctl(self._faults, REGISTER, struct.pack("4Q", *span, MODE_MISSING, 0))

    def wait_for_a_copy(self):
        assert select.select([self._faults], [], [], PATIENCE)[0], "nothing touched the page"

    def release(self):
        self._faults.close()

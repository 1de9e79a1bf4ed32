"""Host memory for NIXL's examples."""

import ctypes

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def malloc_passthru(size: int) -> int:
    return int(_libc.malloc(ctypes.c_size_t(size)) or 0)


def free_passthru(address: int) -> None:
    _libc.free(ctypes.c_void_p(address))

"""What callers take from `nixl._bindings`."""
# ruff: noqa: F401

from pyxfer.compat.nixl._backends import nixlAgent
from pyxfer.compat.nixl._errors import *  # noqa: F403
from pyxfer.compat.nixl._lists import nixlRegDList, nixlXferDList
from pyxfer.compat.nixl._types import (
    BLK_SEG,
    DEFAULT_COMM_PORT,
    DRAM_SEG,
    FILE_SEG,
    OBJ_SEG,
    VRAM_SEG,
    nixl_mem_t,
    nixl_thread_sync_t,
    nixlAgentConfig,
    nixlXferTelemetry,
)

NIXL_INIT_AGENT = ""
HAVE_UCX_GPU_DEVICE_API = False
NIXL_THREAD_SYNC_NONE, NIXL_THREAD_SYNC_STRICT, NIXL_THREAD_SYNC_RW = nixl_thread_sync_t
NIXL_THREAD_SYNC_DEFAULT = NIXL_THREAD_SYNC_NONE

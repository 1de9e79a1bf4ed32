"""A replacement for `nixl._api`, with its classes, arguments and exceptions.

`nixlBind` stands for `nixl._bindings`. Both ends must run pyxfer.
"""

from pyxfer.compat.nixl import _bindings as nixlBind
from pyxfer.compat.nixl._agent import nixl_agent
from pyxfer.compat.nixl._handles import nixl_prepped_dlist_handle, nixl_xfer_handle
from pyxfer.compat.nixl._types import DEFAULT_COMM_PORT, nixl_agent_config, nixl_thread_sync_t

nixl_backend_handle = int

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

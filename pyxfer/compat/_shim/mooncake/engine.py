"""`mooncake.engine` as programs under `pyxfer run` find it."""

import functools
import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

importlib.import_module("_pyxfer_as_run")

from pyxfer.compat.mooncake import *  # noqa: E402, F403

# Mooncake's other products, which live in the same module as its transfer engine.
_FOREIGN = {
    "CoroRPCInterface",
    "InnerTransferEngine",
    "ReceivedData",
    "ReceivedTensor",
    "RpcInterface",
    "SharedSegment",
    "create_rpc_client",
    "create_rpc_server",
}


@functools.cache
def _original() -> ModuleType | None:
    folders = [path for path in sys.modules["mooncake"].__path__ if not __file__.startswith(path)]
    spec = PathFinder.find_spec(__name__, folders)
    if spec is None or spec.loader is None:
        return None
    replacement = sys.modules.pop(__name__)  # or the extension would be loaded into this module
    try:
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.modules[__name__] = replacement
    return module


def __getattr__(name: str) -> Any:
    if name not in _FOREIGN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (original := _original()) is None:
        raise AttributeError(
            f"{name} is no part of the transfer engine, so pyxfer has none: "
            "install Mooncake beside pyxfer to use it"
        )
    return getattr(original, name)

"""vLLM's own Mooncake connector, running on pyxfer, with each request under a grant.

Name this module as `kv_connector_module_path` in `--kv-transfer-config`.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from pyxfer.compat import mooncake
from pyxfer.compat._grants import warn_unfenced
from pyxfer.compat._hooks import MissingHookError, extend
from pyxfer.compat._vllm.decode import Connector, Receiver
from pyxfer.compat._vllm.prefill import Sender

__all__ = ["MooncakeConnector"]

_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector"


def _import_connector() -> ModuleType:
    """Import it without loading Mooncake, or telling the user to install it."""
    sys.modules.setdefault("mooncake.engine", mooncake)
    try:
        return importlib.import_module(_CONNECTOR)
    finally:
        if sys.modules["mooncake.engine"] is mooncake:
            del sys.modules["mooncake.engine"]


def _fenced(module: Any) -> Any:
    try:
        connector = extend(module.MooncakeConnector, Connector)
        module.MooncakeConnectorWorker = extend(module.MooncakeConnectorWorker, Sender, Receiver)
    except (AttributeError, MissingHookError) as error:
        warn_unfenced(f"this vLLM lacks a hook: {error}")
        return module.MooncakeConnector
    return connector


_connector = _import_connector()
vars(_connector)["TransferEngine"] = mooncake.TransferEngine  # it may have been imported earlier
MooncakeConnector = _fenced(_connector)

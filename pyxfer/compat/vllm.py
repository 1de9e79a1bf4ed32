"""vLLM's own Mooncake connector, running on pyxfer.

Name this module as `kv_connector_module_path` in `--kv-transfer-config`.
"""

import importlib
import sys
from types import ModuleType

from pyxfer.compat import mooncake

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


_connector = _import_connector()
vars(_connector)["TransferEngine"] = mooncake.TransferEngine  # it may have been imported earlier
MooncakeConnector = _connector.MooncakeConnector

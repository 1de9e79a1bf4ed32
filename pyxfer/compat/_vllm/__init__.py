"""vLLM's Mooncake connector, with each request under a grant."""

from pyxfer.compat import _shim
from pyxfer.compat._grants import warn_unfenced

_NAME = "MooncakeConnector"


def install() -> None:
    """A plugin. Under `pyxfer run`, vLLM finds the connector in `pyxfer.compat.vllm`."""
    if not _shim.is_active():
        return
    try:
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        del KVConnectorFactory._registry[_NAME]
        KVConnectorFactory.register_connector(_NAME, "pyxfer.compat.vllm", _NAME)
    except (ImportError, AttributeError, KeyError) as error:
        warn_unfenced(f"this vLLM lacks a hook: {error}")

"""An SGLang plugin. With `SGLANG_PLUGINS=pyxfer`, SGLang's `mooncake` back end runs on pyxfer."""

import os

from pyxfer.compat._shim import activate

__all__ = ["install"]


def install() -> None:
    """Make `mooncake.engine` resolve to pyxfer, if `SGLANG_PLUGINS` names this plugin.

    SGLang calls this in each of its processes, and also when that variable is not set.
    """
    if "pyxfer" in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        activate()

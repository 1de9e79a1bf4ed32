"""An SGLang plugin. With `SGLANG_PLUGINS=pyxfer`, SGLang's `mooncake` back end runs on pyxfer."""

import os

from pyxfer.compat import _sglang, _shim

__all__ = ["install"]

_REUSE_ENGINE = "SGLANG_HICACHE_MOONCAKE_REUSE_TE"


def install() -> None:
    """Put pyxfer under the back end, if `SGLANG_PLUGINS` names this plugin or under `pyxfer run`.

    SGLang calls this in each of its processes, and also when that variable is not set.
    """
    if "pyxfer" in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        _shim.activate()
    if _shim.is_active():
        if not os.environ.get(_REUSE_ENGINE):
            os.environ[_REUSE_ENGINE] = "0"  # HiCache's store can share only Mooncake's own engine
        _sglang.install()

"""The `nixl` package as programs under `pyxfer run --nixl` find it."""

import importlib
import sys

importlib.import_module("_pyxfer_as_run")

from pyxfer.compat import nixl as _api  # noqa: E402
from pyxfer.compat.nixl import *  # noqa: E402, F403

_bindings = _api.nixlBind
for _name in "_utils", "logging":
    importlib.import_module(f"{__name__}.{_name}")
sys.modules.update({f"{__name__}._api": _api, f"{__name__}._bindings": _bindings})

"""The `mooncake` package as programs under `pyxfer run` find it.

If Mooncake is installed, its package takes this one's place, with this folder searched first for
submodules. So only `mooncake.engine` changes.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _step_aside() -> None:
    shim = os.path.join("pyxfer", "compat", "_shim")  # of any copy: `pyxfer run` can be nested
    spec = PathFinder.find_spec(__name__, [path for path in sys.path if not path.endswith(shim)])
    if spec is None or spec.submodule_search_locations is None:
        return
    folders = [*__path__, *spec.submodule_search_locations]
    sys.modules[__name__] = package = module_from_spec(spec)
    package.__path__ = folders
    if spec.loader:
        spec.loader.exec_module(package)


_step_aside()

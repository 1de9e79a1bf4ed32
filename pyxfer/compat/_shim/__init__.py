"""A folder that, first on the import path, makes `mooncake.engine` resolve to pyxfer."""

import importlib
import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))
NIXL_FOLDER = os.path.join(FOLDER, "with_nixl")  # after that one, it does the same for `nixl`


def is_active() -> bool:
    """Whether this process is under `pyxfer run`, or has called `activate`."""
    return any(path.endswith(os.path.join("pyxfer", "compat", "_shim")) for path in sys.path)


def activate() -> None:
    """Do for this process, and those that `multiprocessing` starts, what `pyxfer run` does."""
    sys.path.insert(0, FOLDER)
    if package := sys.modules.get("mooncake"):  # imported already, as for its store
        package.__path__ = [os.path.join(FOLDER, "mooncake"), *package.__path__]
        sys.modules.pop("mooncake.engine", None)
        importlib.import_module("mooncake.engine")

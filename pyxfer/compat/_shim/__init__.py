"""A folder that, first on the import path, makes `mooncake.engine` resolve to pyxfer."""

import importlib
import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))


def activate() -> None:
    """Do for this process, and those that `multiprocessing` starts, what `pyxfer run` does."""
    sys.path.insert(0, FOLDER)
    if package := sys.modules.get("mooncake"):  # imported already, as for its store
        package.__path__ = [os.path.join(FOLDER, "mooncake"), *package.__path__]
        sys.modules.pop("mooncake.engine", None)
        importlib.import_module("mooncake.engine")

"""Imports the pyxfer that was run, even where `python -m` would find a source folder first."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_spec = PathFinder.find_spec("pyxfer", [str(Path(__file__).parents[3])])
if "pyxfer" not in sys.modules and _spec and _spec.loader:
    sys.modules["pyxfer"] = _package = module_from_spec(_spec)
    _spec.loader.exec_module(_package)

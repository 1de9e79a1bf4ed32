"""With this folder on PYTHONPATH, torch's "cuda" is the driver double once torch is imported."""

import sys
from importlib.machinery import PathFinder


class AfterTorch:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), __import__("torch_on_double"))
        return spec


sys.meta_path.insert(0, AfterTorch)

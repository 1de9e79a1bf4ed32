"""Optional dependencies."""

import importlib.util


def require(module: str, extra: str, purpose: str) -> None:
    """Say how to install `module` if it is missing. This imports nothing."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{purpose} needs {module}: pip install 'pyxfer[{extra}]'", name=module
        )

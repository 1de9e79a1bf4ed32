"""The package's modules import each other in one direction only."""

import ast
import graphlib
from pathlib import Path

import pytest

import pyxfer


def import_graph(package):
    """Every import statement counts, even one in a function or for a type checker."""
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in package.rglob("*.py")
    }

    def targets(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "this test follows only absolute imports"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            return [member if member in files else node.module for member in members]
        return []

    return {
        module: {to for node in ast.walk(ast.parse(path.read_text())) for to in targets(node)}
        for module, path in files.items()
    }


def test_no_modules_import_each_other():
    graph = import_graph(Path(pyxfer.__file__).parent)
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("pyxfer._transfer") < order.index("pyxfer._peer") < order.index("pyxfer")


@pytest.mark.parametrize(
    "back", ["import pkg", "def f():\n    from pkg import a", "if 0:\n    from pkg.a import A"]
)
def test_a_cycle_is_found(tmp_path, back):
    (package := tmp_path / "pkg").mkdir()
    for name, text in {"__init__": "import pkg.a", "a": "from pkg import b", "b": back}.items():
        (package / f"{name}.py").write_text(text)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()


def test_only_one_module_submits():
    package = Path(pyxfer.__file__).parent
    callers = [
        path.name
        for path in package.rglob("*.py")
        if any(call in path.read_text() for call in ("lib.pyxfer_submit", "lib.pyxfer_notify"))
    ]
    assert callers == ["_submit.py"]

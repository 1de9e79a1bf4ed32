"""`pyxfer run`, and the SGLang plugin that does the same from inside a process.

tests/frameworks runs both under the real frameworks.
"""

import importlib.util
import os
import signal
import subprocess
import sys
from importlib.metadata import distribution

import pytest

from harness import ROOT

RUN = [sys.executable, "-m", "pyxfer", "run"]
IS_OURS = """
import importlib.util, pyxfer.compat.mooncake as ours
assert importlib.util.find_spec("mooncake.engine")
from mooncake.engine import TransferEngine, TransferOpcode
assert TransferEngine is ours.TransferEngine
"""
# Whether or not Mooncake is installed, these are the paths of a Python that has none.
WITHOUT_MOONCAKE = """
import os, sys, pyxfer.compat.mooncake
sys.path[:] = [p for p in sys.path if "_shim" in p or not os.path.isdir(f"{p}/mooncake")]
"""
PLUGIN = """
from importlib.metadata import entry_points
install = entry_points(group="sglang.srt.plugins")["pyxfer"].load()
"""


def python(code, *, prefix=(*RUN, "--"), **variables):
    command = [*prefix, sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def other_mooncake(tmp_path):
    """A folder with a package that is laid out like Mooncake's."""
    (package := tmp_path / "mooncake").mkdir()
    (package / "__init__.py").write_text("from mooncake.store import Store\n")
    (package / "store.py").write_text("Store = 'theirs'\n")
    (package / "engine.py").write_text("TransferEngine = SharedSegment = 'theirs'\n")
    return str(tmp_path)


def test_without_mooncake():
    foreign = """
import mooncake.engine
assert not importlib.util.find_spec("mooncake.store")
try: mooncake.engine.SharedSegment
except AttributeError as error: print(error)
"""
    assert "install Mooncake" in python(WITHOUT_MOONCAKE + IS_OURS + foreign)


def test_a_source_folder_does_not_hide_the_copy_that_was_run():
    python(f"import sys; sys.path.insert(0, {str(ROOT)!r}); import mooncake.engine" + IS_OURS)


def test_grandchildren_and_nesting(other_mooncake):
    code = IS_OURS + "import mooncake; print(mooncake.Store, mooncake.__file__)"
    prefix = [*RUN, "--", *RUN, "sh", "-c", '"$@"; exit $?', "sh"]
    printed = python(code, prefix=prefix, PYTHONPATH=other_mooncake)
    assert printed == f"theirs {other_mooncake}/mooncake/__init__.py\n"


@pytest.mark.skipif(not importlib.util.find_spec("mooncake"), reason="Mooncake is not installed")
def test_the_rest_of_the_real_mooncake_keeps_working():
    rest = """
import mooncake, mooncake.shared_segment, mooncake.store
assert mooncake.store.ReplicateConfig().replica_num == 1
assert mooncake.BufferPool is mooncake.store.BufferPool
"""
    python(IS_OURS + rest + IS_OURS)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["--", "sh", "-c", "exit 42"], 42),
        (["sh", "-c", 'test "$1" = -- && test "$2" = --help', "sh", "--", "--help"], 0),
        (["--", "sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE),
        (["--", "no-such-program"], 127),
        (["--", os.devnull], 126),
        (["--"], 2),
    ],
)
def test_exit_status(command, status):
    assert subprocess.run([*RUN, *command]).returncode == status


def test_signals_reach_the_command():
    code = (
        "import signal, sys; signal.signal(15, lambda *_: sys.exit(7)); print(); sys.stdin.read()"
    )
    command, pipe = [*RUN, "--", sys.executable, "-uc", code], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == 7


def test_installing_changes_nothing(other_mooncake):
    assert not [file for file in distribution("pyxfer").files if file.parts[0] == "mooncake"]
    code = PLUGIN + "install(); from mooncake.engine import TransferEngine; print(TransferEngine)"
    assert python(code, prefix=[], PYTHONPATH=other_mooncake, SGLANG_PLUGINS="") == "theirs\n"


@pytest.mark.parametrize("before", ["", "import mooncake.engine", WITHOUT_MOONCAKE])
def test_the_plugin_when_it_is_named(other_mooncake, before):
    code = f"{PLUGIN}\n{before}\ninstall()\n{IS_OURS}"
    python(code, prefix=[], PYTHONPATH=other_mooncake, SGLANG_PLUGINS="other, pyxfer,")

import subprocess
import sys

import pyxfer
from cluster.commands import run


def test_config_prints_either_set_of_flags_or_both():
    cflags, libs, both = (run("config", *f).stdout.split() for f in (["--cflags"], ["--libs"], []))
    assert cflags[0].startswith("-I") and libs[0].startswith("-L") and both == cflags + libs


def test_a_port_in_the_servers_host_is_explained():
    assert "the port in --port" in run("metadata-server", "--host", "127.0.0.1:0", status=1).stderr


def test_the_version():
    assert run("--version").stdout == f"pyxfer {pyxfer.__version__}\n"


def test_help_lists_the_commands_and_imports_none():
    script = "import sys, pyxfer._cli\ntry: pyxfer._cli.main([])\nfinally: print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"demo", "bench", "doctor", "top", "run", "metadata-server", "config"} <= set(words)
    assert not {"numpy", "rich", "pyxfer._cli.top"} & set(words)
    assert "invalid choice" in run("dance", status=2).stderr

import subprocess
import sys

from cluster.commands import run


def test_config_builds_a_c_program(tmp_path):
    source = "#include <pyxfer.h>\n#include <stdio.h>\nint main(void) { puts(pyxfer_version()); }"
    (tmp_path / "main.c").write_text(source)
    flags = run("config", "--cflags", "--libs").stdout.split()
    assert (
        flags == run("config", "--cflags").stdout.split() + run("config", "--libs").stdout.split()
    )
    subprocess.run(["cc", "main.c", *flags], cwd=tmp_path, check=True)
    version = subprocess.check_output([tmp_path / "a.out"], env={}, text=True)
    assert run("--version").stdout == f"pyxfer {version}"


def test_help_lists_the_commands_and_imports_none():
    script = "import sys, pyxfer._cli\ntry: pyxfer._cli.main([])\nfinally: print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"demo", "bench", "doctor", "top", "run", "metadata-server", "config"} <= set(words)
    assert not {"numpy", "rich", "pyxfer._cli.top"} & set(words)
    assert "invalid choice" in run("dance", status=2).stderr

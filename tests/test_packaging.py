"""The wheel, built from the sdist and used outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

import pyxfer
from harness import ROOT
from shell import run

pytestmark = pytest.mark.timeout(400)

PROGRAM = """
#include <pyxfer.h>
#include <stdio.h>
int main(void) { return puts(pyxfer_version()) < 0; }
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("an sdist is made from a git checkout")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_is_small_and_serves_every_python(wheel):
    assert wheel.stat().st_size < 1_000_000
    assert wheel.name.startswith(f"pyxfer-{pyxfer.__version__}-py3-none-linux_")
    names = zipfile.ZipFile(wheel).namelist()
    assert [name for name in names if ".so" in name] == [".pyxfer.mesonpy.libs/libpyxfer.so.1"]
    assert not [name for name in names if name.endswith(".pyc")]
    verdict = json.loads(run(sys.executable, "-m", "auditwheel", "show", "--json", wheel))
    assert verdict["overall_tag"].startswith("manylinux_") and not verdict["external_libs"]


def test_the_installed_wheel_serves_python_and_c(wheel, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    where = "import pyxfer; print(pyxfer._native.LIBRARY)"
    assert run(sys.executable, "-c", where, cwd=tmp_path, PYTHONPATH=site).startswith(str(site))
    assert "GB/s" in run(site / "bin/pyxfer", "demo", cwd=tmp_path, PYTHONPATH=site)

    (tmp_path / "main.c").write_text(PROGRAM)
    folder = next(site.rglob("pyxfer.pc")).parent
    for flags in (
        run("pkg-config", "--cflags", "--libs", "pyxfer", PKG_CONFIG_PATH=folder),
        run(site / "bin/pyxfer", "config", "--cflags", "--libs", cwd=tmp_path, PYTHONPATH=site),
    ):
        run("cc", "main.c", *flags.split(), cwd=tmp_path)
        assert run("env", "-i", "./a.out", cwd=tmp_path).strip() == pyxfer.__version__


def test_the_source_folder_explains_itself():
    command = [sys.executable, "-B", "-c", "import pyxfer"]
    env = {**os.environ, "PYTHONPATH": ROOT}
    message = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    assert "imported from its source folder" in message and "pip install ." in message

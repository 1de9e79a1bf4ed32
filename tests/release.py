"""The released pyxfer, built from git history, for tests of old engines beside new ones."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from harness import ROOT
from shell import run

COMMIT = "aac9be2"
SITE = ROOT / "build/released" / COMMIT


def build():
    probe = ["git", "cat-file", "-e", COMMIT]
    if not shutil.which("git") or subprocess.run(probe, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(
            f"the release is built from commit {COMMIT}, which git does not find here: an sdist "
            "has no history, and a shallow clone needs `git fetch --unshallow`"
        )
    with tempfile.TemporaryDirectory(dir=SITE.parent) as scratch:
        run("git", "archive", "--prefix=source/", f"--output={scratch}/tar", COMMIT, cwd=ROOT)
        run("tar", "xf", "tar", cwd=scratch)
        install = "-m pip install --no-index --no-deps --no-build-isolation --target site ./source"
        quickly = "--config-settings=setup-args=-Doptimization=0"
        run(sys.executable, *install.split(), quickly, cwd=scratch, LD_PRELOAD="")
        os.rename(f"{scratch}/site", SITE)


def environment():
    """Variables under which a new Python process imports the release. It is built only once."""
    SITE.parent.mkdir(parents=True, exist_ok=True)
    with open(SITE.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not SITE.exists():
            build()
    paths = [str(SITE), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "_PYXFER_LIBRARY": ""}

"""Boots the Soft-RoCE machine once, and runs tests/softroce in it."""

import os
import platform
import subprocess
import sys

import pytest

import cuda_double
from harness import ROOT

RIG_FAILED = 125


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the guest runs this host's programs")
@pytest.mark.timeout(1500)
def test_on_soft_roce():
    tests = [sys.executable, "-m", "pytest", "tests/softroce", "--disable-plugin-autoload"]
    tests += ["-p", "timeout", "-p", "no:cacheprovider"]
    # Compile here what the emulator would take minutes over.
    cuda_double.library()
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "SOFTROCE_GUEST": "1"}
    subprocess.run([*tests, "--collect-only", "-qq"], cwd=ROOT, env=env, check=True)
    # Now and then QEMU trips over the kernel patching its own code, and the guest panics.
    for _ in range(2):
        rig = [ROOT / "tests/softroce/softroce-run", "--timeout", "700", "--"]
        status = subprocess.run([*rig, *tests], cwd=ROOT).returncode
        if status != RIG_FAILED:
            break
    assert status == 0

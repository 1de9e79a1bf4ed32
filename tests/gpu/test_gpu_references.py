"""A CUDA IPC receiver checks each reference before any launch, whatever the sender says."""

import os
import subprocess
from pathlib import Path

import pytest

import cuda_double
from harness import ROOT


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folders = "base", "memory", "transport/stream", "transport/cuda_ipc"
    sources = [path for folder in folders for path in (ROOT / "csrc" / folder).rglob("*.c")]
    built = tmp_path_factory.mktemp("pipes") / "pipes"
    command = ["cc", "-D_GNU_SOURCE", "-Icsrc", "-Iinclude", Path(__file__).with_name("pipes.c")]
    command += [*sources, cuda_double.library(), "-pthread", "-ldl", "-o", built]
    subprocess.run(command, cwd=ROOT, check=True)
    return built


@pytest.mark.parametrize(
    ("case", "copies", "outcome"),
    [
        ("last bytes", 1, "received"),
        ("past the end", 0, "a reference outside the region"),
        ("before the start", 0, "a reference outside the region"),
        ("frame for payload", 0, "host bytes in place of GPU memory"),
        ("payload for frame", 0, "GPU memory in place of a frame"),
    ],
)
def test_only_what_was_lent_is_read(program, case, copies, outcome):
    env = os.environ | cuda_double.environment()
    printed = subprocess.check_output([program, case], env=env, text=True, timeout=60)
    assert printed.startswith(f"{copies} copies") and outcome in printed

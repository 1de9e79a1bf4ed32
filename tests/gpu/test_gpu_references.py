"""A CUDA IPC receiver reads the documented format, and checks each reference before any launch."""

import os
import struct
import subprocess
from pathlib import Path

import pytest

import cuda_double
from harness import ROOT


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folders = "base", "memory", "transport/stream", "transport/cuda_ipc"
    sources = [path for folder in folders for path in (ROOT / "csrc" / folder).rglob("*.c")]
    sources.append(ROOT / "csrc/transport/staging.c")
    built = tmp_path_factory.mktemp("connections") / "connections"
    command = [
        "cc",
        "-D_GNU_SOURCE",
        "-Icsrc",
        "-Iinclude",
        Path(__file__).with_name("connections.c"),
    ]
    command += [*sources, "-pthread", "-ldl", "-o", built]
    subprocess.run(command, cwd=ROOT, check=True)
    return built


def run(program, *arguments):
    env = os.environ | cuda_double.environment(without=["isolation"])
    return subprocess.check_output([program, *arguments], env=env, text=True, timeout=60)


@pytest.mark.parametrize(
    ("case", "copies", "outcome"),
    [
        ("last bytes", 1, "received"),
        ("past the end", 0, "a reference outside the region"),
        ("before the start", 0, "a reference outside the region"),
        ("region past its allocation", 0, "cannot map the peer's GPU memory"),
        ("address from another process", 0, "an address in another process"),
        ("no export", 0, "memory that it has not exported"),
        ("frame for payload", 0, "host bytes in place of GPU memory"),
        ("payload for frame", 0, "GPU memory in place of a frame"),
    ],
)
@pytest.mark.parametrize("records", ["old", "new"])
def test_only_what_was_exported_is_read(program, records, case, copies, outcome):
    printed = run(program, records, case)
    assert printed.startswith(f"{copies} copies") and outcome in printed


def test_a_refusal_is_remembered_even_if_the_pipe_closes_before_it_is_read(program):
    assert run(program) == "the peer says: refused\n"


def test_version_1_of_the_format_is_understood(program):
    def words(*numbers):
        return struct.pack(f"<{len(numbers)}Q", *numbers)

    offer = words(1) + b"\0\0\0\0" + b"\x08\0\0\0pyxfer-x"
    export = words(0, 7, 0, 2, 0, 4096, 100, 50).ljust(224, b"\0")  # the program puts in its base
    revoke = words(2, 7, 1).ljust(224, b"\0")
    stream = words(0, 2, 0) + b"hi" + words(2, 2, 7) + words(10, 3, 0, 1) + words(1, 2, 0)
    frame, payload, answer = run(
        program, *(part.hex() for part in (offer, export, revoke, stream))
    ).split()
    assert bytes.fromhex(frame) == b"hi"
    assert list(bytes.fromhex(payload)) == [110, 111, 112, 100, 0, 0]
    assert bytes.fromhex(answer) == words(3, 7).ljust(224, b"\0")

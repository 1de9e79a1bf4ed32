"""The hand-declared driver API matches NVIDIA's header, and the PTX matches the kernel."""

import ast
import ctypes
import hashlib
import importlib.metadata
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from cuda_double import ROOT
from harness import MIB

CUDA = ROOT / "csrc/memory/cuda"


def test_declarations_match_cuda_h(tmp_path):
    files = importlib.metadata.files("nvidia-cuda-runtime")
    (header,) = (file.locate() for file in files if file.name == "cuda.h")

    def describe(*flags):
        source, includes = Path(__file__).with_name("declarations.c"), ["-Icsrc", "-Iinclude"]
        command = ["cc", *flags, *includes, source, "-o", tmp_path / "describe"]
        subprocess.run(command, cwd=ROOT, check=True)
        return subprocess.check_output(tmp_path / "describe", text=True).splitlines()

    assert describe() == describe("-include", header)


def test_the_ptx_was_made_from_the_kernel_as_it_is():
    sources = (CUDA / "kernel.cu").read_bytes() + (CUDA / "move.h").read_bytes()
    assert hashlib.sha256(sources).hexdigest() in (CUDA / "kernel_ptx.h").read_text(), "make ptx"


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs the CUDA toolkit's ptxas")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_the_ptx_assembles(tmp_path, architecture):
    lines = (CUDA / "kernel_ptx.h").read_text().splitlines()
    ptx = "".join(ast.literal_eval(line) for line in lines if line.startswith('"'))
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = ["ptxas", f"-arch={architecture}", "--warning-as-error", "--warn-on-spills"]
    subprocess.run([*command, "kernel.ptx"], cwd=tmp_path, check=True)


def test_the_doubles_device_memory_faults_under_the_cpu(make_node):
    def touch(here):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(here.regions["kv"].address, 1)

    node = make_node(double={})
    node.register("kv", MIB)
    with pytest.raises(AssertionError, match=f"ended with {-signal.SIGSEGV}"):
        node.call(touch)

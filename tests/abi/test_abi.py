"""The installed library: what it exports, that old programs still fit it, and other languages."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import PATIENCE, ROOT
from shell import run

pytestmark = pytest.mark.timeout(400)

HEADER = ROOT / "include/pyxfer.h"
PRIVATE_HEADER = ROOT / "include/pyxfer_private.h"


def test_meson_installs_only_the_library(prefix):
    assert {str(path.relative_to(prefix)) for path in prefix.rglob("*.*")} == {
        "include/pyxfer.h",
        "lib/libpyxfer.so",
        "lib/libpyxfer.so.1",
        "lib/pkgconfig/pyxfer.pc",
    }


def test_it_exports_the_headers_and_needs_only_libc(prefix):
    library = prefix / "lib/libpyxfer.so.1"
    exported = re.findall(r" [^A] (\S+)", run("nm", "-D", "--defined-only", library))
    declared = [
        f"{name}{node}"
        for header, node in [(HEADER, "()"), (PRIVATE_HEADER, "@@PYXFER_PRIVATE")]
        for name in re.findall(r"^\w[\w *]*\b(pyxfer_\w+)\(", header.read_text(), re.MULTILINE)
    ]
    assert sorted(re.sub(r"@@PYXFER_\d+$", "()", name) for name in exported) == sorted(declared)
    needed = re.findall(r"NEEDED +(\S+)", run("objdump", "-p", library))
    assert all(name.startswith(("libc.", "ld-", "libpthread.", "libdl.")) for name in needed)


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_the_header_stands_alone(language, standard):
    strict = "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"
    assert run("cc", "-x", language, f"-std={standard}", *strict, HEADER) == ""


def test_the_abi_is_the_recorded_one(prefix, tmp_path):
    """`tools/record_abi.sh` records it anew, after additions only."""
    recorded, built = Path(__file__).with_name("libpyxfer.abi"), tmp_path / "built.abi"
    built.write_text(run(ROOT / "tools/describe_abi.sh", prefix / "lib/libpyxfer.so.1"))
    assert run("abidiff", recorded, built) == ""
    built.write_text(built.read_text().replace("offset-in-bits='64'", "offset-in-bits='96'"))
    assert subprocess.run(["abidiff", recorded, built], capture_output=True).returncode == 4


def test_constants_keep_their_values(tmp_path):
    """abidiff does not see macros, nor enums that no function takes."""
    recorded = Path(__file__).with_name("constants.txt").read_text().splitlines()
    checks = "".join(f'_Static_assert({line}, "");\n' for line in recorded)
    (tmp_path / "check.c").write_text(f'#include "{HEADER}"\n{checks}')
    run("cc", "-fsyntax-only", tmp_path / "check.c")
    names = set(re.findall(r"\b(PYXFER_\w+)(?= =| \d)", HEADER.read_text()))
    assert names == {line.split()[0] for line in recorded}


def test_structs_of_other_releases_fit(prefix):
    library, engine = ctypes.CDLL(prefix / "lib/libpyxfer.so.1"), ctypes.c_void_p()
    assert library.pyxfer_engine_open(None, ctypes.byref(engine)) == 0
    shorter, longer = (ctypes.c_uint64 * 64)(16, 7, 7), (ctypes.c_uint64 * 64)(512, *[7] * 63)
    assert library.pyxfer_engine_counters(engine, shorter) == 0
    assert library.pyxfer_engine_counters(engine, longer) == 0
    assert shorter[:3] == [16, 0, 7] and longer[:] == [512] + [0] * 63

    peer, transfer = ctypes.c_void_p(), ctypes.c_void_p()
    library.pyxfer_engine_address.restype = ctypes.c_char_p
    library.pyxfer_connect(engine, library.pyxfer_engine_address(engine), None, ctypes.byref(peer))
    assert library.pyxfer_notify(peer, longer, ctypes.byref(transfer)) == 0
    assert library.pyxfer_wait(transfer, ctypes.c_double(PATIENCE)) == 0
    library.pyxfer_transfer_free(transfer)
    longer[63] = 1  # an option from the future must not be ignored
    assert library.pyxfer_notify(peer, longer, ctypes.byref(transfer)) == 2
    library.pyxfer_engine_free(engine)
    library.pyxfer_peer_free(peer)


def build_c(folder, search):
    flags = run("pkg-config", "--cflags", "--libs", "pyxfer", PKG_CONFIG_PATH=search).split()
    source = ROOT / "examples/c/pages.c"
    run("cc", "-std=c99", "-Wall", "-Werror", source, *flags, "-o", folder / "pages")
    return folder / "pages"


def build_rust(folder, search):
    manifest = ROOT / "examples/rust/Cargo.toml"
    options = "--offline", "--manifest-path", manifest, "--target-dir", folder
    run("cargo", "build", *options, PKG_CONFIG_PATH=search, RUSTFLAGS="-Dwarnings")
    return folder / "debug/pyxfer-pages"


@pytest.mark.parametrize(("build", "name"), [(build_c, "c"), (build_rust, "rust")])
def test_examples_exchange_pages_with_python(prefix, tmp_path, stack, build, name):
    program = build(tmp_path, prefix / "lib/pkgconfig")
    command = [sys.executable, ROOT / "examples/receiver.py"]
    receiver = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(receiver.kill)
    address = receiver.stdout.readline().strip()
    assert run(program, address, LD_LIBRARY_PATH=prefix / "lib") == "64 pages verified\n"
    assert receiver.stdout.read() == f"64 pages from {name}-example verified\n"

"""Files for tests: on a real file system, and on loop devices that can fill up, hang and fail."""

import contextlib
import ctypes
import errno
import mmap
import os
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from harness import pattern

SYSTEM_PATH = {"PATH": "/usr/sbin:/sbin:/usr/bin:/bin"}


@contextlib.contextmanager
def real_folder():
    """Not under /tmp, which may be a tmpfs: that takes any alignment, and so hides mistakes."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        yield Path(name)


def aligned(nbytes, seed=None):
    """An array that starts a page, as direct I/O needs."""
    array = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
    if seed is not None:
        array[:] = pattern(nbytes, seed)
    return array


def make_file(path, nbytes, seed):
    pattern(nbytes, seed).tofile(path)
    return path


def content(path):
    return np.frombuffer(Path(path).read_bytes(), np.uint8)


def forbid_io_uring():
    """As Docker's default profile does, for this thread and those that it starts."""
    load, jump_if_equal, finish, io_uring_setup = 0x20, 0x15, 0x06, 425
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 1, io_uring_setup),
        (finish, 0, 0, 0x50000 | errno.EPERM),
        (finish, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc, no_new_privileges, seccomp, with_filter = ctypes.CDLL(None), 38, 22, 2
    assert libc.prctl(no_new_privileges, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    assert libc.prctl(seccomp, ctypes.c_long(with_filter), program) == 0


@contextlib.contextmanager
def _until_the_end(do, undo, *arguments):
    """A shell of its own does the undoing, so that happens even if this process is killed."""
    script = f'made=$({do}) || exit; echo "=$made"; read _; {undo}'
    with subprocess.Popen(
        ["sh", "-c", script, "-", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=SYSTEM_PATH,
        start_new_session=True,
    ) as shell:
        if not (line := shell.stdout.readline()):
            pytest.skip(f"this needs root and loop devices, for `{do}`")
        yield line[1:].strip()


def loop_device(image, nbytes):
    """Gives the path of a block device whose bytes lie in a new file."""
    with open(image, "xb") as file:
        file.truncate(nbytes)
    return _until_the_end('losetup --find --show "$1"', 'losetup --detach "$made"', image)


@contextlib.contextmanager
def file_system(folder, nbytes):
    """Gives the root of a new ext4."""
    (root := folder / "mounted").mkdir()
    do = 'mkfs.ext4 -q -b 4096 "$1" >&2 && mount "$1" "$2"'
    with (
        loop_device(folder / "image", nbytes) as device,
        _until_the_end(do, 'umount --lazy "$2"', device, root),
    ):
        yield root


def frozen(root):
    """Every write to a `file_system` hangs meanwhile."""
    assert os.path.ismount(root)
    return _until_the_end('fsfreeze --freeze "$1"', 'fsfreeze --unfreeze "$1"', root)

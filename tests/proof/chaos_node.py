"""What runs inside each process of the chaos test. `here` is as in harness.py."""

import contextlib
import ctypes
import gc
import logging
import mmap
import os
import re
import socket
from pathlib import Path
from random import Random

import pyxfer


def start(here, arena, nbytes):
    logging.getLogger("pyxfer").setLevel(logging.ERROR)  # failed rails are expected here
    with open(arena, "r+b") as file:
        here.arena = memoryview(mmap.mmap(file.fileno(), nbytes))
    here.peers, here.work = {}, {}


def register(here, index, offset, nbytes):
    """Returns a peer's handle on it, made here so that the peer's own table may be behind."""
    here.regions[index] = region = here.engine.register(here.arena[offset : offset + nbytes])
    handle = object.__new__(pyxfer.RemoteRegion)
    for member in ("_key", "name", "address", "nbytes", "access", "memory"):
        setattr(handle, member, getattr(region, member))
    return handle


def unregister(here, index):
    here.regions.pop(index).unregister()


def _peer(here, address):
    if address not in here.peers:
        here.peers[address] = here.engine.connect(address, wait=False)
    return here.peers[address]


def submit(here, key, address, writes, shape, handles, options):
    peer = _peer(here, address)
    fields = [
        pyxfer.Field(here.regions[local.region], handle, shape.lengths, *bases, *shape.strides)
        for local, handle, bases in zip(shape.local, handles, shape.bases(), strict=True)
    ]
    if shape.is_grid:
        move = peer.write_grid if writes else peer.read_grid
        here.work[key] = move(fields, *shape.indexes, **options)
    else:
        move = peer.write if writes else peer.read
        here.work[key] = move(
            fields[0].local, fields[0].remote, *shape.offsets(0), shape.lengths, **options
        )


def expect(here, key, request, senders, timeout):
    here.work[key] = here.engine.expect(request, senders=senders, timeout=timeout)


def poll(here, stop=None, wait=None):
    """Returns what has ended, as {key: (error, retries)}, and the notifications."""
    if stop in here.work:
        work = here.work[stop]
        work.revoke() if isinstance(work, pyxfer.Arrival) else work.cancel()
    if wait in here.work:
        with contextlib.suppress(pyxfer.Error):
            here.work[wait].wait(0.002)  # progresses a rail on this thread
    ended = {
        key: (work.exception(), work.stats()["retries"])
        for key, work in here.work.items()
        if work.done()
    }
    for key in ended:
        del here.work[key]
    return ended, [int(n.data) for n in iter(lambda: here.engine.next_notification(0), None)]


def disconnect(here, name):
    with contextlib.suppress(pyxfer.NotFoundError):
        here.engine.disconnect(name)


def close_peer(here, address):
    _peer(here, address).close()
    del here.peers[address]


def _is_rail(connection):
    connection.getpeername()  # a listener has none
    if connection.family == socket.AF_INET:
        return True
    return "pyxfer-" in f"{connection.getsockname()}{connection.getpeername()}"


def cut(here, seed, share, how):
    """Shut a share of the engine's connections down. What they have sent is still delivered."""
    random = Random(seed)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # gone, or no socket
            stack.callback(os.close, copy := os.dup(fd))
            connection = socket.socket(fileno=copy)
            stack.callback(connection.detach)
            if _is_rail(connection) and random.random() < share:
                connection.shutdown(how)


def reaches(here, address):
    try:
        return _peer(here, address).ping(timeout=5).wait()
    except (ConnectionError, TimeoutError):
        return False


def hang_up(here):
    for address in list(here.peers):
        close_peer(here, address)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def memory(here):
    """Bytes in use on the C heap, and resident private bytes."""
    gc.collect()
    libc = ctypes.CDLL("libc.so.6")
    libc.malloc_trim(0)
    mallinfo = libc.mallinfo2
    mallinfo.restype = _Mallinfo
    words = mallinfo().words
    resident = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return words[4] + words[7], int(resident[1]) * 1024  # hblkhd + uordblks

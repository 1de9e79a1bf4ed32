"""Real child processes for tests: call functions in them, freeze and kill them, read their memory.

A function sent to a child takes `here`, a namespace that lasts as long as the child, and may be a
lambda or a nested function. Its result, or its exception, comes back.
"""

import os
import signal
import socket
import subprocess
import sys
import time
import traceback
import types
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import numpy as np

import pyxfer

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PATIENCE = 60  # seconds for what takes milliseconds on an idle machine
SETTLE = 0.2  # seconds for what must not happen to happen, if it is going to
OLD, NEW = 0x11, 0x22  # the bytes of memory's last user, and of its next
ROOT = Path(__file__).parents[1]

# Runs the command that follows it in a new network namespace, which has only loopback.
ISOLATED = [
    *("unshare", "-n" if os.geteuid() == 0 else "-rn"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "-"),
]


def pattern(nbytes, seed):
    """Random bytes that depend only on the seed."""
    words = np.random.default_rng(seed).bit_generator.random_raw(-(-nbytes // 8))
    return words.view(np.uint8)[:nbytes]


def eventually(condition, timeout=PATIENCE):
    """Poll until `condition()` is true, and return its value."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < end, f"still false after {timeout} s: {condition}"
        time.sleep(0.002)
    return value


def flood(move, local, remote, **options):
    """Start a read or write that goes over both regions again and again, for about a terabyte.

    It is therefore still under way whenever a test steps in, however slow the machine is.
    """
    offsets = np.arange(1 << 18) * (4 * MIB) % local.nbytes
    return move(local, remote, offsets, offsets, 4 * MIB, **{"timeout": 600} | options)


class Child:
    """A Python process. `prefix` is a command that it runs under, such as `ip netns exec a`."""

    def __init__(self, env=None, prefix=()):
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = self._spawn(theirs.fileno(), env or {}, prefix)
        self.pid = self.process.pid
        self._link = Connection(ours.detach())
        self._link.send(sys.path)
        self._busy = self._killed = False

    def _spawn(self, fd, env, prefix):
        return subprocess.Popen(
            [*prefix, sys.executable, __file__, str(fd)],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **env},
            stdin=subprocess.DEVNULL,
            pass_fds=[fd],
        )

    def start(self, function, /, *args, **kwargs):
        """Start `function(here, *args, **kwargs)` without waiting for its `result`."""
        self._link.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        self._busy = True

    def result(self, timeout=PATIENCE):
        assert self._link.poll(timeout), f"the child gave no answer in {timeout} s"
        try:
            value, trace = cloudpickle.loads(self._link.recv_bytes())
        except (EOFError, ConnectionError):
            raise AssertionError(f"the child ended with {self.process.wait()}") from None
        self._busy = False
        if trace:
            raise value from RuntimeError(f"in the child:\n{trace}")
        return value

    def call(self, function, /, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def freeze(self):
        """Return once every thread has stopped."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self._killed = True
        self.process.kill()
        self.process.wait()

    def peek(self, address, nbytes):
        """A copy of the child's memory. This works while it is frozen."""
        copy = np.empty(nbytes, np.uint8)
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            assert os.preadv(memory.fileno(), [copy], address) == nbytes
        return copy

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def threads(self):
        return len(os.listdir(f"/proc/{self.pid}/task"))

    def rss(self):
        """Resident bytes."""
        pages = Path(f"/proc/{self.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def close(self):
        """Let the child exit by itself. A crash, a hang or a sanitizer's finding fails the test."""
        self._link.close()
        self.thaw()
        try:
            if not (self._busy or self._killed):
                assert self.process.wait(PATIENCE) == 0, f"the child ended with {self.process}"
        finally:
            self.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Node(Child):
    """A child with an engine: `here.engine`, and by name `here.arrays` and `here.regions`."""

    def __init__(self, name=None, *, env=None, prefix=(), **settings):
        def open_engine(here):
            here.engine = pyxfer.Engine(name, **settings)
            here.arrays, here.regions = {}, {}
            return here.engine.name, here.engine.address

        super().__init__(env, prefix)
        self._spans = {}
        try:
            self.name, self.address = self.call(open_engine)
        except BaseException:
            self.close()
            raise

    def register(self, name, nbytes, *, seed=None, fill=0, access=None):
        """Register `pattern(nbytes, seed)`, or without a seed, bytes of the value `fill`."""

        def register(here):
            array = np.zeros(nbytes, np.uint8) if seed is None else pattern(nbytes, seed)
            if fill:
                array[:] = fill
            here.arrays[name] = array
            here.regions[name] = here.engine.register(array, name, access=access)
            return here.regions[name].address

        self._spans[name] = self.call(register), nbytes

    def memory(self, name, start=0, nbytes=None):
        """A copy of a region, or of a part of it. This works while the node is frozen."""
        address, size = self._spans[name]
        return self.peek(address + start, size - start if nbytes is None else nbytes)

    def connect(self, address):
        """Connect `here.peer`."""
        self.call(lambda here: setattr(here, "peer", here.engine.connect(address)))

    def stats(self):
        return self.call(lambda here: here.engine.stats())


def serve(link):
    sys.path[:] = link.recv()
    here = types.SimpleNamespace()
    while True:
        try:
            message = link.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            function, args, kwargs = cloudpickle.loads(message)
            answer = cloudpickle.dumps((function(here, *args, **kwargs), None))
        except BaseException as error:
            answer = cloudpickle.dumps((error, traceback.format_exc()))
        link.send_bytes(answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))

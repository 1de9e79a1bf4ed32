"""These tests run inside softroce-run, on the real libibverbs and the kernel's RDMA stack."""

import gc
import os
import signal
import subprocess
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from harness import Node, serve
from rdma.pairs import Pair

collect_ignore_glob = [] if "SOFTROCE_GUEST" in os.environ else ["*"]


class Fork:
    """As much of Popen as a Child uses."""

    def __init__(self, fd):
        self.returncode, self.pid = None, os.fork()
        if not self.pid:
            try:
                gc.freeze()  # or an inherited object might close a descriptor of ours
                os.closerange(3, fd)
                os.closerange(fd + 1, 1024)
                serve(Connection(fd))
                os._exit(0)
            finally:
                os._exit(1)

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=None):
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode


class ForkedNode(Node):
    """The emulator takes six seconds to start an interpreter."""

    def _spawn(self, fd, env, prefix):
        assert not env and not prefix
        return Fork(fd)


class Fabric:
    """Runs softroce-fabric, and keeps a fabric for the next test unless it has been damaged."""

    built = None

    def run(self, *arguments):
        self.built = None
        subprocess.run([Path(__file__).with_name("softroce-fabric"), *arguments], check=True)

    def build(self, kind, count=2):
        if self.built != (kind, count):
            self.run(kind, str(count))
            self.built = kind, count


@pytest.fixture(scope="session")
def fabric():
    return Fabric()


@pytest.fixture
def transport(fabric):
    fabric.build("mesh")
    return "rdma"


@pytest.fixture
def settings():
    """The engine in this process is host A, and nodes are host B."""
    return {"transports": "rdma", "devices": "a"}


@pytest.fixture
def make_node(stack, settings):
    def make(name=None, **more):
        return stack.enter_context(ForkedNode(name, **settings | {"devices": "b"} | more))

    return make


@pytest.fixture
def make_pair(make_engine):
    return lambda *arguments, **settings: Pair(make_engine, *arguments, **settings)

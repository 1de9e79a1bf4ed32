"""Engines in this process, on the verbs double. tests/softroce runs the real library."""

import ctypes

import pytest
import verbs_double

from rdma.pairs import Pair
from rdma.sysfs_trees import Host

# Before any test can load the real one. From now on dlopen() finds the double by its name.
ctypes.CDLL(verbs_double.library())


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "sys")


@pytest.fixture
def make_fabric(monkeypatch):
    """Brings a tree's NICs to life, for this process and its children."""

    def make(host, **knobs):
        fabric = verbs_double.Fabric(host, **knobs)
        for name, value in fabric.environment().items():
            monkeypatch.setenv(name, value)
        return fabric

    return make


@pytest.fixture
def make_mesh(host, make_fabric):
    """The RoCE NICs a0, a1, ... and b0, b1, ..., for two ends."""

    def make(count=1, **knobs):
        for name in (f"{end}{i}" for end in "ab" for i in range(count)):
            host.nic(name)
        return make_fabric(host, **knobs)

    return make


@pytest.fixture
def make_pair(make_engine):
    return lambda *arguments, **settings: Pair(make_engine, *arguments, **settings)

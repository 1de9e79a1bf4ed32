"""Fixtures for all tests. A folder may override `transport` or `settings` to reuse the rest."""

import contextlib
import os

import pytest

import pyxfer
import release
from harness import Child, Node

# Keeps the source folder from shadowing the installed package in `python -m` and `python -c`.
os.environ["PYTHONSAFEPATH"] = "1"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(params=["tcp", "shm"])
def transport(request):
    """Runs a test once on each transport."""
    return request.param


@pytest.fixture
def settings(request):
    """What `make_engine` and `make_node` start from: the test's transport, if it takes one."""
    if "transport" in request.fixturenames:
        return {"transports": request.getfixturevalue("transport")}
    return {}


@pytest.fixture
def make_engine(stack, settings):
    """Opens an engine in this process."""
    return lambda name=None, **more: stack.enter_context(pyxfer.Engine(name, **settings | more))


@pytest.fixture
def make_node(stack, settings):
    """Starts an engine in a child process."""
    return lambda name=None, **more: stack.enter_context(Node(name, **settings | more))


@pytest.fixture
def make_child(stack):
    """Starts a bare Python process."""
    return lambda **arguments: stack.enter_context(Child(**arguments))


@pytest.fixture(scope="session")
def released():
    """The `env` of a node or a child that runs the released pyxfer in place of this checkout."""
    return release.environment()


@pytest.fixture
def engine(make_engine):
    return make_engine()


@pytest.fixture
def target(make_engine):
    """A second engine in this process."""
    return make_engine()


@pytest.fixture
def node(make_node):
    return make_node()


@pytest.fixture
def peer(engine, node):
    """`engine`'s connection to `node`."""
    return engine.connect(node.address)

import os

import pytest

from as_nixl.agents import Far, Side
from pyxfer.compat.nixl import _settings


@pytest.fixture(autouse=True)
def environment(monkeypatch, settings):
    for name in [name for name in os.environ if name.startswith(("UCX_", "NIXL_"))]:
        monkeypatch.delenv(name)
    for name, value in {"listen": "127.0.0.1", **settings}.items():
        monkeypatch.setenv(f"PYXFER_{name.upper()}", value)
    monkeypatch.setattr(_settings, "_named", set())


@pytest.fixture
def make_side(stack):
    def make(name, seed=0, **config):
        side = Side(name, seed, **config)
        stack.callback(lambda: side.agent._opened and side.engine.close())
        return side

    return make


@pytest.fixture
def a(make_side):
    side = make_side("a", 1, capture_telemetry=True)
    side.offer()
    return side


@pytest.fixture
def b(make_side):
    return make_side("b", 2)


@pytest.fixture
def far(a, make_child):
    """An agent in a child, which `a` has loaded and reached."""
    side = Far(make_child(), "far", 3)
    a.agent.add_remote_agent(side.metadata)
    a.run(a.make("READ", side, nbytes=0))
    return side

import os

import pytest

from cluster import stores


@pytest.fixture(autouse=True)
def _direct_to_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture(scope="session", params=stores.KINDS)
def server(request, tmp_path_factory):
    """Each kind of store, shared by the tests that do it no harm."""
    with stores.KINDS[request.param](tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture
def url(server):
    return f"{server.url}?namespace={os.urandom(4).hex()}"


@pytest.fixture
def member(stack):
    def start(name, metadata, **settings):
        started = stores.Member(name, metadata, **settings)
        stack.enter_context(started.engine)
        return started

    return start

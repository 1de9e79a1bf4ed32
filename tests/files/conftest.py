"""Each test here runs on both I/O paths."""

import pytest
from files.disks import real_folder


@pytest.fixture
def folder():
    with real_folder() as path:
        yield path


@pytest.fixture(params=["io_uring", "threads"])
def io(request):
    return request.param


@pytest.fixture
def settings(settings, io):
    return settings | {"io_uring": io == "io_uring"}


@pytest.fixture(params=["own", "peer's"])
def owner(request, engine, make_engine):
    """The engine that has the file."""
    return engine if request.param == "own" else make_engine()

import pytest

from harness import ROOT
from shell import run


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """An installed copy of the library alone, with the debug information that abidiff reads."""
    prefix, build = tmp_path_factory.mktemp("prefix"), tmp_path_factory.mktemp("build")
    options = f"--prefix={prefix}", "--libdir=lib", "--buildtype=debug", "--werror"
    run("meson", "setup", build, ROOT, *options)
    run("meson", "install", "-C", build)
    return prefix

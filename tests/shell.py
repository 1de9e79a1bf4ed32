"""Build tools and other programs, for the tests of what gets installed."""

import os
import subprocess
import sysconfig


def run(*command, cwd=None, **variables):
    """Return the output of a command that must succeed. It finds this Python's tools first."""
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, **variables}
    env.pop("_PYXFER_LIBRARY", None)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout

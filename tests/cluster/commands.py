"""The command line, as a user runs it."""

import contextlib
import os
import subprocess
import sys

PYXFER = [sys.executable, "-m", "pyxfer"]


def run(*arguments, env=None, status=0):
    """Run the command line to its end."""
    done = subprocess.run(
        [*PYXFER, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def listener(*arguments, env=None):
    """Start a command with --listen. Its `address` is the one that it says to use."""
    command = [*PYXFER, *map(str, arguments), "--listen", "127.0.0.1:0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | (env or {}), **pipes) as process:
        try:
            process.address = next(line for line in process.stderr if "--peer" in line).split()[-1]
            yield process
        finally:
            process.kill()

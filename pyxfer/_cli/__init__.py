"""The `pyxfer` command.

A command is a module with `configure(parser)` and `main(args) -> int`, imported only when it runs.
"""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

import pyxfer

COMMANDS = {
    "demo": "move a KV cache between two processes, and check it",
    "run": "run a program with pyxfer in the place of mooncake.engine",
    "doctor": "check this host, the paths between two, or a cluster",
    "bench": "measure transfers on this host, or between two",
    "top": "watch the running engines' throughput, and what they wait for",
    "metadata-server": "serve engines' names over HTTP",
    "config": "print the flags that build a C program against this copy",
}


def load(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{command.replace('-', '_')}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 for a failure, or 2 for bad usage."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="pyxfer", description="Fast transfers between the memory of processes."
    )
    parser.add_argument("--version", action="version", version=f"pyxfer {pyxfer.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            module = load(name)
            command.description = module.__doc__
            module.configure(command)
    args = parser.parse_args(argv or ["--help"])
    logging.basicConfig(format="pyxfer: %(message)s")
    try:
        status: int = module.main(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `pyxfer doctor | head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (pyxfer.Error, OSError, ValueError, MemoryError, ModuleNotFoundError) as error:
        print(f"pyxfer {argv[0]}: {error}", file=sys.stderr)
        return 1
    return status

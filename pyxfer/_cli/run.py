"""Run a program with pyxfer in the place of `mooncake.engine`, in it and in all its children.

The rest of an installed Mooncake keeps working. Example: pyxfer run -- vllm serve MODEL ...
"""

import argparse
import os
import signal
import sys

from pyxfer.compat._shim import FOLDER, NIXL_FOLDER


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "pyxfer run [--nixl] -- COMMAND..."
    parser.add_argument("--nixl", action="store_true", help="take the place of `nixl` too")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")


def main(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        print("pyxfer run: name a program, as in: pyxfer run -- vllm serve MODEL", file=sys.stderr)
        return 2
    path = os.pathsep.join(
        filter(None, [FOLDER, args.nixl and NIXL_FOLDER, os.environ.get("PYTHONPATH")])
    )
    variables = {"PYTHONPATH": path}
    # Once set, these name the only plugins to load. To SGLang alone, an empty one is unset.
    for name, unset in ("SGLANG_PLUGINS", (None, "")), ("VLLM_PLUGINS", (None,)):
        if os.environ.get(name) not in unset and "pyxfer" not in os.environ[name].split(","):
            variables[name] = f"{os.environ[name]},pyxfer".lstrip(",")
    for number in (
        signal.SIGPIPE,
        signal.SIGXFSZ,
    ):  # Python ignores these, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        # The program takes over this process, and so its signals and its exit status.
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        print(f"pyxfer run: cannot start {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as shells do

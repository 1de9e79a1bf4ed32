"""Print the compiler and linker flags for the C library in this installation.

For example: cc main.c $(pyxfer config --cflags --libs)
"""

import argparse
import shlex
from pathlib import Path

from pyxfer import _native


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cflags", action="store_true", help="flags for the compiler")
    parser.add_argument("--libs", action="store_true", help="flags for the linker")


def main(args: argparse.Namespace) -> int:
    library = Path(_native.LIBRARY)
    flags = []
    if args.cflags or not args.libs:
        flags += [f"-I{library.parent / 'include'}"]
    if args.libs or not args.cflags:
        # A wheel holds no symbolic links, so there is no libpyxfer.so for -lpyxfer to find.
        flags += [f"-L{library.parent}", f"-l:{library.name}", f"-Wl,-rpath,{library.parent}"]
    print(shlex.join(flags))
    return 0

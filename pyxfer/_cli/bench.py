"""Measure transfers between two processes, and verify their bytes.

With no arguments it sweeps sizes and batch shapes on this host. Between two hosts, run
`pyxfer bench --listen` on one and `pyxfer bench --peer HOST` on the other.
"""

import argparse
import contextlib
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.progress import Progress, TimeElapsedColumn

import pyxfer
from pyxfer._cli import _arguments, _session, _show, _trace, _workloads
from pyxfer._cli._arguments import list_of, one_of
from pyxfer._cli._models import MODELS
from pyxfer._cli._workloads import Cell
from pyxfer._extras import require

Entry = dict[str, Any]

_SIZES = [256, 4 << 10, 64 << 10, 1 << 20, 16 << 20]
_DEFAULT_PIECES = 1 << 16
_MAX_PIECES = 1 << 24

# The flags of each kind of run, with their defaults.
_SWEEP = {
    "sizes": None,
    "shapes": _workloads.SHAPES,
    "pieces": None,
    "operations": ("write", "read"),
    "seconds": 0.2,
}
_REPLAY = {"trace": None, "model": None, "requests": None, "tp": 1, "page_size": 16}


def configure(parser: argparse.ArgumentParser) -> None:
    _session.add_arguments(parser)
    add = parser.add_argument
    add("--plot", type=Path, metavar="FILE", help="draw the result in a .png, .svg or .pdf")
    add("--memory", type=_memory, default="host", help="host (the default), cuda or cuda:N")
    add(
        "--pool",
        type=_arguments.size,
        default="128M",
        metavar="SIZE",
        help="the memory that this end registers (default %(default)s)",
    )
    add("--transports", metavar="LIST", help="those allowed, as in PYXFER_TRANSPORTS")

    add = parser.add_argument_group("sweeping (each LIST has commas)").add_argument
    add(
        "--sizes",
        type=list_of(_arguments.size),
        metavar="LIST",
        help="of a piece (default 256,4K,64K,1M,16M)",
    )
    add(
        "--shapes",
        type=list_of(one_of(*_workloads.SHAPES)),
        metavar="LIST",
        help="of a batch (default single,list,grid)",
    )
    add(
        "--pieces",
        type=list_of(_arguments.count),
        metavar="LIST",
        help=f"in a list or a grid (default: half the pool, up to {_DEFAULT_PIECES})",
    )
    add(
        "--operations",
        type=list_of(one_of("write", "read")),
        metavar="LIST",
        help="(default write,read)",
    )
    add("--seconds", type=_arguments.seconds, help="for each row (default 0.2)")

    add = parser.add_argument_group("replaying a trace").add_argument
    add("--trace", metavar="FILE", help="JSON lines with timestamp (ms) and input_length (tokens)")
    add("--model", type=one_of(*MODELS), metavar="NAME", help=", ".join(MODELS))
    add("--requests", type=_arguments.count, metavar="N", help="replay only the first N")
    add(
        "--tp",
        type=_arguments.count,
        metavar="N",
        help="move one rank's share of N (default 1)",
    )
    add(
        "--page-size",
        type=_arguments.count,
        metavar="TOKENS",
        help="(default 16)",
    )


def _memory(text: str) -> str:
    if not (match := re.fullmatch(r"(host|cpu)|(?:cuda|gpu)(?::(\d{1,4}))?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not host, cuda or cuda:N")
    return "host" if match[1] else f"cuda:{match[2] or 0}"


def _resolve_flags(args: argparse.Namespace) -> None:
    """Refuse those that would have no effect, and fill in the defaults."""
    sweep, replay = (
        ", ".join(f"--{name.replace('_', '-')}" for name in kind if vars(args)[name] is not None)
        for kind in (_SWEEP, _REPLAY)
    )
    if args.listen and (sweep or replay):
        raise ValueError(f"give {sweep or replay} to the end that runs --peer")
    if replay and not (args.trace and args.model):
        raise ValueError(f"a replay takes both --trace FILE and --model ({', '.join(MODELS)})")
    if replay and sweep:
        raise ValueError(f"a replay takes its batches from the trace: leave out {sweep}")
    for name, default in (_SWEEP | _REPLAY).items():
        setattr(args, name, getattr(args, name) or default)


def main(args: argparse.Namespace) -> int:
    _resolve_flags(args)
    if args.plot:
        require("matplotlib", "plot", "--plot")
        from pyxfer._cli import _plot

        _plot.check(args.plot)
    if args.listen:
        pool = args.memory, args.pool
        result = _session.listen("bench", args.listen, *pool, transports=args.transports)
    else:
        result = _run(args)
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        _print(result)
    if args.plot:
        _plot.save(result, _title(result), args.plot)
    if not result["verified"]:
        print("pyxfer bench: WRONG BYTES arrived", file=sys.stderr)
    return 0 if result["verified"] else 1


def _run(args: argparse.Namespace) -> Entry:
    trace = _trace.read(args.trace, args.requests) if args.trace else None
    pool, settings = (args.memory, args.pool), {"transports": args.transports}
    with contextlib.ExitStack() as stack:
        address = args.peer
        address = address or stack.enter_context(
            _session.local_listener("bench", *pool, **settings)
        )
        client = _session.Client("bench", address, *pool, **settings)
        stack.enter_context(client.engine)
        client.greet()
        result: Entry = {
            "version": pyxfer.__version__,
            "peer": args.peer,
            "memory": {"local": client.local.memory, "remote": client.remote.memory},
        }
        if trace:
            with _progress("Replaying", sum(trace.tokens)) as advance:
                shape = MODELS[args.model], args.tp, args.page_size
                replayed = _workloads.replay(client, trace, *shape, advance)
            names = {"model": args.model, "tp": args.tp, "page_size": args.page_size}
            result |= {"trace": names | replayed, "verified": replayed["verified"]}
        else:
            cells, rows = _cells(args, min(client.local.nbytes, client.remote.nbytes)), []
            with _progress("Measuring", len(cells)) as advance:
                for cell in cells:
                    rows.append(_workloads.measure(client, cell, args.seconds))
                    advance(1)
            result |= {"cells": rows, "verified": all(row["verified"] for row in rows)}
        client.finish(result)
        return result


def _cells(args: argparse.Namespace, pool: int) -> list[Cell]:
    """The default sizes give way to a small pool; sizes that were asked for must fit."""
    most = max(args.pieces or [1])
    if most > _MAX_PIECES:
        raise ValueError(f"--pieces is {most}, but may be at most {_MAX_PIECES}")
    sizes = args.sizes or [size for size in _SIZES if 2 * size * most <= pool] or _SIZES[:1]
    cells = []
    for shape in args.shapes:
        for size in sizes:
            counts = args.pieces or [max(min(pool // 2 // size, _DEFAULT_PIECES), 1)]
            for pieces in [1] if shape == "single" else counts:
                cells += [Cell(operation, shape, size, pieces) for operation in args.operations]
    if (largest := max(cells, key=lambda cell: cell.span)).span > pool:
        raise ValueError(
            f"{largest.pieces} x {_show.size(largest.piece_size)} needs --pool {largest.span} "
            f"or more at both ends, and there is {_show.size(pool)}"
        )
    return cells


@contextlib.contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Drawn only between measurements, as a thread that draws would disturb them."""
    console = _show.console(stderr=True)
    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    hidden = not console.is_terminal
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=hidden
    ) as bar:
        task = bar.add_task(label, total=total)
        update = functools.partial(bar.update, task, refresh=True)
        yield lambda amount: update(advance=amount)


def _title(result: Entry) -> str:
    rows = result.get("cells") or [result["trace"]]
    transports = " and ".join(sorted({name for row in rows for name in row["transports"]}))
    where = f"to {result['peer']}" if result["peer"] else "on one host"
    return f"{' to '.join(result['memory'].values())} memory by {transports}, {where}"


def _print(result: Entry) -> None:
    console = _show.console()
    if trace := result.get("trace"):
        rows = [
            (label, *map(_show.duration, trace[key].values()))
            for label, key in (("alone", "latency"), ("with queueing", "latency_with_queueing"))
        ]
        headings = "A request's latency", *(f"{level}>" for level in trace["latency"])
        console.print(_show.table(_title(result), headings, rows))
        summary = (
            f"{trace['requests']} requests of {trace['model']} at TP {trace['tp']}: "
            f"{_show.size(trace['bytes'])} in pieces of {_show.size(trace['piece_size'])}, "
            f"at {_show.rate(trace['bytes_per_second'])}"
        )
        console.print("", _show.text(summary), sep="\n")
        console.print(_show.text(f"NICs: {_show.shares(trace['nics'])}"))
    else:
        headings = "Shape", "Piece>", "Pieces>", "Op", "GB/s>", "p50>", "p99>", "NICs"
        console.print(_show.table(_title(result), headings, map(_row, result["cells"])))
        console.print()
    if result["verified"]:
        console.print("All bytes verified.", style="green")


def _row(cell: Entry) -> tuple[object, ...]:
    speed = f"{cell['bytes_per_second'] / 1e9:.3f}"
    return (
        *(cell["shape"], _show.size(cell["piece_size"]), cell["pieces"], cell["operation"]),
        speed if cell["verified"] else _show.text("WRONG", "bold red"),
        *(_show.duration(cell["latency"][level]) for level in ("p50", "p99")),
        _show.shares(cell["nics"]),
    )

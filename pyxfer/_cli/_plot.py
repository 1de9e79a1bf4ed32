"""Charts of the results of `pyxfer bench`."""

import os
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from pyxfer._cli import _show


def check(path: Path) -> None:
    """Refuse now what would fail after the run."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot takes a file that ends in one of: {', '.join(formats)}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--plot cannot write {path}")


def save(result: dict[str, Any], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    if "trace" in result:
        _draw_latencies(axes, result["trace"])
    else:
        _draw_sweep(axes, result["cells"])
    axes.set_title(title, parse_math=False)
    axes.set_axisbelow(True)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def _draw_sweep(axes: Axes, cells: list[dict[str, Any]]) -> None:
    lines: dict[tuple[str, str], dict[int, float]] = {}
    for cell in cells:
        repeats = sum(
            all(other[key] == cell[key] for key in ("operation", "shape", "piece_size"))
            for other in cells
        )
        shape = cell["shape"] if repeats == 1 else f"{cell['shape']} of {cell['pieces']}"
        points = lines.setdefault((shape, cell["operation"]), {})
        points[cell["piece_size"]] = cell["bytes_per_second"] / 1e9
    shapes = list(dict.fromkeys(shape for shape, _ in lines))
    for (shape, operation), points in lines.items():
        style = "o-" if operation == "write" else "s--"
        xs, ys = zip(*sorted(points.items()), strict=True)
        axes.plot(xs, ys, style, color=f"C{shapes.index(shape)}", label=f"{shape}, {operation}")
    sizes = sorted({cell["piece_size"] for cell in cells})
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, map(_show.size, sizes))
    axes.minorticks_off()
    axes.set(xlabel="Size of a piece", ylabel="GB/s", ylim=(0, None))


def _draw_latencies(axes: Axes, trace: dict[str, Any]) -> None:
    for shift, key, label in (
        (-0.2, "latency", "transfer alone"),
        (0.2, "latency_with_queueing", "with queueing"),
    ):
        places = [index + shift for index in range(len(trace[key]))]
        bars = axes.bar(places, list(trace[key].values()), 0.4, label=label)
        axes.bar_label(bars, fmt=_show.duration)
    axes.set_xticks(range(len(trace["latency"])), trace["latency"])
    axes.set(xlabel="Percentile of requests", ylabel="Seconds")

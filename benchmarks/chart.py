"""Draw the yardstick's results: chart.py RESULTS.json docs/performance.svg"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

# A bar is the fastest engine whose name has the prefix and was not taken by an earlier series.
SERIES = [
    ("pyxfer-native", "pyxfer, from NumPy arrays", "#0b4f9e"),
    ("pyxfer-nixl", "pyxfer, as NIXL's stand-in", "#2f78c4"),
    ("pyxfer", "pyxfer, as Mooncake's stand-in", "#5aa2e8"),
    ("nixl", "NIXL, best setting", "#e69f00"),
    ("mooncake", "Mooncake, best setting", "#b5482a"),
    ("limit", "The machine's limit", "#b8b8b8"),
]
WORKLOADS = {
    "ping": "4 KiB",
    "tiny": "16,384 x 256 B",
    "mla": "8,192 x 1,152 B",
    "paged": "2,048 x 32 KiB",
    "bulk": "256 MiB",
}
PATHS = {"tcp": "TCP", "local": "Same host"}


def fastest(results, op):
    """The best result for each path, workload and series."""
    best = {}
    for result in results:
        engine = result["engine"]
        # memcpy needs both pools in one address space, so it is no limit between processes.
        # vmsplice holds the caller's pages after a transfer is final, which no engine may.
        is_fair = "memcpy" not in engine and "splice" not in engine
        if result["status"] == "ok" and result["op"] == op and is_fair:
            series = next(prefix for prefix, _, _ in SERIES if engine.startswith(prefix))
            key = "tcp" if "tcp" in engine else "local", result["workload"], series
            best[key] = min(best.get(key, result), result, key=lambda each: each["p50_us"])
    return best


def draw(best, op):
    figure, grid = plt.subplots(len(PATHS), len(WORKLOADS), figsize=(11, 4.2), layout="constrained")
    legend = {}
    for row, (path, path_label) in zip(grid, PATHS.items(), strict=True):
        row[0].set_ylabel(path_label, fontweight="bold")
        for axes, (workload, title) in zip(row, WORKLOADS.items(), strict=True):
            key, unit = (
                ("p50_us", "µs, less is better") if workload == "ping" else ("gb_per_s", "GB/s")
            )
            axes.set_title(f"{title}\n{unit}", fontsize=9)
            axes.set(xticks=[], yticks=[])
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            present = [series for series in SERIES if (path, workload, series[0]) in best]
            for position, (prefix, label, colour) in enumerate(present):
                legend[label] = axes.barh(
                    -position, best[path, workload, prefix][key], color=colour
                )
                axes.bar_label(legend[label], fmt="%.3g", padding=2, fontsize=9)
            axes.margins(x=0.25)
    figure.suptitle(f"Median {op} between two processes", fontsize=11)
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=3, frameon=False, fontsize=9
    )
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what yardstick.py --json wrote")
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    parser.add_argument("--op", choices=["write", "read"], default="write")
    args = parser.parse_args()
    best = fastest(json.loads(args.results.read_bytes())["results"], args.op)
    if not best:
        parser.error(f"{args.results} holds no successful {args.op}")
    plt.rcParams["svg.hashsalt"] = "pyxfer"  # with no date, the same results give the same file
    draw(best, args.op).savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()

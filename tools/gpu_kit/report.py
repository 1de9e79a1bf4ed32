"""The kit's report: its rows, what it makes of them, and its text."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from stages import ALLOCATORS, Row, Stage

PASSED, FAILED, ON_DOUBLE = 0, 1, 3

# pyxfer's least speed-up over the fastest peer, for writes and for reads.
WORKLOADS = "ping", "tiny", "mla", "paged", "bulk"
FLOORS = {"local": (0.4, 100, 100, 50, 0.7), "tcp": (0.8, 50, 30, 5, 3)}
JUDGED = "default", "expandable"
SLOWDOWN_GOAL = 2  # percent
SHOWN_ERRORS = 30  # in the summary; the stages' tables have all


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    def line(cells: Sequence[object]) -> str:
        texts = (" ".join(str(cell).split()).replace("|", "\\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    return [line(head), "|---" * len(head) + "|", *map(line, rows), ""]


def rows_table(rows: list[Row]) -> list[str]:
    head = list(dict.fromkeys(key for row in rows for key in row))
    return table(head, ([row.get(key, "") for key in head] for row in rows)) if rows else []


def tests_table(rows: list[Row]) -> list[str]:
    """How many passed where, and then each test that did not."""
    passed = [row for row in rows if row.get("outcome") == "passed"]
    counts = Counter(tuple(place) for row in passed for place in row["runs_on"])
    others = [row for row in rows if row.get("outcome") != "passed"]
    places = [[*place, count] for place, count in sorted(counts.items())]
    lines = [f"{len(passed)} passed.", "", *table(["on", "allocator", "passed"], places)]
    return lines + rows_table([{k: v for k, v in row.items() if k != "runs_on"} for row in others])


def wrong_route(row: Row) -> str | None:
    """A fallback moves the right bytes, and so would pass for the route that was to be tried."""
    allowed = row.get("allowed") or row.get("engine", "").removeprefix("pyxfer-")
    best = "shm" if row.get("allocator") == "async" else "cuda"
    wanted = {"all": best, "local": best, "cuda": "cuda", "shm": "shm", "tcp": "tcp"}.get(allowed)
    if wanted and row.get("transport", wanted) != wanted:
        return f"carried by {row['transport'] or 'nothing'} in place of {wanted}"
    return None


def speed_ups(rows: list[Row]) -> Iterator[tuple[str, list[tuple[float | None, float]]]]:
    """For each line of the table of floors, the speed-up and the floor in each column.

    A peer counts with its best time under either allocator, as it may refuse expandable segments.
    """
    timed = [row for row in rows if "engine" in row and "us" in row]
    for (path, floors), allocator, op in itertools.product(
        FLOORS.items(), JUDGED, ("write", "read")
    ):
        cells = []
        for workload, floor in zip(WORKLOADS, floors, strict=True):
            ours, peers = [], []
            for row in timed:
                name, row_path = row["engine"].split("-")[:2]
                if (row_path, row["workload"], row["op"]) != (path, workload, op):
                    continue
                if name != "pyxfer":
                    peers.append(row["us"])
                elif row["allocator"] == allocator:
                    ours.append(row["us"])
            cells.append((min(peers) / min(ours) if ours and peers else None, floor))
        yield f"{'same host' if path == 'local' else 'TCP'}, {allocator}, {op}", cells


class Report:
    """Its file is replaced at each change, so that a run that is cut short leaves all it found."""

    def __init__(self, path: Path, stages: list[Stage], commit: str, no_gpu: str | None) -> None:
        self.path, self.stages, self.commit, self.no_gpu = path, stages, commit, no_gpu
        self.rows: dict[str, list[Row]] = {stage.name: [] for stage in stages}
        self.ends: dict[str, str] = {}
        self.save()

    def add(self, stage: Stage, row: Row) -> None:
        if error := wrong_route(row):
            row = {"error": error, **row}
        self.rows[stage.name].append(row)
        self.save()

    def end(self, stage: Stage, note: str) -> None:
        self.ends[stage.name] = note
        self.save()

    def save(self) -> None:
        lines = [f"# pyxfer {self.commit} on a GPU", "", *self.summary()]
        for stage in self.stages:
            lay_out = tests_table if stage.name == "tests" else rows_table
            lines += [f"## {stage.title}", "", *lay_out(self.rows[stage.name])]
        draft = self.path.with_suffix(".draft")
        draft.write_text("\n".join(lines), encoding="utf-8")
        draft.replace(self.path)

    def gpu(self) -> str:
        if self.no_gpu:
            return f"The GPU is the double, so no figure here is a GPU's ({self.no_gpu})."
        return "The GPU is real."

    def floors(self) -> list[tuple[str, list[tuple[float | None, float]]]]:
        if self.no_gpu or not {"yardstick", "peers"} <= set(self.ends):
            return []
        return list(speed_ups(list(itertools.chain(*self.rows.values()))))

    def errors(self) -> Iterator[str]:
        for stage in self.stages:
            if stage.optional:
                continue
            if stage.name not in self.ends:
                yield f"{stage.name}: not finished"
            for row in self.rows[stage.name]:
                if "error" in row:
                    label = [v for k, v in row.items() if isinstance(v, str) and k != "error"]
                    yield f"{' '.join([stage.name, *label])}: {row['error'][:200]}"
        if "tests" in self.ends and not self.no_gpu:
            passed = [row for row in self.rows["tests"] if row.get("outcome") == "passed"]
            for allocator in ALLOCATORS:
                if not any(["GPU", allocator] in row["runs_on"] for row in passed):
                    yield f"tests: none passed on the GPU with the {allocator} allocator"
        for line, cells in self.floors():
            for workload, (found, floor) in zip(WORKLOADS, cells, strict=True):
                if found is None:
                    yield f"floors: {line}, {workload}: not measured"
                elif found < floor:
                    yield f"floors: {line}, {workload}: {found:.3g} is under {floor}"

    def status(self) -> int:
        return FAILED if any(self.errors()) else ON_DOUBLE if self.no_gpu else PASSED

    def summary(self) -> list[str]:
        verdicts = {PASSED: "PASSED", FAILED: "FAILED", ON_DOUBLE: "REHEARSED with no error"}
        lines = [f"**{verdicts[self.status()]}.** {self.gpu()}", ""]
        if errors := [f"- {' '.join(error.split())}" for error in self.errors()]:
            more = len(errors) - SHOWN_ERRORS
            lines += [*errors[:SHOWN_ERRORS], *[f"- and {more} more"] * (more > 0), ""]
        states = [
            [name, len(rows), sum("error" in row for row in rows), self.ends.get(name, "not done")]
            for name, rows in self.rows.items()
        ]
        lines += table(["stage", "rows", "errors", ""], states)
        if floors := self.floors():
            cells = [[line, *itertools.starmap(floor_cell, found)] for line, found in floors]
            lines += table(["speed-up over the fastest peer (floor)", *WORKLOADS], cells)
        slowdowns = [row.get("slowdown_percent") for row in self.rows.get("busy", [])]
        if not self.no_gpu and (slowdowns := [one for one in slowdowns if one is not None]):
            span = f"{min(slowdowns)}% to {max(slowdowns)}%"
            lines += [f"The model slowed by {span}. The goal is under {SLOWDOWN_GOAL}%.", ""]
        return lines


def floor_cell(found: float | None, floor: float) -> str:
    if found is None:
        return f"none ({floor})"
    shown = f"{found:.0f}" if found >= 100 else f"{found:.3g}"
    return f"{shown} ({floor})" + " MISSED" * (found < floor)

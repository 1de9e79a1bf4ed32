"""Calls in the C library point down only. The objects' symbols show every call that there is."""

import collections
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT

# The lowest first. Folders on one line may not use each other.
LAYERS = [
    {"base"},
    {"topology", "memory"},
    {"transport", "control"},
    {"batch", "loop"},
    {"completion"},
    {"context"},
    {"rail"},
    {"session"},
    {"initiator", "target"},
    {"engine"},
    {"api"},
]
HEIGHTS = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}
LARGEST_CYCLE = 6
SOURCES = ROOT / "csrc"


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """For each source file, the files whose symbols it uses."""
    folder = tmp_path_factory.mktemp("objects")

    def symbols(source):
        name = str(source.relative_to(SOURCES))
        compiled = folder / name.replace("/", "-")
        flags = ["-D_GNU_SOURCE", '-DPYXFER_VERSION=""', f"-I{SOURCES}", f"-I{ROOT}/include"]
        subprocess.run(["cc", "-c", *flags, source, "-o", compiled], check=True)
        listed = subprocess.check_output(["nm", "-gP", compiled], text=True)
        return [(name, *line.split()[:2]) for line in listed.splitlines()]

    with ThreadPoolExecutor(2) as pool:
        rows = [row for rows in pool.map(symbols, SOURCES.rglob("*.c")) for row in rows]
    homes = {symbol: name for name, symbol, kind in rows if kind != "U"}
    used = collections.defaultdict(set)
    for name, symbol, kind in rows:
        if kind == "U" and symbol in homes:
            used[name].add(homes[symbol])
    return used


def points_down(user, used):
    upper, lower = user.split("/")[0], used.split("/")[0]
    return upper == lower or HEIGHTS[upper] > HEIGHTS[lower]


def reachable(calls, start):
    found, waiting = set(), [start]
    while waiting:
        new = calls.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


def test_calls_point_down_and_make_no_large_cycle(calls):
    assert "rail/rail.c" in calls["initiator/path.c"]
    assert not [(a, b) for a in calls for b in calls[a] if not points_down(a, b)]
    reach = {name: reachable(calls, name) for name in calls}
    cycles = [{b for b in reach[a] if a in reach.get(b, ())} for a in calls]
    assert not [cycle for cycle in cycles if len(cycle) > LARGEST_CYCLE]


def test_includes_point_down():
    includes = [
        (str(source.relative_to(SOURCES)), header)
        for source in SOURCES.rglob("*.[ch]")
        for header in re.findall(r'#include "(\w+/[^"]+)"', source.read_text())
    ]
    assert includes
    assert not [pair for pair in includes if not points_down(*pair)]

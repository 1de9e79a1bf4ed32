"""Takes each guard of guards.txt out of a copy of the library, and checks that its test fails.

python tests/guards.py [PART OF A NAME ...]
"""

import os
import re
import shutil
import signal
import subprocess
import sys

from harness import ROOT
from shell import run

COPY = ROOT / "build/guards"
HANG = 30  # seconds


def read_guards():
    """Gives each guard's name, its tests as a `-k` expression, and its edits."""
    for entry in (ROOT / "tests/guards.txt").read_text().split("\n\n")[1:]:
        name, tests, *lines = entry.strip().splitlines()
        edits = zip(lines[::2], lines[1::2], strict=True)
        yield name, tests.removeprefix("? "), [(old[2:], new[2:]) for old, new in edits]


def take_out(sources, edits):
    """Gives the files that the edits change. White space does not count, and neither do paths."""
    changed = {}
    for old, new in edits:
        expression = re.compile(r"\s*".join(map(re.escape, old.split())))
        places = [
            (path, text, match)
            for path, text in (sources | changed).items()
            for match in expression.finditer(text)
        ]
        if len(places) != 1:
            raise LookupError(f"{len(places)} places in csrc have: {old}")
        path, text, match = places[0]
        changed[path] = text[: match.start()] + new + text[match.end() :]
    return changed


def find_failure(files, tests):
    """Builds with these files, and says how the tests fail, if they do."""
    for path, text in files.items():
        path.write_text(text)
    run("meson", "compile", "-C", "out", cwd=COPY)
    file, _, chosen = tests.partition(" ")
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "-qx", f"tests/{file}", "-k", chosen],
        cwd=ROOT,
        env=os.environ | {"_PYXFER_LIBRARY": str(COPY / "out/csrc/libpyxfer.so.1")},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as pytest:
        try:
            output, _ = pytest.communicate(timeout=HANG)
        except subprocess.TimeoutExpired:
            os.killpg(pytest.pid, signal.SIGKILL)
            return "a hang"
    failed = re.search(r"^FAILED \S*::(\w*)", output, re.MULTILINE)
    return failed[1] if failed else "a crash" if pytest.returncode < 0 else None


def main(wanted):
    os.environ["PYTHONSAFEPATH"] = "1"
    shutil.rmtree(COPY, ignore_errors=True)
    for folder in "csrc", "include":
        shutil.copytree(ROOT / folder, COPY / folder)
    for file in "meson.build", "meson.options":
        shutil.copy(ROOT / file, COPY)
    run("meson", "setup", "-Doptimization=0", "out", cwd=COPY)
    sources = {path: path.read_text() for path in COPY.glob("csrc/**/*.[ch]")}
    changed, problems = {}, 0
    for name, tests, edits in read_guards():
        if wanted and not any(part in name for part in wanted):
            continue
        try:
            restored, changed = {path: sources[path] for path in changed}, take_out(sources, edits)
            caught = find_failure(restored | changed, tests)
            outcome = f"caught by {caught}" if caught else "NOT CAUGHT"
        except (LookupError, AssertionError) as error:
            caught, outcome = False, f"CANNOT BE TAKEN OUT: {error}"
        problems += not caught
        print(f"{name}: {outcome}", flush=True)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

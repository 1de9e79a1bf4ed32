"""Try pyxfer on this machine's GPU, with no network, and write report.md as the results come.

Without a GPU it rehearses on the driver double. The exit status is 0 if all is well on a real GPU,
1 after an error, a stage that ran out of time or a missed floor, and otherwise 3 on the double.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from report import Report
from stages import ALLOCATORS, SECONDS, Command, Row, Stage, all_stages

# In a process of its own, because a broken driver can crash or hang.
ASK_DRIVER = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
assert not hasattr(driver, "double_count"), "this driver is the double"
assert not (status := driver.cuInit(0)), f"cuInit gave {status}"
"""
ASK_DOUBLE = "import cuda_double, json; print(json.dumps(cuda_double.environment(allocator={!r})))"
# Variables that would make the run differ from the one that the report describes.
TUNING = ("PYXFER_", "_PYXFER_", "MC_", "UCX_", "NIXL_", "PYTORCH_", "PYTEST_")


def why_no_gpu() -> str | None:
    done = subprocess.run([sys.executable, "-c", ASK_DRIVER], capture_output=True, timeout=60)
    if done.returncode == 0:
        return None
    return (done.stderr.decode().splitlines() or ["the driver crashed"])[-1]


def unpack(kit: Path, scratch: Path) -> dict[str, str]:
    """Install pyxfer, the peers, and whatever else this machine lacks. Return the environment."""
    site, libraries, tree = scratch / "site", scratch / "libraries", scratch / "tree"
    shutil.copytree(kit / "tree", tree)
    with tarfile.open(kit / "peers.tar.xz") as tar:
        tar.extractall(scratch, filter="data")
    for wheel in kit.glob("pyxfer-*.whl"):
        shutil.unpack_archive(wheel, site, "zip")
    for wheel in kit.glob("wheels/*.whl"):
        if not any(importlib.metadata.distributions(name=wheel.name.partition("-")[0])):
            shutil.unpack_archive(wheel, site, "zip")
    for folder in list(site.glob("*.data/p*lib")):  # purelib and platlib
        shutil.copytree(folder, site, dirs_exist_ok=True)
    known = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True).split()
    for library in list(libraries.iterdir()):
        if library.name in known:
            library.unlink()

    env = {name: value for name, value in os.environ.items() if not name.startswith(TUNING)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    folders = site, tree / "tests", tree / "tools/gpu_kit/checks"
    return env | {
        "PYTHONPATH": search_path(*folders, env.get("PYTHONPATH")),
        "LD_LIBRARY_PATH": search_path(env.get("LD_LIBRARY_PATH"), libraries),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "TMPDIR": str(scratch),
    }


def search_path(*folders: Path | str | None) -> str:
    return os.pathsep.join(map(str, filter(None, folders)))


def time_limit(stage: Stage, later: list[Stage], left: float, scale: float) -> float:
    """A stage may take twice its budget, if that leaves each later one half of its own."""
    reserved = sum(other.budget for other in later if not other.optional) / 2
    return min(2 * stage.budget * scale, left - reserved * scale)


def lines_until(pipe: IO[bytes], deadline: float) -> Iterator[bytes]:
    rest = b""
    while (left := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left)[0]:
        if not (more := os.read(pipe.fileno(), 1 << 16)):
            yield rest
            return
        *lines, rest = (rest + more).split(b"\n")
        yield from lines


class Runner:
    def __init__(self, report: Report, tree: Path, env: dict[str, str], log: IO[str]) -> None:
        self.report, self.tree, self.env, self.log = report, tree, env, log

    def run(self, stages: list[Stage], deadline: float) -> None:
        if self.report.no_gpu:
            for stage in [stage for stage in stages if stage.needs_gpu]:
                self.report.end(stage, "left out: it needs a real GPU")
            stages = [stage for stage in stages if not stage.needs_gpu]
        scale = (deadline - time.monotonic()) / (sum(stage.budget for stage in stages) or 1)
        for number, stage in enumerate(stages):
            began = time.monotonic()
            end = began + time_limit(stage, stages[number + 1 :], deadline - began, scale)
            print(f"{stage.name}, for up to {end - began:.0f} s", flush=True)
            for done, command in enumerate(stage.commands):
                # One that hangs must leave some time for the rest.
                now, share = time.monotonic(), min(1, 1.5 / (len(stage.commands) - done))
                label = {"allocator": command.allocator} if command.allocator else {}
                with contextlib.closing(self.rows(command, now + share * (end - now))) as rows:
                    for row in rows:
                        self.report.add(stage, label | row)
            self.report.end(stage, f"took {time.monotonic() - began:.0f} s")

    def rows(self, command: Command, deadline: float) -> Iterator[Row]:
        """Run it. If it fails or prints no row, at least one row has an `error`."""
        arguments = command.arguments + (command.on_double if self.report.no_gpu else [])
        print("\n$ python", *arguments, file=self.log, flush=True)
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.tree,
            env=self.environment(command.allocator),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self.log,
            start_new_session=True,
        )
        rows: list[Row] = []
        try:
            for line in lines_until(process.stdout, deadline):
                print(text := line.decode(errors="replace"), file=self.log, flush=True)
                with contextlib.suppress(ValueError):
                    if isinstance(row := json.loads(text), dict):
                        rows.append(row)
                        yield row
            status = process.wait(max(deadline - time.monotonic(), 0))
            if status and not any("error" in row for row in rows):
                last = Path(self.log.name).read_text("utf-8", "replace").split("\n")
                yield {"error": f"it ended with {status}: {next(filter(None, reversed(last)))}"}
            elif not rows:
                yield {"error": "it gave no result: see log.txt"}
        except subprocess.TimeoutExpired:
            yield {"error": "it ran out of time"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # what it left would disturb the next
            process.stdout.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)  # a process that hangs in the driver cannot be killed

    def environment(self, allocator: str | None) -> dict[str, str]:
        if not allocator:
            return self.env
        if not self.report.no_gpu:
            return self.env | {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]}
        ask = [sys.executable, "-c", ASK_DOUBLE.format(allocator)]
        path = search_path(self.tree / "tests/gpu/torch_double", self.env["PYTHONPATH"])
        double = json.loads(subprocess.check_output(ask, env=self.env))
        return self.env | double | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}


def main() -> int:
    began, stages = time.monotonic(), all_stages()
    names = [stage.name for stage in stages]
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"only these, which then share all the time: {', '.join(names)}")
    add("--out", type=Path, help="the report's folder; by default $OUT, or build/gpu-report")
    add("--seconds", type=float, default=SECONDS, help="for the whole run")
    add("--kit", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    chosen = " ".join(args.stages).lower().replace(",", " ").split() or names
    if unknown := set(chosen) - set(names):
        parser.error(f"there is no stage {min(unknown)!r}; there are {', '.join(names)}")
    if not 0 < args.seconds < 1e6:
        parser.error("--seconds must be above 0 and under a million")
    if sys.version_info[:2] != (3, 12):
        parser.error(f"the kit is for Python 3.12, and {sys.executable} is not: set PYTHON")
    stages = [stage for stage in stages if stage.name in chosen]

    out = args.out or Path(os.environ.get("OUT") or "build/gpu-report")
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out / "report.md", stages, (args.kit / "commit").read_text(), why_no_gpu())
    print(f"Writing {report.path}. {report.gpu()}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="kit-", ignore_cleanup_errors=True) as scratch,
        open(out / "log.txt", "w", encoding="utf-8") as log,
        contextlib.suppress(KeyboardInterrupt),
    ):
        env = unpack(args.kit, Path(scratch))
        Runner(report, Path(scratch, "tree"), env, log).run(stages, began + args.seconds)
    print("", *report.summary(), f"The run took {time.monotonic() - began:.0f} s.", sep="\n")
    return report.status()


if __name__ == "__main__":
    sys.exit(main())

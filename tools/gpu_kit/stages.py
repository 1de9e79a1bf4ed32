"""What the kit runs, the most valuable evidence first."""

import os
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]

SECONDS = 510  # for the whole run
ALLOCATORS = {
    "default": "expandable_segments:False",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
YARDSTICK, CHECKS = "benchmarks/yardstick", "tools/gpu_kit/checks"
PEERS = "mooncake-local,nixl-local,mooncake-tcp,nixl-tcp,mooncake-local-pages"


@dataclass(frozen=True)
class Command:
    """Python's arguments, for a program that prints a line of JSON for each row."""

    arguments: list[str]
    allocator: str | None = None  # of torch; it labels the rows
    on_double: list[str] = field(default_factory=list)  # further arguments, for sizes that fit


@dataclass(frozen=True)
class Stage:
    name: str
    title: str
    budget: float  # its share of the run's time: seconds, in a whole run
    commands: list[Command]
    needs_gpu: bool = False  # the double cannot run it
    optional: bool = False  # its failures are reported, and are not the kit's


def script(line: str, allocator: str | None = None, on_double: str = "") -> Command:
    return Command(line.split(), allocator, on_double.split())


def yardstick(engines: str, allocator: str) -> Command:
    line = f"{YARDSTICK}/gpu_yardstick.py --engines {engines} --seconds 0.25 --timeout 30"
    return script(line, allocator, "--pool-mib 16 --seconds 0.01")


def all_stages() -> list[Stage]:
    workers = min(8, max(2, len(os.sched_getaffinity(0)) // 2))  # a test has two or more processes
    tests = (
        "-m pytest tests/gpu -p pytest_rows -p xdist -p pytest_timeout -p no:cacheprovider -q "
        f"-n {workers} --dist worksteal --timeout 80 --tb short --prefer-gpu"
    )
    kv, small = f"{YARDSTICK}/gpu_kv.py --timeout 30", "--layers 4 --tokens 251"
    busy = f"{YARDSTICK}/gpu_busy.py --seconds 1.2 --timeout 30"
    return [
        Stage("machine", "The machine", 25, [script(f"{CHECKS}/machine.py")]),
        Stage(
            "kv",
            "A KV cache between processes, every byte compared",
            50,
            [script(kv, allocator, small) for allocator in ALLOCATORS],
        ),
        Stage("tests", "tests/gpu", 120, [script(tests)]),
        Stage(
            "yardstick",
            "The yardstick: pyxfer",
            35,
            [yardstick("pyxfer-*", allocator) for allocator in ("default", "expandable")],
        ),
        Stage(
            "peers",
            "The yardstick: Mooncake and NIXL",
            70,
            [yardstick(PEERS, "default")],
            needs_gpu=True,
        ),
        Stage(
            "busy",
            "Transfers beside a model that fills the GPU",
            50,
            [script(busy, "default", "--width 128 --pool-mib 64 --seconds 0.2")],
        ),
        Stage(
            "example",
            "examples/disaggregated_llm.py --device cuda, with random weights",
            45,
            [script(f"{CHECKS}/example.py", "default")],
        ),
        Stage(
            "probe",
            "Registering, mapping and unmapping 64 large regions",
            45,
            [script(f"{CHECKS}/probe.py")],
        ),
        Stage("host", "Host memory on many cores", 20, [script(f"{CHECKS}/host_scaling.py")]),
        Stage(
            "peers-expandable",
            "The yardstick: Mooncake and NIXL with expandable segments, which they may refuse",
            50,
            [yardstick(PEERS, "expandable")],
            needs_gpu=True,
            optional=True,
        ),
    ]

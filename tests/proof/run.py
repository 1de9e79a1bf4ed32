"""Builds the library with sanitizers, and runs the checks of docs/testing.md side by side."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from verbs_double import Fabric

import cuda_double
from harness import ROOT
from rdma.sysfs_trees import host_with_a_nic_per_gpu

BUILD = ROOT / "build/proof"
FUZZERS = sorted(path.stem for path in Path(__file__).parent.glob("fuzz_*.c"))
CORES = len(os.sched_getaffinity(0))
RUNTIMES = {
    "address": ("clang", f"libclang_rt.asan-{os.uname().machine}.so"),
    "thread": ("gcc", "libtsan.so"),
}
# A process takes a second to start under a sanitizer, so the short run has few tests that need one.
SOME_TESTS = [
    *(f"tests/test_{name}.py" for name in ("waiting", "request_parts")),
    "tests/test_closing.py::test_a_closed_engine_in_a_cycle_of_garbage_is_not_used_once_freed",
    "tests/test_fences.py::test_a_sender_frozen_in_mid_write_writes_nothing_after_a_fence",
]

# These sanitizers are older than kernels that randomize 32 bits of an address.
FIXED_LAYOUT = ["setarch", "-R"]
if subprocess.run([*FIXED_LAYOUT, "true"], capture_output=True).returncode:
    FIXED_LAYOUT = []


def preloading(sanitizer):
    """Variables that make Python, and its children, use a sanitized library."""
    compiler, name = RUNTIMES[sanitizer]
    runtime = subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
    library = BUILD / sanitizer / "libpyxfer.so.1"
    return {
        "LD_PRELOAD": f"{runtime} {library}",  # the library starts TSan, which a shell needs
        "_PYXFER_LIBRARY": library,
        # Python never frees some memory. The C programs look for leaks.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "TSAN_OPTIONS": "halt_on_error=1:die_after_fork=0:allocator_may_return_null=1",
    }


def list_checks(full, scratch):
    """Gives each check's name, command and variables, the slowest first."""
    chaos = [sys.executable, "tests/chaos.py", *([] if full else ["--seed=1"]), "--seconds"]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--durations=5"]
    pytest += ["--capture=sys"]  # or a sanitizer's report would be lost with the process
    pytest += ["--timeout=600"] if full else SOME_TESTS
    for sanitizer in RUNTIMES:
        yield f"tests-{sanitizer}", pytest, preloading(sanitizer)
    for transport in ("tcp", "shm"):
        for repeats, mode in [(30 if full else 2, "once"), (3 if full else 1, "persist")]:
            command = [BUILD / "address/failures", transport, repeats, mode]
            yield f"failures-{transport}-{mode}", command, {}
            if (transport, mode) == ("tcp", "once"):
                yield f"failures-encrypted-{mode}", command, {"PYXFER_ENCRYPT": "yes"}
    yield "chaos", [*chaos, 60 if full else 12], {}
    yield "chaos-address", [*chaos, 60 if full else 5], preloading("address")
    for sanitizer in ("thread", "address"):
        command = [BUILD / sanitizer / "stress", 120 if full else 6]
        yield f"stress-{sanitizer}", command, {"TSAN_OPTIONS": "halt_on_error=1"}
    doubles = Fabric(host_with_a_nic_per_gpu(scratch)).environment(cuda_double.environment())
    for fuzzer in FUZZERS:
        corpus = BUILD / "corpus" / fuzzer
        corpus.mkdir(parents=True, exist_ok=True)
        options = "-max_total_time=600" if full else "-max_total_time=5 -seed=1"
        options += " -max_len=512 -len_control=0 -entropic=0 -timeout=60"
        findings = f"-artifact_prefix={BUILD}/{fuzzer}-"
        yield fuzzer, [BUILD / "address" / fuzzer, *options.split(), findings, corpus], doubles


def run_check(check):
    name, command, variables = check
    log, started = BUILD / f"{name}.log", time.monotonic()
    settings = [f"{key}={value}" for key, value in variables.items()]
    with log.open("w") as output:
        status = subprocess.call(
            [*FIXED_LAYOUT, "env", *settings, *map(str, command)],
            cwd=ROOT,
            env=os.environ | {"UBSAN_OPTIONS": "print_stacktrace=1", "PYTHONSAFEPATH": "1"},
            stdout=output,
            stderr=output,
        )
    lines = log.read_text(errors="replace").splitlines()
    verdict = f"FAILED, see {log}" if status else "passed"
    shown = "\n".join(f"    {line}" for line in lines[-120 if status else -1 :])
    print(f"{name}: {verdict} ({time.monotonic() - started:.0f} s)\n{shown}", flush=True)
    return not status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the checks whose names start like this")
    parser.add_argument("--full", action="store_true", help="all tests, and long runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        checks = list(list_checks(arguments.full, Path(scratch)))
        chosen = [check for check in checks if check[0].startswith(tuple(arguments.names or [""]))]
        if not chosen:
            parser.error(f"the checks are: {', '.join(check[0] for check in checks)}")
        needed = [variables.get("_PYXFER_LIBRARY", command[0]) for _, command, variables in chosen]
        targets = {Path(path).relative_to(ROOT) for path in needed if path != sys.executable}
        if targets:
            make = ["make", "-s", f"-j{CORES}", "-f", "tests/proof/Makefile", *sorted(targets)]
            subprocess.run(make, cwd=ROOT, env=os.environ | {"MAKEFLAGS": ""}, check=True)
        # Injected failures mostly wait for deadlines, so they need no core of their own.
        with ThreadPoolExecutor(CORES) as working, ThreadPoolExecutor() as waiting:
            runs = [
                (waiting if check[0].startswith("failures") else working).submit(run_check, check)
                for check in chosen
            ]
        return 0 if all(run.result() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())

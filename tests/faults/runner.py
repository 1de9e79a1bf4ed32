"""Runs scenarios, each in a network namespace of its own."""

from __future__ import annotations

import argparse
import json
import os
import resource
import signal
import subprocess
import tempfile
from pathlib import Path

from faults import data, load, peers, process  # noqa: F401  (they fill SCENARIOS)
from faults.common import (
    LIMIT,
    NETNS_VAR,
    SELF,
    Failure,
    now,
    require_private_network,
)
from faults.lab import (
    SCENARIOS,
    Lab,
    on_wire,
    tool,
)
from faults.worker import serve

MODULE = "pyxfer.compat.mooncake"


def conduct(module: str, name: str, scratch: Path, logs: Path) -> None:
    """Run one scenario inside its namespace and print [passed, evidence]."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    lab = Lab(module, scratch, logs, SCENARIOS[name].deadline)
    try:
        tool("ip", "link", "set", "lo", "up")
        verdict = [True, SCENARIOS[name].run(lab)]
    except Failure as exc:
        verdict = [False, str(exc)]
    except (OSError, RuntimeError, subprocess.SubprocessError) as exc:
        verdict = [False, f"harness or environment error: {exc!r}"]
    finally:
        lab.close()
    print(json.dumps(verdict))


def isolate(module: str, name: str, transports: str, logs: Path | None) -> tuple[bool, str]:
    """Run one scenario in a new network namespace."""
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env["PYXFER_TRANSPORTS"] = transports
    tests = str(Path(__file__).resolve().parents[1])
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [tests, env.get("PYTHONPATH")]))
    env[NETNS_VAR] = os.readlink("/proc/self/ns/net")
    unshare = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-r", "-n"]
    with tempfile.TemporaryDirectory(prefix="faults-") as scratch:
        log_dir = logs / name if logs else Path(scratch)
        log_dir.mkdir(parents=True, exist_ok=True)
        command = [*unshare, *SELF, "--module", module, "--conduct", name]
        with subprocess.Popen(
            [*command, "--scratch", scratch, "--logs", str(log_dir)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=env,
            start_new_session=True,
        ) as proc:
            try:
                out, err = proc.communicate(timeout=LIMIT)
            except subprocess.TimeoutExpired:
                return False, f"no verdict within {LIMIT:.0f} s"
            finally:
                if proc.returncode is None:  # the group holds only this scenario's processes
                    os.killpg(proc.pid, signal.SIGKILL)
    if proc.returncode != 0:
        return False, f"harness or environment error: {err.strip().splitlines()[-1:]}"
    passed, evidence = json.loads(out)
    return passed, evidence


def main() -> int:
    parser = argparse.ArgumentParser(description="Black-box fault suite for TransferEngine.")
    parser.add_argument("--module", default=MODULE, help="module that provides TransferEngine")
    parser.add_argument("--only", help="comma-separated scenario names")
    parser.add_argument("--list", action="store_true", help="list the scenarios and exit")
    parser.add_argument("--logs", type=Path, help="keep each process's output in this folder")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--conduct", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.setdefault("PYXFER_TRANSPORTS", "tcp")

    if args.worker or args.conduct:
        require_private_network()
        if args.worker:
            serve(args.module)
        else:
            conduct(args.module, args.conduct, args.scratch, args.logs)
        return 0

    names = [n.strip() for n in args.only.split(",")] if args.only else list(SCENARIOS)
    if unknown := [n for n in names if n not in SCENARIOS]:
        parser.error(f"unknown scenarios: {unknown}")
    if args.list:
        for name in names:
            note = " (tcp only)" if SCENARIOS[name].tcp_only else ""
            print(f"{name:22}{SCENARIOS[name].run.__doc__}{note}")
        return 0

    results, began = [], now()
    for name in names:
        if SCENARIOS[name].tcp_only and not on_wire():
            print(f"SKIP {name:22}tcp only", flush=True)
            continue
        start = now()
        passed, evidence = isolate(args.module, name, os.environ["PYXFER_TRANSPORTS"], args.logs)
        results.append(passed)
        word = "PASS" if passed else "FAIL"
        print(f"{word} {name:22}{now() - start:4.1f}s  {evidence}", flush=True)
    print(f"{now() - began:.0f} s; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1

"""The GPU kit's runner and report, and the benchmarks that it runs, on the driver double."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import cuda_double
from harness import PATIENCE, ROOT, eventually

sys.path.append(str(ROOT / "tools/gpu_kit"))

import report as reports
import run as runner
from stages import SECONDS, Command, Stage, all_stages

YARDSTICK = ROOT / "benchmarks/yardstick"
pytestmark = pytest.mark.timeout(400)  # some import torch


def stage(name, code="", budget=1, **more):
    return Stage(name, name, budget, [Command(["-uc", code])], **more)


@pytest.fixture
def run(tmp_path):
    def run(*stages, seconds=PATIENCE, no_gpu=None, env=()):
        report = reports.Report(tmp_path / "report.md", list(stages), "commit", no_gpu)
        with open(tmp_path / "log.txt", "w") as log:
            each = runner.Runner(report, tmp_path, os.environ | dict(env), log)
            each.run(list(stages), time.monotonic() + seconds)
        return report

    return run


ROW = """print('noise'); print(7); print('{"found": "a|b"}')"""


@pytest.mark.parametrize(("no_gpu", "status"), [(None, 0), ("no driver", 3)])
def test_only_a_real_gpu_can_pass(run, no_gpu, status):
    report = run(stage("first", ROW), stage("peers", ROW, needs_gpu=True), no_gpu=no_gpu)
    assert report.status() == status
    assert report.path.read_text().count("| a\\|b |") == (1 if no_gpu else 2)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        (ROW + "; raise SystemExit(5)", "ended with 5"),
        ("pass", "no result"),
        ("""print('{"error": "wrong bytes"}', end='')""", "wrong bytes"),
        ("""print('{"engine": "pyxfer-local", "transport": "shm"}')""", "shm in place of cuda"),
        ("""print('{"allowed": "all", "transport": "cuda+tcp"}')""", "tcp in place of cuda"),
    ],
)
def test_an_error_fails_the_run_and_later_stages_go_on(run, code, error):
    report = run(stage("bad", code), stage("good", ROW))
    assert report.status() == 1 and report.rows["good"] == [{"found": "a|b"}]
    assert [line for line in report.summary() if line.startswith("- bad") and error in line]
    assert run(stage("bad", code, optional=True)).status() == 0


def test_a_stage_that_hangs_is_cut_with_its_children_and_keeps_its_rows(run):
    code = """
import os, time
if pid := os.fork():
    print(f'{{"child": {pid}}}')
time.sleep(600)
"""
    report = run(stage("hangs", code), stage("next", ROW, budget=29), seconds=PATIENCE)
    row, last = report.rows["hangs"]
    assert last == {"error": "it ran out of time"} and report.rows["next"] == [{"found": "a|b"}]

    def has_ended():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return "zombie" in Path(f"/proc/{row['child']}/status").read_text()
        return True

    eventually(has_ended)


def test_the_report_is_on_disk_while_a_stage_runs_and_says_that_it_is_unfinished(run):
    code = f"""
import json, time
{ROW}
while "a\\\\|b" not in (text := open("report.md").read()):
    time.sleep(0.01)
print(json.dumps({{"seen": text}}))
"""
    seen = run(stage("first", code)).rows["first"][-1]["seen"]
    assert "FAILED" in seen and "first: not finished" in seen


def test_a_run_in_which_every_stage_hangs_ends_in_time_and_tries_them_all():
    stages, left = all_stages(), SECONDS
    scale = SECONDS / sum(one.budget for one in stages)
    for number, one in enumerate(stages):
        limit = runner.time_limit(one, stages[number + 1 :], left, scale)
        assert one.optional or limit >= 0.499 * one.budget * scale
        left -= limit
    assert left >= 0 and SECONDS < 9 * 60


def test_the_double_is_not_taken_for_a_gpu(monkeypatch):
    for name, value in cuda_double.environment().items():
        monkeypatch.setenv(name, value)
    assert "is the double" in runner.why_no_gpu()


def judge(tmp_path, change):
    """The errors of a yardstick in which pyxfer is just over every floor, after `change(row)`."""
    stages = [stage("yardstick"), stage("peers")]
    report = reports.Report(tmp_path / "report.md", stages, "commit", None)
    for (path, floors), op in itertools.product(reports.FLOORS.items(), ["write", "read"]):
        for workload, floor in zip(reports.WORKLOADS, floors, strict=True):
            for name, allocator, us in (
                ("pyxfer", "default", 990 / floor),
                ("pyxfer", "expandable", 990 / floor),
                ("nixl", "default", 1000),
                ("mooncake", "default", 5000),
            ):
                cell = {"engine": f"{name}-{path}", "workload": workload, "op": op}
                if row := change(cell | {"allocator": allocator, "us": us}):
                    report.rows[stages[name != "pyxfer"].name].append(row)
    for one in stages:
        report.end(one, "done")
    return list(report.errors())


def test_each_floor_is_judged_against_the_fastest_peer(tmp_path):
    def slow(row):
        cell = row["engine"], row["allocator"], row["workload"], row["op"]
        return row | {"us": 34} if cell == ("pyxfer-tcp", "expandable", "mla", "read") else row

    assert judge(tmp_path, lambda row: row) == []
    assert judge(tmp_path, slow) == ["floors: TCP, expandable, read, mla: 29.4 is under 30"]
    assert "29.4 (30) MISSED" in (tmp_path / "report.md").read_text()
    alone = judge(tmp_path, lambda row: row["engine"].startswith("pyxfer") and row)
    assert len(alone) == 40 and all(error.endswith("not measured") for error in alone)


def test_tests_give_rows_and_must_pass_on_the_gpu_with_each_allocator(run, tmp_path):
    (tmp_path / "test_some.py").write_text("""
import pytest

@pytest.fixture
def crashes_at_its_end():
    yield
    assert False, "the child crashed"

def test_passes(record_property):
    record_property("runs_on", ("GPU", "default"))
    record_property("runs_on", ("double", "async"))

def test_fails(crashes_at_its_end, record_property):
    record_property("runs_on", ("GPU", "expandable"))
""")
    command = Command(["-m", "pytest", "-p", "pytest_rows", "-p", "xdist", "-n", "1"])
    env = {"PYTHONPATH": str(ROOT / "tools/gpu_kit/checks"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    failed, *untried = run(Stage("tests", "", 1, [command]), env=env).errors()
    assert "test_fails" in failed and "the child crashed" in failed
    assert [error.split()[-2] for error in untried] == ["expandable", "async"]


def on_double(tmp_path, script, arguments, before=""):
    """Run a benchmark, after some code of the test's. Return its exit status and its rows."""
    (tmp_path / "main.py").write_text(f"import {script}\n{before}\n{script}.main()")
    path = f"{ROOT / 'tests/gpu/torch_double'}:{YARDSTICK}"
    env = os.environ | cuda_double.environment() | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, tmp_path / "main.py", *arguments.split()]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


def test_the_gpu_yardstick_names_transports_and_fails_on_one_missing_byte(tmp_path):
    short_reads_on_tcp = """
import os
def move(api, op, here, there, sizes, move=gpu_yardstick.MooncakeApi.move):
    short = op == "read" and os.environ["PYXFER_TRANSPORTS"] == "tcp"
    move(api, op, here, there, [*sizes[:-1], sizes[-1] - short])
gpu_yardstick.MooncakeApi.move = move
"""
    arguments = "--engines pyxfer-* --workloads tiny --pool-mib 8 --seconds 0.01"
    status, (*good, bad) = on_double(tmp_path, "gpu_yardstick", arguments, short_reads_on_tcp)
    assert [row["transport"] for row in good] == ["cuda", "cuda", "tcp"]
    assert status == 1 and "WRONG BYTES in the destination: 1 of" in bad["error"]


def test_the_kv_check_fails_on_one_missing_token(tmp_path):
    short_fetches = """
import pyxfer
def fetch(*arguments, tokens, fetch=pyxfer.KVCache.fetch):
    return fetch(*arguments, tokens=tokens - 1)
pyxfer.KVCache.fetch = fetch
"""
    status, rows = on_double(tmp_path, "gpu_kv", "--layers 2 --tokens 40", short_fetches)
    assert [row.get("transport") for row in rows] == ["cuda", "cuda", None, "tcp", "tcp", None]
    assert status == 1 and "WRONG BYTES in K of layer 0" in rows[2]["error"]


def test_the_host_yardstick_fails_if_an_engine_does():
    command = [sys.executable, YARDSTICK / "yardstick.py", "--engines", "pyxfer-tcp", "--idle", "0"]
    hurried = ["--timeout", "0", "--seconds", "0.001"]
    done = subprocess.run([*command, *hurried], capture_output=True, text=True)
    assert done.returncode == 1 and "pyxfer-tcp: timeout" in done.stderr

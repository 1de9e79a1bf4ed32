"""A pytest plug-in that prints a row for each test as it ends, so that a cut run keeps them."""

import json
import os
import sys

import pytest

rows: dict[str, dict[str, object]] = {}
output = None


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--prefer-gpu", action="store_true", help="with a GPU, skip the double's tests"
    )


def pytest_configure(config: pytest.Config) -> None:
    """Nothing is captured at this point. Workers leave the printing to their controller."""
    global output
    output = None if hasattr(config, "workerinput") else os.fdopen(os.dup(1), "w")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """This comes for a test's set-up, its call and its teardown, any of which may fail."""
    if not output:
        return
    row = rows.setdefault(report.nodeid, {"test": report.nodeid, "outcome": "passed"})
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        row["outcome"] = "failed"
        row.setdefault("error", (crash.message if crash else report.longreprtext)[:500])
        print(report.nodeid, report.longreprtext, report.capstderr, sep="\n", file=sys.stderr)
    elif report.skipped:
        row["outcome"] = "skipped"
    if report.when not in ("setup", "call"):  # or its worker has crashed
        places = {tuple(value) for name, value in report.user_properties if name == "runs_on"}
        print("\n" + json.dumps(row | {"runs_on": sorted(places)}), file=output, flush=True)

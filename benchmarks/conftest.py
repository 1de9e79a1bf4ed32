"""Prints what the benchmarks record besides time, such as rates, memory and percentiles."""

import pytest

_recorded = {}


@pytest.fixture(autouse=True)
def record_extra_info(request, benchmark):
    yield
    _recorded[request.node.name] = benchmark.extra_info


def pytest_terminal_summary(terminalreporter):
    for name, figures in _recorded.items():
        if figures:
            text = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
            terminalreporter.write_line(f"{name:<56} {text}")

"""Each fault scenario, on TCP and on shared memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from faults.lab import SCENARIOS
from faults.runner import MODULE, isolate

# These spend their time waiting for a deadline, so they run beside the others.
SLEEPERS = {
    "etcd_absent",
    "etcd_dies",
    "frozen_async_poll",
    "frozen_first_contact",
    "idle_cpu",
    "late_read",
    "late_write",
    "packet_loss",
    "target_frozen",
}
CASES = [
    (name, transport)
    for transport in ("tcp", "shm")
    for name, scenario in SCENARIOS.items()
    if transport == "tcp" or not scenario.tcp_only
]


@pytest.fixture(scope="module")
def verdict(request, tmp_path_factory):
    """Start the selected sleepers, and give a function that waits for any scenario's verdict."""

    def run(name, transport):
        logs = tmp_path_factory.getbasetemp() / f"faults-{transport}"
        passed, evidence = isolate(MODULE, name, transport, logs)
        return passed, f"{evidence} (logs in {logs / name})"

    items = [item for item in request.session.items if item.module is request.module]
    selected = [(item.callspec.params["name"], item.callspec.params["via"]) for item in items]
    tmp_path_factory.getbasetemp()  # made once, before the threads ask
    if hasattr(request.config, "workerinput"):  # pytest-xdist does the overlapping
        selected = []
    pool = ThreadPoolExecutor(3)
    started = {case: pool.submit(run, *case) for case in selected if case[0] in SLEEPERS}
    yield lambda *case: started[case].result() if case in started else run(*case)
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize(("name", "via"), sorted(CASES, key=lambda case: case[0] in SLEEPERS))
def test_scenario(verdict, name, via):
    passed, evidence = verdict(name, via)
    assert passed, f"{SCENARIOS[name].run.__doc__} But: {evidence}"

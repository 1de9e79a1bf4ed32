"""`pyxfer run --nixl`, UCX's settings, the address, and back ends that pyxfer lacks."""

import os
import subprocess
import sys

import pytest

from harness import ISOLATED, ROOT
from pyxfer.compat.nixl import _backends, _settings, nixl_agent, nixl_agent_config, nixlBind
from rdma.sysfs_trees import Host

RUN = [sys.executable, "-m", "pyxfer", "run"]


def python(code, *prefix, **variables):
    env = {name: value for name, value in (os.environ | variables).items() if value is not None}
    done = subprocess.run(
        [*prefix, sys.executable, "-c", code], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_contract_holds(monkeypatch):
    monkeypatch.delenv("PYXFER_LISTEN")
    script = ROOT / "tests/frameworks/nixl_contract.py"
    command = [*ISOLATED, *RUN, "--nixl", "--", sys.executable, script, "--better"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "17 passed" in done.stdout, done.stdout + done.stderr


def test_run_takes_nixls_place_only_if_asked(tmp_path):
    (tmp_path / "nixl").mkdir()
    (tmp_path / "nixl/__init__.py").write_text("nixl_agent = 'theirs'")
    path = {"PYTHONPATH": str(tmp_path)}
    python("import nixl; assert nixl.nixl_agent == 'theirs'", *RUN, "--", **path)
    code = """
import importlib.util, mooncake.engine, nixl._bindings, nixl._utils, pyxfer.compat.nixl as ours
from nixl._api import nixl_agent, nixl_xfer_handle, nixlBind
from nixl.logging import get_logger
assert importlib.util.find_spec("nixl") and nixl.nixl_agent is nixl_agent is ours.nixl_agent
assert nixlBind.nixlXferTelemetry is nixl._bindings.nixlXferTelemetry
nixl._utils.free_passthru(nixl._utils.malloc_passthru(8))
"""
    python(code, *RUN, "--nixl", "--", **path)


@pytest.mark.parametrize(
    "commands, variables, host",
    [
        ("addr add 10.9.0.1/24 dev v0; route add default dev v0", {}, "10.9.0.1"),
        ("addr add 2001:db8::1/64 dev v0 nodad", {}, "[2001:db8::1]"),
        (
            "addr add 10.9.0.1/24 dev v0; addr add 10.8.0.1/24 dev v1; route add default dev v0",
            {"UCX_NET_DEVICES": "lo, V1, "},
            "10.8.0.1",
        ),
    ],
)
def test_an_address_is_chosen_and_named(commands, variables, host):
    steps = f"link add v0 type veth peer name v1; link set v0 up; link set v1 up; {commands}"
    code = f"""
import os, subprocess
from pyxfer.compat.nixl import nixl_agent
for step in {steps!r}.split(";"):
    subprocess.run(["ip", *step.split()], check=True, env={{"PATH": os.defpath + ":/usr/sbin"}})
a, b = nixl_agent("a"), nixl_agent("b")
a.add_remote_agent(b.get_agent_metadata())
a._open.remotes.require("b").submitter.submit(16, (0, 0, 0, 0, 0)).wait()
"""
    assert f"'b' at {host}:" in python(code, *ISOLATED, PYXFER_LISTEN=None, **variables).stderr


@pytest.mark.parametrize(
    "variables, parameters, wanted",
    [
        ({"UCX_TLS": " TCP , cuda_copy,"}, {}, {"transports": "tcp"}),
        ({"UCX_TLS": "rc_x,sm,cuda_ipc,ud:aux"}, {}, {"transports": "cuda,shm,rdma"}),
        ({"UCX_TLS": "^cuda_ipc,ud,cma"}, {}, {"transports": "shm,rdma,tcp"}),
        ({"UCX_TLS": "^cuda_ipc", "PYXFER_ENCRYPT": "On"}, {}, {"transports": "shm,tcp"}),
        ({"UCX_TLS": "all", "UCX_NET_DEVICES": "all", "UCX_IB_GID_INDEX": "auto"}, {}, {}),
        ({"UCX_TLS": "tcp", "PYXFER_TRANSPORTS": "shm"}, {}, {}),
        ({"UCX_NET_DEVICES": "a0:1,a1:1"}, {"device_list": "a1"}, {"devices": "a0:1,a1:1"}),
        ({"UCX_IB_PCI_RELAXED_ORDERING": "N"}, {}, {"rdma_relaxed_ordering": "no"}),
        ({"UCX_TCP_PORT_RANGE": "15000-15100"}, {}, {"ports": "15000-15100"}),
        ({"UCX_NET_DEVICES": "^a0:1"}, {}, {"devices": "^a0:1"}),
        ({}, {"device_list": "a0, a1"}, {"devices": "a0,a1"}),
        ({"UCX_NET_DEVICES": "lo"}, {}, {"interfaces": "lo", "transports": "cuda,shm,tcp"}),
        ({"UCX_IB_GID_INDEX": "3", "UCX_IB_SL": "1"}, {}, {"gids": "3", "rdma_service_level": "1"}),
    ],
)
def test_settings_for_ucx_are_obeyed(monkeypatch, tmp_path, caplog, variables, parameters, wanted):
    host = Host(tmp_path)
    host.nic("a0"), host.nic("a1")
    for name, value in (variables | {"PYXFER_SYSFS": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    assert _settings.translate(parameters)[0] == wanted
    assert ("no effect" in caplog.text) == bool(variables and parameters)


def test_other_settings_are_named_once(make_side, monkeypatch, tmp_path, caplog):
    variables = {"UCX_RNDV_THRESH": "0", "UCX_TLS": "gga", "UCX_NET_DEVICES": "mlx5_9:1"}
    for name, value in (variables | {"PYXFER_SYSFS": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    for name in "ab":
        make_side(name, num_threads=4, enable_listen_thread=True)
    for name in "UCX_RNDV_THRESH", "UCX_TLS", "mlx5_9:1", "num_threads", "enable_listen_thread":
        assert caplog.text.count(name) == 1, name


def test_a_wrong_setting_is_blamed_on_its_variable(monkeypatch):
    monkeypatch.setenv("UCX_IB_SL", "99")
    with pytest.raises(nixlBind.nixlBackendError, match="UCX_IB_SL sets rdma_service_level"):
        nixl_agent("a")


def test_libfabric_is_answered_to(a, make_side):
    b = make_side("b", backends=["LIBFABRIC"])
    a.agent.add_remote_agent(b.offer())
    assert a.agent.query_xfer_backend(a.run(a.make("WRITE", b))) == "UCX"
    with pytest.raises(nixlBind.nixlNotSupportedError, match="get_agent_metadata"):
        a.agent.fetch_remote_metadata("b", "127.0.0.1", 1)


def test_without_nixl_a_lacking_back_end_is_named(monkeypatch):
    monkeypatch.setattr(_backends, "_installed", lambda: None)
    monkeypatch.setattr(_backends, "foreign", _backends.foreign.__wrapped__)
    agent = nixl_agent("store", nixl_agent_config(backends=["GDS"]))
    for call in lambda: agent.create_backend("GDS"), agent.get_agent_metadata:
        with pytest.raises(nixlBind.nixlNotFoundError, match=r"'GDS'.*NIXL is not installed"):
            call()


HAND_OVER = """
import numpy as np, os, sys
from pyxfer.compat.nixl import _backends, nixl_agent, nixl_agent_config, nixlBind
del _backends.SERVED["POSIX"]  # the one of NIXL's storage back ends that needs no hardware

data, fd = np.arange(4096, dtype=np.uint8), os.open(os.environ["FILE"], os.O_RDWR | os.O_CREAT)
for backends in [], ["POSIX"]:
    agent = nixl_agent("store", nixl_agent_config(backends=backends))
    assert "POSIX" in agent.get_plugin_list()
    if not backends:
        agent.create_backend("POSIX")
    here = agent.register_memory([(data.ctypes.data, 4096, 0, "")], "DRAM")
    there = agent.register_memory([(0, 4096, fd, "")], "FILE")
    assert isinstance(there, nixlBind.nixlRegDList) and not agent._opened
    handle = agent.initialize_xfer("WRITE", here.trim(), there.trim(), "store")
    agent.transfer(handle)
    while agent.check_xfer_state(handle) == "PROC":
        pass
    assert os.pread(fd, 4096, 0) == data.tobytes()
    os.ftruncate(fd, 0)
    agent.deregister_memory(there)
    try:
        agent.deregister_memory(there)
    except nixlBind.nixlNotFoundError:
        print("ours")
"""


def test_an_installed_nixl_gets_the_back_ends_that_pyxfer_lacks(tmp_path):
    assert python(HAND_OVER, *ISOLATED, FILE=str(tmp_path / "file")).stdout.count("ours") == 2

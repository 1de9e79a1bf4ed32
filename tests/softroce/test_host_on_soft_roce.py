"""What the kernel's RDMA stack makes of a fork, and what the doctor makes of that stack."""

import json
import os
import signal
import subprocess

import pytest

import pyxfer
from harness import KIB, eventually
from pyxfer._cli import main
from rdma.pairs import fork_a_sleeper

pytestmark = pytest.mark.usefixtures("transport")


def queue_pairs():
    """Those of host B, by the kernel's account."""
    env = {"PATH": os.defpath + ":/usr/sbin:/sbin"}
    listed = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", "qp"], env=env))
    return [qp for qp in listed if qp["type"] == "RC" and qp["ifname"].startswith("b")]


def test_a_killed_parent_takes_no_writes_while_its_child_lives(stack, engine, make_node):
    node = make_node()
    node.register("pool", 4 * KIB)
    peer = engine.connect(node.address)
    local, remote = engine.register(bytearray(4 * KIB)), peer.region("pool")
    peer.write(local, remote).wait()
    stack.callback(os.kill, node.call(fork_a_sleeper), signal.SIGKILL)
    peer.write(local, remote).wait()
    assert queue_pairs()
    node.kill()
    with pytest.raises(pyxfer.Error):
        peer.write(local, remote, timeout=2).wait()
    eventually(lambda: not queue_pairs(), 10)


def test_the_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    nics = {nic["name"]: nic for nic in result["rdma"]["nics"] if nic["used"]}
    assert list(nics) == ["a0", "a1", "b0", "b1"]
    assert (nics["b1"]["mtu"], nics["b1"]["gids"][0]["address"]) == (4096, "10.77.0.21")
    assert [(t["routes"]["rdma"], t["error"]) for t in result["trials"]] == [("direct", None)]
    assert {finding["level"] for finding in result["findings"]} <= {"ok", "note"}

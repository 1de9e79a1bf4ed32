"""What the kernel's RDMA stack makes of a fork, and what the doctor makes of that stack."""

import json
import os
import signal
import subprocess

import pytest

import pyxfer
from harness import KIB, MIB, eventually
from pyxfer._cli import _session, main
from rdma.pairs import fork_a_sleeper


def queue_pairs():
    """Those of host B, by the kernel's account."""
    env = {"PATH": os.defpath + ":/usr/sbin:/sbin"}
    listed = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", "qp"], env=env))
    return [qp for qp in listed if qp["type"] == "RC" and qp["ifname"].startswith("b")]


def test_a_killed_parent_takes_no_writes_while_its_child_lives(transport, stack, engine, make_node):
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


def test_the_doctor(transport, capsys):
    assert main(["doctor", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    nics = {nic["name"]: nic for nic in result["rdma"]["nics"] if nic["used"]}
    assert list(nics) == ["a0", "a1", "b0", "b1"]
    assert (nics["b1"]["mtu"], nics["b1"]["gids"][0]["address"]) == (4096, "10.77.0.21")
    assert [(t["routes"]["rdma"], t["error"]) for t in result["trials"]] == [("direct", None)]
    assert {finding["level"] for finding in result["findings"]} <= {"ok", "note"}


def test_the_doctor_finds_the_pairs_that_work(fabric, make_node, monkeypatch, capsys):
    fabric.build("rails-drop")
    node = make_node("pyxfer-doctor", probe_all=True)
    node.call(lambda here: setattr(here, "end", _session.Listener(here.engine, "host", 4 * MIB)))
    node.start(lambda here: here.end.serve())
    monkeypatch.setenv("PYXFER_TRANSPORTS", "rdma")
    monkeypatch.setenv("PYXFER_DEVICES", "a")
    assert main(["doctor", "--peer", node.address, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    states = {(pair["local"], pair["remote"]): pair["state"] for pair in result["pairs"]}
    assert [pair for pair in states if states[pair] == "up"] == [("a0", "b0"), ("a1", "b1")]
    assert states["a0", "b1"] == states["a1", "b0"] == "failed"
    assert node.result() == result

"""Prometheus and `pyxfer top`."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families
from verbs_double import Fabric

import pyxfer.metrics
from cluster import stores
from cluster.commands import run
from harness import MIB, PATIENCE, eventually
from pyxfer import _monitor
from pyxfer._cli import _show, top
from pyxfer._exporter_port import SharedPort
from rdma import sysfs_trees

ODD = 'rank "0" \\ [bold]é\n'


@pytest.fixture
def name():
    """Other engines may be running on this host."""
    return f"{ODD}{os.urandom(4).hex()}"


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def scrape(port, timeout=PATIENCE):
    try:
        with urllib.request.urlopen(
            f"http://127.0.0.1:{port}/metrics", timeout=timeout
        ) as response:
            return samples(response.read().decode())
    except OSError:
        return []


def top_reading(*pids):
    """On a loaded machine, a process may answer too late for one reading."""

    def attempt():
        reading = json.loads(run("top", "--once", "--json", "--interval", 0.5).stdout)
        return set(pids) <= {engine["pid"] for engine in reading["engines"]} and reading

    return eventually(attempt)


def values(found, series, **labels):
    return [s.value for s in found if s.name == series and labels.items() <= s.labels.items()]


def test_the_collector_counts_what_moved(make_engine, transport, node, name):
    engine, registry = make_engine(name), prometheus_client.CollectorRegistry()
    registry.register(pyxfer.metrics.collector())
    node.register("kv", MIB)
    local = engine.register(bytearray(MIB))
    peers = [engine.connect(node.address) for _ in range(2)]
    for peer in peers:
        peer.write(local, peer.region("kv")).wait()
    peer.read(local, peer.region("kv"), 0, 0, 100).wait()
    with pytest.raises(pyxfer.OutOfRangeError):
        peer.write(local, peer.region("kv"), 0, MIB, 1).wait()

    found = samples(prometheus_client.generate_latest(registry).decode())
    assert len({(s.name, *sorted(s.labels.items())) for s in found}) == len(found)
    mine = [sample for sample in found if sample.labels["engine"] == name]
    for scope in "engine", "peer":
        assert values(mine, f"pyxfer_{scope}_written_bytes_total") == [2 * MIB]
        assert values(mine, f"pyxfer_{scope}_read_bytes_total") == [100]
        assert values(mine, f"pyxfer_{scope}_errors_total") == [1]
    assert sum(values(mine, "pyxfer_nic_sent_bytes_total", transport=transport)) == 2 * MIB
    assert sum(values(mine, "pyxfer_nic_received_bytes_total", transport=transport)) == 100
    assert values(mine, "pyxfer_engine_registered_bytes", memory="host") == [MIB]
    assert values(mine, "pyxfer_peer_connected", peer=node.name) == [2]
    assert sum(values(mine, "pyxfer_peer_rails", transport=transport, state="up")) >= 2
    for scope in "peer", "transport", "nic":
        assert 0 < max(values(mine, f"pyxfer_{scope}_latency_seconds", quantile="0.99")) < 60
    engine.close()
    assert name[-8:] not in prometheus_client.generate_latest(registry).decode()


def test_a_device_name_with_quotes_arrives_intact(tmp_path, make_node):
    host, nic = sysfs_trees.Host(tmp_path), 'mlx5_4"temp"'
    host.nic(nic, (0,), 0)
    (port,) = stores.free_ports(1)
    env = Fabric(host).environment({"PYXFER_PROMETHEUS": str(port), "PYXFER_TRANSPORTS": "rdma"})
    writer, target = make_node("writer", env=env), make_node("target", env=env)
    for node in writer, target:
        node.register("kv", MIB)
    writer.connect(target.address)
    writer.call(lambda here: here.peer.write(here.regions["kv"], here.peer.region("kv")).wait())
    assert nic in [entry["name"] for entry in writer.stats()["nics"]]
    sent = "pyxfer_nic_sent_bytes_total"
    assert eventually(lambda: values(scrape(port), sent, engine="writer", nic=nic)) == [MIB]
    reading = top_reading(writer.pid)
    assert nic in [entry["name"] for entry in reading["nics"]]


def test_ranks_share_one_port_and_hand_it_on(make_node, stack):
    port, other_port = stores.free_ports(2)

    def engines():
        return sorted(s.labels["engine"] for s in scrape(port) if s.name == "pyxfer_engine_info")

    first = make_node("rank-0", env={"PYXFER_PROMETHEUS": f" {port}"})
    eventually(lambda: engines() == ["rank-0"])
    orphan = first.call(lambda here: os.fork() or (time.sleep(120), os._exit(0)))
    stack.callback(os.kill, orphan, signal.SIGKILL)  # it must not keep its parent's port
    ranks = [make_node(f"rank-{i}", env={"PYXFER_PROMETHEUS": f"127.0.0.1:{port}"}) for i in (1, 2)]
    make_node("another server", env={"PYXFER_PROMETHEUS": str(other_port)})
    eventually(lambda: engines() == ["rank-0", "rank-1", "rank-2"])
    ranks[1].freeze()
    eventually(lambda: engines() == ["rank-0", "rank-1"])
    first.kill()
    eventually(lambda: engines() == ["rank-1"])
    ranks[0].call(lambda here: here.engine.close())
    eventually(lambda: not stores.listens(port))


def hang(here):
    """As a call into C that keeps the GIL."""
    ctypes.PyDLL(None).sleep(600)


@pytest.mark.parametrize(
    ("harm", "is_second_late"), [("stop", False), ("hang", False), ("stop", True)]
)
def test_a_frozen_rank_is_shown_and_takes_no_metrics_with_it(make_node, name, harm, is_second_late):
    (port,) = stores.free_ports(1)
    env = {"PYXFER_PROMETHEUS": str(port)}

    def frozen():
        found = scrape(port, 10)
        return {s.labels["engine"]: s.value for s in found if s.name == "pyxfer_engine_frozen"}

    def sharers():
        return len(_monitor.listeners(SharedPort("127.0.0.1", port)._kind))

    first = make_node(name, env=env)
    eventually(lambda: frozen() == {name: 0})
    if not is_second_late:
        make_node("second", env=env)
        eventually(lambda: sharers() == 2)
    first.freeze() if harm == "stop" else first.start(hang)
    if is_second_late:
        make_node("second", env=env)
        eventually(lambda: sharers() == 2)
    eventually(lambda: frozen() == {name: 1, "second": 0})
    if harm == "stop":
        for _ in range(8):  # not one connection goes to the frozen rank
            assert frozen().get(name) == 1
        eventually(lambda: values(scrape(port), "pyxfer_engine_transfers_total", engine="second"))
        shown = run("top", "--once", "--interval", 0.01).stdout
        assert any(name[-8:] in line and "it is stopped" in line for line in shown.splitlines())
        first.thaw()
        eventually(lambda: frozen() == {name: 0, "second": 0})


def test_a_rank_whose_backlog_has_filled_is_still_shown(make_node, name):
    node = make_node(name)
    (listener,) = (one for one in _monitor.listeners() if b"-%d-" % node.pid in one)
    node.start(hang)

    def is_full():
        with socket.socket(socket.AF_UNIX) as reader:
            reader.setblocking(False)
            return reader.connect_ex(b"\0" + listener)

    def shown():
        return [one for one in top._frozen(_monitor.read_host()) if one["pid"] == node.pid]

    eventually(shown)
    eventually(is_full)
    assert shown() == [
        {"name": name, "address": node.address, "pid": node.pid, "reason": "it does not answer"}
    ]


def test_silent_clients_of_the_exporter_hold_few_descriptors(make_node, stack):
    (port,) = stores.free_ports(1)
    node = make_node(env={"PYXFER_PROMETHEUS": str(port)})
    eventually(lambda: scrape(port))
    before = node.descriptors()
    for _ in range(60):
        stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        time.sleep(0.005)  # its backlog is short
    assert scrape(port)
    eventually(lambda: node.descriptors() <= before + 16)


@pytest.mark.parametrize("value", ["yes", "1", "host:", "70000"])
def test_a_bad_exporter_address_is_explained(make_child, value):
    child = make_child(env={"PYXFER_PROMETHEUS": value})
    with pytest.raises(pyxfer.InvalidError, match="must be a port or host:port"):
        child.call(lambda here: pyxfer.Engine())


def test_an_engine_is_light_and_leaves_no_socket_or_thread():
    script = """if True:
        import os, sys, threading, pyxfer
        from pyxfer import _monitor
        def mine():
            return [name for name in _monitor.listeners() if b"-%d-" % os.getpid() in name]
        with pyxfer.Engine(), pyxfer.Engine():
            assert len(mine()) == 1
        assert not mine() and threading.active_count() == 1
        heavy = {"numpy", "rich", "requests", "redis", "prometheus_client", "ssl", "asyncio"}
        assert not heavy & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_reports_go_only_to_the_same_user(make_node, name):
    node = make_node(name)

    def visible():
        return any(process["pid"] == node.pid for process in _monitor.read_host())

    def become(here, uid):
        os.geteuid = lambda: uid

    eventually(visible)
    node.call(become, os.geteuid() + 1)
    assert not visible()


def test_top_shows_live_traffic(make_engine, node, name, stack):
    engine, stop = make_engine(name, transports="tcp"), threading.Event()
    node.register("kv", MIB)
    peer, local = engine.connect(node.address), engine.register(bytearray(MIB))
    remote = peer.region("kv")

    def write():
        while not stop.wait(0.002):
            peer.write(local, remote).wait()

    writer = threading.Thread(target=write)
    writer.start()
    stack.callback(writer.join)
    stack.callback(stop.set)
    reading = top_reading(os.getpid(), node.pid)
    (sender,) = (entry for entry in reading["engines"] if entry["name"] == name)
    (receiver,) = (entry for entry in reading["engines"] if entry["pid"] == node.pid)
    assert (sender["pid"], sender["peers"], sender["bytes_received_per_second"]) == (
        os.getpid(),
        1,
        0,
    )
    assert sender["bytes_sent_per_second"] > 0 and receiver["bytes_received_per_second"] > 0
    assert sum(nic["bytes_sent_per_second"] for nic in sender["nics"]) > 0
    assert '"0" \\ [bold]é\\n' in run("top", "--once", "--interval", 0.1).stdout


def test_top_marks_idle_nics_and_failed_rails():
    def report(moment, sent):
        counters = {"bytes_received": 0, "errors": 0, "retries": 0}
        nics = [
            {"transport": "rdma", "name": f"mlx5_{i}", "bytes_sent": moment * rate, **counters}
            for i, rate in enumerate(sent)
        ]
        rails = [
            {
                "transport": "rdma",
                "local": nic["name"],
                "remote": "far",
                "state": "up",
                "reason": "",
            }
            for nic in nics
        ]
        rails[2] |= {"state": "failed", "reason": "retries ran out"}
        peer = {"name": "decode", "state": "connected", "rails": rails}
        rdma = {"name": "rdma", "nics": [{"name": f"mlx5_{i}", "used": i < 4} for i in range(5)]}
        engine = {"name": "prefill", "address": "", "pid": 1, "time": moment}
        counters["bytes_sent"] = moment * sum(sent)
        return engine | {"counters": counters, "nics": nics, "peers": [peer], "transports": [rdma]}

    engines = [top._compare(*(report(moment, [3e9, 15e3, 0]) for moment in (10, 12)))]
    nics = top._host_nics(engines)
    assert [(nic["state"], nic["bytes_sent_per_second"]) for nic in nics] == [
        ("busy", 3e9),
        ("idle", 15e3),
        ("failed", 0),
        ("idle", 0),
    ]
    with (console := _show.console()).capture() as screen:
        console.print(top._render({"nics": nics, "engines": engines}))
    lines = [" ".join(line.split()) for line in screen.get().splitlines()]
    assert "mlx5_1 rdma 15 kB/s 0 B/s 1 0 idle" in lines
    assert "prefill decode mlx5_2 > far retries ran out" in lines

"""The doctor, on sysfs trees of real hosts and on doubles of their drivers."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from verbs_double import Fabric

import cuda_double
from cluster import stores
from cluster.commands import PYXFER, listener, run
from pyxfer._cli import _findings, main
from rdma import sysfs_trees

QUOTED = 'mlx5_4"temp"'


@pytest.fixture
def doctor(capsys):
    def examine(host, status=0):
        assert main(["doctor", "--sysfs", str(host), "--json"]) == status
        result = json.loads(capsys.readouterr().out)
        assert main(["doctor", "--sysfs", str(host)]) == status
        result["lines"] = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
        for entry in result["findings"]:
            assert entry["remedy"] or entry["level"] in ("ok", "note")
            assert entry["message"].replace("\x1b", "\\x1b") in " ".join(result["lines"])
        return result

    return examine


def finding(result, check, level):
    """The message and the remedy of the one such finding."""
    (found,) = (f for f in result["findings"] if (f["check"], f["level"]) == (check, level))
    return found["message"], found["remedy"]


def test_gpu_memory_that_nics_refuse(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64, expandable_segments: True")
    host = sysfs_trees.guest_without_peer_memory(tmp_path, quoted=True)
    result = doctor(host)
    cause, remedy = finding(result, "gpudirect", "warning")
    assert "No peer-memory module" in cause and "errno 14" in cause
    assert "modprobe nvidia-peermem" in remedy
    cause, remedy = finding(result, "allocator", "warning")
    assert "errno 14" in cause and "expandable_segments:True out of PYTORCH_CUDA_ALLOC" in remedy
    assert _findings.gpus(result["rdma"])[3]["preferred"] == [QUOTED]
    assert any(line.startswith(f"{QUOTED} ethernet active") for line in result["lines"])

    host.load_module("nvidia_peermem")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False")
    assert {entry["level"] for entry in doctor(host)["findings"]} == {"ok"}


def test_two_nics_with_one_gid(doctor, tmp_path, monkeypatch):
    host = sysfs_trees.host_with_a_shared_gid(tmp_path)
    cause, remedy = finding(doctor(host), "duplicate-gids", "note")
    assert "10.244.0.0 is on mlx5_0 (index 9) and mlx5_1 (index 9)" in cause
    assert "takes index 11 on mlx5_0 and index 11 on mlx5_1" in cause
    assert "an address of its own" in remedy

    monkeypatch.setenv("MC_GID_INDEX", "9")
    cause, remedy = finding(doctor(host), "duplicate-gids", "warning")
    assert "mlx5_0 and mlx5_1 would use it" in cause and "Do not set one GID index" in remedy


def test_two_nics_on_two_networks(doctor, tmp_path):
    cause, remedy = finding(doctor(sysfs_trees.host_on_two_networks(tmp_path)), "networks", "note")
    assert "mlx5_0 (192.168.1.1, index 9); mlx5_1 (172.16.0.1, index 3)" in cause
    assert "pyxfer doctor --listen" in remedy


def test_each_gpu_is_shown_with_its_nic(doctor, tmp_path):
    result = doctor(sysfs_trees.host_with_a_nic_per_gpu(tmp_path))
    chosen = ", ".join(f"cuda:{i} {nic}" for i, nic in enumerate(sysfs_trees.NICS_OF_GPUS))
    assert chosen in finding(result, "affinity", "ok")[0]
    row = [line for line in result["lines"] if line.startswith("mlx5_4 ")][-1]
    assert "NODE NODE NODE PIX* SYS SYS SYS SYS" in row


def test_ports_mtus_gids_and_distances(doctor, tmp_path):
    host = sysfs_trees.Host(tmp_path)
    host.gpu((1,), 1)
    host.nic("near", (1,), 1)
    host.nic("far[red]\x1b", (0,), 0, mtu=1500, gids={1: "fe80::2"})
    host.set_state("near", "1: DOWN")
    result = doctor(host)
    assert "near is not used: its port is down" in finding(result, "devices", "warning")[0]
    assert "far[red]\x1b (1024)" in finding(result, "mtu", "warning")[0]
    assert "crosses no router" in finding(result, "gids", "warning")[0]
    assert "cuda:0" in finding(result, "affinity", "warning")[0]


def test_rates_partitions_and_traffic_classes(doctor, tmp_path):
    host = sysfs_trees.Host(tmp_path)
    host.nic("management")
    host.set_rate("management", 25), host.set_traffic_class("management", 106)
    for lid, (name, keys) in enumerate({"tenant": [0x7FFF, 0x8012], "shut": [0x7FFF]}.items(), 1):
        host.nic(name, lid=lid)
        host.set_pkeys(name, *keys)
    result = doctor(host)
    assert "twice as fast as management (25 Gb/sec)" in finding(result, "rates", "note")[0]
    assert "106 on management" in finding(result, "traffic-class", "ok")[0]
    assert "0x8012 (index 1)" in finding(result, "partitions", "note")[0]
    assert "shut uses the partition key 0x7fff" in finding(result, "partitions", "warning")[0]


def test_the_gids_of_other_pods(doctor, tmp_path, monkeypatch):
    host = sysfs_trees.Host(tmp_path)
    host.nic("mlx5_0", gids={3: "198.51.100.1"})
    host.set_gid("mlx5_0", 5, "127.0.0.1", interface="lo")
    assert "takes GID 5 (127.0.0.1), and skips 1" in finding(doctor(host), "namespaces", "note")[0]
    monkeypatch.setenv("PYXFER_GIDS", "3")
    assert "so that GID 5 is used" in finding(doctor(host), "namespaces", "warning")[1]


def test_bonds_and_the_traffic_class_of_nccl(doctor, tmp_path, monkeypatch):
    host = sysfs_trees.Host(tmp_path)
    host.nic("mlx5_bond_0", bond=2)
    monkeypatch.setenv("NCCL_IB_TC", " 106\r")
    result = doctor(host)
    assert "4 on mlx5_bond_0" in finding(result, "lanes", "ok")[0]
    assert "0 on mlx5_bond_0" in finding(result, "traffic-class", "ok")[0]
    assert "PYXFER_RDMA_TRAFFIC_CLASS=106" in finding(result, "traffic-class", "warning")[1]
    monkeypatch.setenv("MC_IB_TC", "106")
    assert "warning" not in {entry["level"] for entry in doctor(host)["findings"]}


def on_doubles(env, *flags):
    """The doctor's output. Its status depends on this host's locked memory."""
    command = [*PYXFER, "doctor", *flags]
    return subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, text=True).stdout


def test_the_virtual_functions_of_other_pods(tmp_path):
    """Some have hidden GIDs, and those that no pod has are down, with one default GID."""
    host = sysfs_trees.Host(tmp_path)
    host.nic("mlx5_70")
    env = Fabric(host).environment()
    for i in range(70):
        host.nic(f"mlx5_{i}", gids=[None, {}, {1: "fe80::200:ff:fe00:0"}][i % 3])
        host.set_state(f"mlx5_{i}", "1: DOWN" if i % 3 == 2 else "4: ACTIVE")
    result = json.loads(on_doubles(env, "--json"))
    assert "mlx5_7 and 62 more" in finding(result, "devices", "note")[0]
    assert "1 of 71" in finding(result, "devices", "ok")[0]
    assert not any("mlx5_68" in entry["message"] for entry in result["findings"])
    assert "mlx5_68" not in (tables := on_doubles(env)) and "mlx5_70" in tables


@pytest.mark.parametrize(("nic", "level"), [("near", "warning"), ("far", "note")])
def test_a_nic_that_cannot_reach_the_gpu(tmp_path, nic, level):
    host = sysfs_trees.Host(tmp_path)
    gpu = host.gpu((0, "switch"), 0)
    host.nic("near", (0, "switch"), 0), host.nic("far", (1,), 1)
    fabric = Fabric(host, dmabuf=1)
    fabric.set(nic, gpu_unreachable=1)
    result = json.loads(on_doubles(fabric.environment(cuda_double.environment([gpu])), "--json"))
    assert f"staged on {nic}" in finding(result, "registration", level)[0]


def test_a_host_with_no_working_port_is_broken(doctor, tmp_path):
    host = sysfs_trees.Host(tmp_path)
    assert "TCP" in finding(doctor(host), "devices", "note")[0]
    host.nic("mlx5_0", lid=1)
    host.set_state("mlx5_0", "2: INIT")
    result = doctor(host, status=1)
    assert not result["ok"] and "subnet manager" in finding(result, "devices", "warning")[1]


@pytest.mark.parametrize(("variable", "value"), [("DEVICES", "mlx9_0"), ("TIMEOUT", "soon")])
def test_a_bad_setting_is_broken(doctor, tmp_path, monkeypatch, variable, value):
    monkeypatch.setenv(f"PYXFER_{variable}", value)
    result = doctor(sysfs_trees.host_on_two_networks(tmp_path), status=1)
    assert value in finding(result, "settings", "broken")[0]


@pytest.mark.parametrize("variable", ["PYXFER_TRANSPORT", "pyxfer_transports"])
def test_a_mistyped_variable_is_named(doctor, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "tcp")
    monkeypatch.setenv("PYXFER_METADATA", "P2PHANDSHAKE")
    result = doctor(sysfs_trees.host_on_two_networks(tmp_path))
    message, remedy = finding(result, "settings", "warning")
    assert variable in message and "PYXFER_TRANSPORTS" in remedy


@pytest.mark.parametrize(
    ("limit", "level"), [(None, "ok"), (8 << 20, "broken"), (1 << 36, "warning")]
)
def test_the_locked_memory_limit(limit, level):
    rdma = {"memlock": limit, "nics": [{"used": True, "state": "active"}]}
    (found,) = _findings.of_memlock(rdma)
    assert found.level == level and (level == "ok" or "ulimit -l" in found.remedy)


def test_the_manuals_way_to_save_a_tree(doctor, tmp_path):
    host = sysfs_trees.host_with_a_nic_per_gpu(tmp_path / "sys")
    for node in host.root.glob("devices/system/node/*"):
        (node / "cpulist").touch()
    manual = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
    script = manual.split("```sh")[-1].split("```")[0].replace("/sys", str(host))
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    assert doctor(tmp_path / "saved") == doctor(host)


def test_a_folder_that_is_no_sysfs_tree(tmp_path):
    assert "no copy of /sys" in run("doctor", "--sysfs", tmp_path, status=1).stderr


def test_this_host():
    result = json.loads(run("doctor", "--json", env={"PYXFER_TRANSPORTS": "shm,tcp"}).stdout)
    assert "shm, tcp" in finding(result, "transports", "ok")[0]
    assert (result["trials"][0]["memory"], result["trials"][0]["error"]) == ("host", None)


def test_between_two_hosts_without_rdma():
    env = {"PYXFER_TRANSPORTS": "tcp", "PYXFER_SECRET": "right"}
    with listener("doctor", "--json", env=env) as far:
        flags = "doctor", "--peer", far.address, "--json"
        refused = run(*flags, env=env | {"PYXFER_SECRET": "wrong"}, status=1)
        assert "secret" in finding(json.loads(refused.stdout), "transfer", "broken")[0]
        result = json.loads(run(*flags, env=env).stdout)
        assert (json.load(far.stdout), far.wait()) == (result, 0)
    assert {(pair["transport"], pair["state"]) for pair in result["pairs"]} == {("tcp", "up")}


def test_a_peer_that_is_not_listening():
    address = f"127.0.0.1:{stores.free_ports(1)[0]}"
    assert (
        "Remedy: Start `pyxfer doctor --listen`"
        in run("doctor", "--peer", address, status=1).stdout
    )


@pytest.mark.parametrize("cause", ["no module", "allocator", None])
def test_a_trial_registration_on_doubles(tmp_path, cause):
    host = sysfs_trees.guest_without_peer_memory(tmp_path, quoted=True)
    allocator = "expandable" if cause == "allocator" else "default"
    lacking = ["dmabuf"] if cause else []
    gpus = cuda_double.environment(host.gpus[3:4], allocator, lacking)
    if cause == "allocator":
        host.load_module("nvidia_peermem")
    env = Fabric(host, dmabuf=not cause, peermem=0).environment(gpus)
    result = json.loads(on_doubles(env, "--json"))
    assert [trial["error"] for trial in result["trials"]] == [None, None]
    route = result["trials"][1]["routes"]["rdma"]
    if not cause:
        assert route.startswith("dmabuf") and "dma-buf" in finding(result, "gpudirect", "ok")[0]
        assert "64" in finding(result, "buffers", "ok")[0]
        return
    assert "modprobe" in finding(result, "buffers", "note")[0] or cause == "allocator"
    message, remedy = finding(result, "registration", "warning")
    assert route.startswith("staged") and route in message
    assert ("expandable_segments" if cause == "allocator" else "nvidia-peermem") in remedy


def test_the_table_of_pairs_on_two_networks(tmp_path):
    fabric = Fabric(sysfs_trees.host_on_two_networks(tmp_path))
    fabric.separate("mlx5_0", "mlx5_1", resolve_ms=50)
    env = fabric.environment({"PYXFER_TRANSPORTS": "rdma"})
    with listener("doctor", env=env) as far:
        result = json.loads(run("doctor", "--peer", far.address, "--json", env=env).stdout)
        table = far.stdout.read()
    pairs = {(pair["local"][-1], pair["remote"][-1]): pair for pair in result["pairs"]}
    assert [pair["state"] for pair in pairs.values()] == ["up", "failed", "failed", "up"]
    assert "192.168.1.1" in pairs["0", "0"]["detail"] and "172.16.0.1" in pairs["1", "1"]["detail"]
    assert pairs["0", "1"]["reason"] and table.count(" fails ") == table.count(" works ") == 2
    assert "2 of 4 pairs" in finding(result, "pairs", "ok")[0]


def test_a_switch_with_a_small_mtu(tmp_path):
    host = sysfs_trees.Host(tmp_path)
    host.nic("mlx5_0", gids={3: "10.0.0.1"})
    env = Fabric(host, switch_mtu=1400).environment({"PYXFER_TRANSPORTS": "rdma"})
    with listener("doctor", env=env) as far:
        result = json.loads(run("doctor", "--peer", far.address, "--json", env=env).stdout)
    assert "mlx5_0 to mlx5_0 (1024)" in finding(result, "mtu", "warning")[0]


def test_a_nic_that_reaches_nothing(tmp_path):
    fabric = Fabric(sysfs_trees.host_with_a_shared_gid(tmp_path))
    for cut, status, level, words in [
        ("mlx5_1", 0, "warning", "At the --peer end, mlx5_1 reached no NIC"),
        ("mlx5_0", 1, "broken", "No pair of RDMA NICs works"),
    ]:
        fabric.set(cut, cut=1)
        env = fabric.environment({"PYXFER_RDMA_ACK_TIMEOUT": "10"})
        with listener("doctor", env=env) as far:
            output = run("doctor", "--peer", far.address, env=env, status=status).stdout
            assert far.wait() == status
        assert f"{level} {words}" in " ".join(output.split())

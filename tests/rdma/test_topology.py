"""What is read from sysfs, and chosen from it, with no libibverbs."""

import json

import pytest

import pyxfer
from pyxfer import _native
from rdma import sysfs_trees
from rdma.sysfs_trees import NICS_OF_GPUS, V1


def survey(host, **settings):
    found = _native.survey(sysfs=str(host), **settings)["rdma"]
    for table in "nics", "locations":
        found[table] = {row["name"]: row for row in found[table]}
    return found


def used(host, **settings):
    found = survey(host, **settings)
    assert found["error"] is None
    return [name for name, nic in found["nics"].items() if nic["used"]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return sysfs_trees.host_with_a_nic_per_gpu(tmp_path_factory.mktemp("server"))


def test_the_distances_of_a_guest_are_those_of_nvidia_smi(tmp_path):
    found = survey(sysfs_trees.guest_without_peer_memory(tmp_path))
    assert found["peer_memory"] is None
    for gpu in range(8):
        row = ["SYS"] + ["PHB" if i // 4 == gpu // 4 else "SYS" for i in range(8)]
        row[gpu + 1] = "PIX"
        location = found["locations"][f"cuda:{gpu}"]
        assert location["distances"] == {f"mlx5_{i}": name for i, name in enumerate(row)}
        assert location["preferred"] == [f"mlx5_{gpu + 1}"]


def test_every_gpu_of_a_server_gets_its_own_nic(server):
    found = survey(server)
    assert found["peer_memory"] == "nvidia_peermem"
    first_node = [f"mlx5_{i}" for i in range(5)]
    for gpu, own in enumerate(NICS_OF_GPUS):
        location = found["locations"][f"cuda:{gpu}"]
        row = {nic: "NODE" if (nic in first_node) == (gpu < 4) else "SYS" for nic in found["nics"]}
        assert location["distances"] == row | {own: "PIX"}
        assert (location["pci"], location["preferred"]) == (server.gpus[gpu], [own])
        assert len(location["fallback"]) == 10
    assert found["locations"]["cpu:0"]["preferred"] == first_node
    assert [name for name, nic in found["nics"].items() if nic["lanes"] > 1] == ["mlx5_bond_0"]


@pytest.mark.parametrize(
    ("gpus", "near", "others", "preferred"),
    [
        (1, 25, [400, 400], ["other0", "other1"]),
        (1, 100, [400], ["other0"]),
        (1, 200, [400], ["near0", "other0"]),  # worth having, but not instead
        (1, 400, [400], ["near0"]),
        (1, 400, [25], ["near0"]),
        (8, 100, [400], ["near0"]),  # an eighth of the faster one is less
    ],
)
def test_a_nearer_nic_gives_way_to_faster_ones(host, gpus, near, others, preferred):
    for i in range(gpus):
        host.gpu((i, "switch"), 0)
        host.nic(f"near{i}", (i, "switch"), 0)
        host.set_rate(f"near{i}", near)
    for i, rate in enumerate(others):
        host.nic(f"other{i}", (9,), 0)
        host.set_rate(f"other{i}", rate)
    assert survey(host)["locations"]["cuda:0"]["preferred"] == preferred
    assert survey(host, devices="near")["locations"]["cuda:0"]["preferred"] == ["near0"]


def test_nested_switches_and_virtual_devices(host):
    host.gpu((0, "outer", "left"))
    host.nic("beside", (0, "outer", "left"), 0)
    host.nic("above", (0, "outer"), 0)
    host.nic("across", (0, "outer", "right"), 0)
    host.nic("virtual")
    assert survey(host)["locations"]["cuda:0"]["distances"] == {
        "beside": "PIX",
        "above": "PXB",
        "across": "PXB",
        "virtual": "SYS",
    }


def test_a_host_with_nothing(tmp_path):
    found = survey(tmp_path)
    assert (found["nics"], list(found["locations"])) == ({}, ["cpu:0"])
    assert used(tmp_path, devices="^mlx5_0") == []
    with pytest.raises(pyxfer.NoPathError, match="no RDMA device"):
        pyxfer.Engine(sysfs=str(tmp_path), transports="rdma")
    with pytest.raises(pyxfer.InvalidError, match=r"mlx5_0.*this host has none"):
        pyxfer.Engine(sysfs=str(tmp_path), devices="mlx5_0")
    pyxfer.Engine(sysfs=str(tmp_path), devices="mlx5_0", transports="tcp").close()


def test_gids_are_ranked_across_holes_and_hidden_entries(host):
    table = {0: ("fe80::1", V1), 1: "fe80::1", 2: "169.254.0.7", 5: "fd00::1", 12: "10.1.0.1"}
    host.nic("mlx5_0", gids=table, mtu=1500)
    host.set_gid("mlx5_0", 3, "10.9.9.9", interface=None)  # another pod's
    nic = survey(host)["nics"]["mlx5_0"]
    assert [(gid["index"], gid["address"], gid["kind"]) for gid in nic["gids"]] == [
        (12, "10.1.0.1", "RoCE v2 IPv4"),
        (5, "fd00::1", "RoCE v2 IPv6"),
        (1, "fe80::1", "RoCE v2 link-local"),
        (2, "169.254.0.7", "RoCE v2 link-local"),
        (0, "fe80::1", "RoCE v1"),
    ]
    assert nic["mtu"] == 1024


def test_a_shared_gid_is_noticed_and_comes_last(tmp_path):
    nics = survey(sysfs_trees.host_with_a_shared_gid(tmp_path), devices="mlx5_0")["nics"]
    gids = [(gid["index"], gid["shared_with"]) for gid in nics["mlx5_0"]["gids"]]
    assert gids == [(11, []), (1, []), (0, []), (9, ["mlx5_1"])]


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("mlx5_1", [1]),
        (" MLX5_0 , mlx5_11,\r\n", [0, 11]),
        ("mlx5_2 mlx5_0 mlx5_2", [0, 2]),
        ("=mlx5_1:1,mlx5_4:1", [1, 4]),
        ("mlx5_bond", ["bond_0"]),
        ("^mlx5_1,mlx5_bond,mlx5_0", [2, 3, 4, 5, 6, 7, 8, 11]),
        ("^=mlx5_1", [0, 2, 3, 4, 5, 6, 7, 8, 11, "bond_0"]),
        ("mlx5, ^ mlx5_3, mlx5_8, mlx5_bond_0", [0, 1, 2, 4, 5, 6, 7, 11]),
    ],
)
def test_device_lists_as_people_type_them(server, text, numbers):
    assert used(server, devices=text) == [f"mlx5_{number}" for number in numbers]


@pytest.mark.parametrize("text", ["mlx5_9", "mlx5_0,mlx4_0", "^mlx5_9", "=mlx5", "mlx5_0:2"])
def test_an_unknown_device_lists_the_known_ones(server, text):
    with pytest.raises(pyxfer.InvalidError, match=r"no RDMA device; .*mlx5_0, mlx5_1, .*bond_0"):
        pyxfer.Engine(sysfs=str(server), devices=text)


def test_a_prefix_never_ends_inside_a_number(host):
    host.nic("mlx5_10")
    assert "mlx5_10" in survey(host, devices="mlx5_1")["error"]


def test_ports_and_nics_that_cannot_work(host):
    host.nic("mlx4_0", lid=1)
    host.nic("mlx4_0", lid=2, port=2)
    host.nic("unplugged", lid=3)
    host.set_state("unplugged", "2: INIT")
    host.nic("bare", gids={})
    host.nic("efa")
    sysfs_trees.write(host.root / "class/infiniband/efa/node_type", "7: unspecified")
    assert used(host) == ["mlx4_0:1", "mlx4_0:2"]
    assert used(host, devices="mlx4_0:2") == used(host, rdma_port=2) == ["mlx4_0:2"]
    nics = survey(host)["nics"]
    assert "subnet manager" in nics["unplugged"]["reason"]
    assert "IP address" in nics["bare"]["reason"]
    assert "neither InfiniBand nor RoCE" in nics["efa"]["reason"]


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ("0", [[0], [0]]),
        ("mlx5_0=9, MLX5_1 = 3,", [[9], [3]]),
        ("mlx5_1=172.16.0.1", [[9, 0], [3]]),
        ("mlx5_1=::ffff:172.16.0.1,9", [[9], [3]]),
        ("9,mlx5_1=3", [[9], [3]]),
    ],
)
def test_gids_can_be_set_for_each_device(tmp_path, text, allowed):
    found = survey(sysfs_trees.host_on_two_networks(tmp_path), gids=text)
    assert found["error"] is None
    tables = [nic["gids"] for nic in found["nics"].values()]
    assert [[gid["index"] for gid in table if gid["allowed"]] for table in tables] == allowed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8", "mlx5_1 has no GID that the setting `gids` allows; it has 3 (172.16.0.1"),
        ("9,mlx5_1=8", "mlx5_1 has no GID"),
        ("9,3", "name the devices"),
        ("256", "0 to 255"),
        ("-1", "0 to 255"),
        ("mlx5_0=", "0 to 255"),
        ("mlx5_0:9", "mlx5_0=3"),
        ("mlx5_2=3", "this host has mlx5_0, mlx5_1"),
    ],
)
def test_a_wrong_gid_setting_gives_the_options(tmp_path, text, message):
    assert message in survey(sysfs_trees.host_on_two_networks(tmp_path), gids=text)["error"]


@pytest.mark.parametrize("form", ["text", "file", "file from Windows", "loose"])
def test_a_priority_matrix_replaces_distances(tmp_path, form):
    host = sysfs_trees.guest_without_peer_memory(tmp_path / "sys", quoted=True)
    rows = {"cpu:0": [["mlx5_0"], ['mlx5_4"temp"']], "cuda:3": [["mlx5_1", "mlx5_2"], []]}
    matrix = json.dumps(rows, indent=2)
    if form == "loose":
        matrix = matrix.replace('"\n', '",\n').replace("]\n", "],\n").replace('"mlx5_1', '" MLX5_1')
    elif form != "text":
        style = {"encoding": "utf-8-sig", "newline": "\r\n"} if "Windows" in form else {}
        (tmp_path / "matrix.json").write_text(matrix + "\n\n", **style)
        matrix = str(tmp_path / "matrix.json")
    locations = survey(host, nic_matrix=matrix)["locations"]
    assert {
        name: [locations[name]["preferred"], locations[name]["fallback"]] for name in rows
    } == rows
    assert locations["cuda:7"]["preferred"] == ["mlx5_8"]


def test_a_nic_that_the_matrix_gives_to_nobody_is_not_used(host):
    host.nic("a")
    host.nic("b")
    assert used(host, nic_matrix='{"cpu:0": [["b"], []]}') == ["b"]


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ('{"cpu:0": [["mlx5_0"]]}', "needs ','"),
        ('{"cpu:0": [["mlx5_0"], [], []]}', "needs ']'"),
        ('{"cpu:0": ["mlx5_0", "mlx5_1"]}', "needs '['"),
        ('{\n"gpu0": [[], []]}', "cpu:N or cuda:N on line"),
        ('{"cpu:0": [["mlx5_0', "closing quote"),
        ("{} {}", "nothing more"),
        ('{"cpu:0": [["mlx5_9"], []]}', "this host has mlx5_0"),
        ("/no/such/file", "No such file"),
    ],
)
def test_a_wrong_matrix_names_the_cause(server, matrix, message):
    assert message in survey(server, nic_matrix=matrix)["error"]

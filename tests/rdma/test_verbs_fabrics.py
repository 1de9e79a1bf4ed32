"""Pods, partitions, traffic classes and NICs of mixed speeds."""

import shutil
import socket
import time

import pytest
import verbs_double

import pyxfer
from harness import KIB, MIB, SETTLE, eventually
from rdma.pairs import rdma_report


def test_a_pod_gets_its_virtual_function_wherever_that_is_listed(host, make_fabric, make_engine):
    for i in range(80):
        host.nic(f"mlx5_{i}", lid=i + 1)
    make_fabric(host)

    def used():
        return [nic["name"] for nic in rdma_report(make_engine().stats())["nics"] if nic["used"]]

    assert used() == [f"mlx5_{i}" for i in range(64)]
    for i in set(range(80)) - {3, 77}:
        shutil.rmtree(host.root / f"class/infiniband/mlx5_{i}/double")
    assert used() == ["mlx5_3", "mlx5_77"]
    with pytest.raises(pyxfer.NoPathError, match="mlx5_7 and 69 more: libibverbs does not list"):
        make_engine(devices="^mlx5_3,mlx5_77,mlx5_0,mlx5_1,mlx5_2", transports="rdma")


@pytest.mark.parametrize(("others", "interface"), [(1, "net1"), (8, "lo"), (200, "net1")])
def test_other_pods_gids_are_skipped(host, make_fabric, make_pair, others, interface):
    """Ours are the loopback interface's. Another pod's interface may have the same name."""
    assert "lo" in dict(socket.if_nameindex()).values()
    for end, name in enumerate(["a0", "b0"]):
        host.nic(name, gids={})
        for i in range(others):
            host.set_gid(name, i, f"198.51.{100 + end}.{1 + i}", interface=interface)
        host.set_gid(name, others, f"127.0.0.{1 + end}", interface="lo")
    fabric, pair = make_fabric(host), make_pair(MIB)
    pair.move()
    assert [call["gid"] for nic in fabric.nics for call in fabric.log(nic, "connect")] == [
        others
    ] * 2
    insisting = make_pair(MIB, gids="0")
    insisting.move()
    assert insisting.rails()["a0", "b0"]["detail"].startswith("GID 0 (198.51.100.1)")


def test_one_gid_index_leaves_out_a_port_that_lacks_it(host, make_fabric, make_pair, caplog):
    host.nic("a0"), host.nic("b0")
    host.nic("a1", gids={1: "fe80::9"})
    make_fabric(host)
    pair = make_pair(gids="3")
    pair.move()
    assert list(pair.rails()) == [("a0", "b0")]
    eventually(lambda: "a1 is not used, as it has no GID at index 3" in caplog.text)
    with pytest.raises(pyxfer.InvalidError, match="a1 has no GID"):
        make_pair(gids="3", first={"devices": "a0,a1"})


def test_a_gid_index_is_judged_by_the_pods_own_functions(host, make_fabric, make_engine, caplog):
    host.nic("ours", gids={5: "198.51.100.1"})
    make_fabric(host)
    host.nic("the_hosts", gids={3: "198.51.100.2"})
    host.nic("unassigned", gids={1: "fe80::3"})
    with pytest.raises(pyxfer.InvalidError, match=r"ours has no GID .* it has 5 "):
        make_engine(gids="3")
    nics = rdma_report(make_engine(gids="5").stats())["nics"]
    assert [(nic["used"], nic["unlisted"]) for nic in nics] == [(True, False)] + [(False, True)] * 2
    time.sleep(SETTLE)
    assert "is not used" not in caplog.text


@pytest.fixture
def make_partitions(host, make_fabric):
    def make(ours, theirs):
        for lid, (name, keys) in enumerate({"a0": ours, "b0": theirs}.items(), 1):
            host.nic(name, lid=lid)
            host.set_pkeys(name, *keys)
        return make_fabric(host)

    return make


@pytest.mark.parametrize(
    ("ours", "theirs", "indexes", "words"),
    [
        ([0xFFFF, 0x8012], [0xFFFF, 0x8012], [0, 0], "MTU 4096"),
        ([0x7FFF, 0x8012], [0x7FFF, 0x8012], [1, 1], "pkey 0x8012"),
        ([0x7FFF, 0x8011, 0x8012], [0x7FFF, 0, 0, 0x0012], [2, 3], "pkey 0x8012"),
        ([0x7FFF, 0x8012], [0xFFFF], [0, 0], "pkey 0x7fff"),
    ],
)
def test_a_partition_is_found_in_which_both_can_talk(
    make_partitions, make_pair, ours, theirs, indexes, words
):
    fabric, pair = make_partitions(ours, theirs), make_pair(4 * KIB)
    pair.move()
    assert pair.rails()["a0", "b0"]["detail"].endswith(words)
    assert all(
        {"pkey": i} in fabric.log(nic, "init") for nic, i in zip(fabric.nics, indexes, strict=True)
    )


def test_two_limited_members_are_told_so_until_one_is_promoted(host, make_partitions, make_pair):
    fabric, pair = make_partitions([0x7FFF], [0x7FFF]), make_pair(4 * KIB)
    with pytest.raises(pyxfer.NoPathError, match="both limited members of the partition 0x7fff"):
        pair.move()
    host.set_pkeys("b0", 0xFFFF)
    fabric.raise_event("b0", verbs_double.PKEY_CHANGE)
    pair.wait_until_up(1)
    pair.move()


def test_silence_on_infiniband_is_not_blamed_on_arp(make_partitions, make_pair):
    make_partitions([0xFFFF], [0xFFFF]).set("b0", cut=1)
    with pytest.raises(pyxfer.NoPathError, match=r"partition.*rdma_pkey_index") as caught:
        make_pair(4 * KIB).move()
    assert "ARP" not in str(caught.value)


def test_the_ports_traffic_class_is_taken_unless_one_is_set(host, make_fabric, make_pair):
    for name in "a0", "b0":
        host.nic(name)
        host.set_traffic_class(name, 106)
    fabric = make_fabric(host)
    make_pair(4 * KIB, second={"rdma_traffic_class": 160}).move()
    assert [fabric.log(nic, "connect")[0]["class"] for nic in fabric.nics] == [106, 160]


def test_a_far_slower_nic_is_kept_for_when_the_others_fail(host, make_fabric, make_pair):
    for name in "a0", "a1", "b0", "b1":
        host.nic(name, (0,), 0)
    host.set_rate("a0", 25), host.set_rate("b0", 25)
    fabric = make_fabric(host)
    rows = ", ".join(f'"cpu:{node}": [["a1", "b1"], ["a0", "b0"]]' for node in range(1, 8))
    pair = make_pair(nic_matrix="{" + rows + "}")  # in case this test runs on another node
    pair.move()
    eventually(lambda: ("a1", "b1") in pair.rails("up"))
    before = pair.carried()["a0"]
    pair.move()
    assert pair.carried()["a0"] == before
    fabric.down("a1")
    pair.wait_until_it_carries("a0")

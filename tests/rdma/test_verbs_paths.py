"""Finding the NICs and GIDs that work, and losing and regaining them."""

import contextlib
import errno
import logging
import time

import numpy as np
import pytest
import verbs_double

import pyxfer
from harness import ISOLATED, KIB, MIB, SETTLE, Child, eventually
from rdma import sysfs_trees
from rdma.links import drop_tcp
from rdma.pairs import Pair, rdma_report

ALL = {"devices": "mlx5"}


def reason_of(pair, *rail):
    return eventually(lambda: pair.rails("failed").get(rail))["reason"]


def test_single_small_writes_load_equal_nics_evenly(make_mesh, make_pair):
    make_mesh(4)
    pair = make_pair(4 * KIB)
    pair.wait_until_up(4)

    def is_even():  # a NIC whose thread is short of a core for a while is not equal to the others
        before = pair.carried("local") + pair.carried("remote")
        for _ in range(100):
            pair.move()
        shares = (pair.carried("local") + pair.carried("remote") - before).values()
        return len(shares) == 8 and max(shares) <= 1.1 * min(shares)

    eventually(is_even)


def test_two_nics_with_a_shared_gid_both_work(tmp_path, make_fabric, make_pair, caplog):
    fabric = make_fabric(sysfs_trees.host_with_a_shared_gid(tmp_path))
    for nic in fabric.nics:
        fabric.separate(nic, "mlx5_1", indexes=[9])
    pair = make_pair(**ALL)
    assert pair.move("read", 0, 0, 404)["retries"] == 0
    assert all("GID 11" in rail["detail"] for rail in pair.wait_until_up(2).values())
    eventually(lambda: "mlx5_1 shares the GID 10.244.0.0 (index 9)" in caplog.text)


def test_further_gids_are_tried(make_mesh, make_pair):
    fabric = make_mesh()
    fabric.separate("a0", "b0", indexes=[3])
    pair = make_pair()
    pair.move()
    assert pair.rails()["a0", "b0"]["detail"].startswith("GID 1 (fe80::1) to GID 1 (fe80::2)")


def test_a_switch_with_a_smaller_mtu_is_found_out(make_mesh, make_pair):
    make_mesh(switch_mtu=1400)
    pair = make_pair()
    assert pair.move()["retries"] == 0
    assert pair.rails()["a0", "b0"]["detail"] == "GID 3 (10.0.0.1) to GID 3 (10.0.0.2), MTU 1024"


@pytest.mark.parametrize("resolve_ms", [None, 20])
def test_nics_on_two_networks_are_never_paired(tmp_path, make_fabric, make_pair, resolve_ms):
    fabric = make_fabric(sysfs_trees.host_on_two_networks(tmp_path))
    fabric.separate("mlx5_0", "mlx5_1", resolve_ms=resolve_ms)
    pair = make_pair(probe_all=True, **ALL)
    assert "separate networks" in reason_of(pair, "mlx5_0", "mlx5_1")
    assert list(pair.wait_until_up(2)) == [("mlx5_0", "mlx5_0"), ("mlx5_1", "mlx5_1")]
    assert pair.move()["retries"] == 0
    assert len(pair.carried()) == 2


def test_nothing_waits_for_a_dead_pair(make_mesh, make_pair):
    """The likeliest pairs are the dead ones, and do not fail until the test has ended."""
    fabric = make_mesh(2)
    dead = [("a0", "b0"), ("a1", "b1")]
    for nics in dead:
        fabric.separate(*nics, resolve_ms=600_000)
    pair = make_pair()
    pair.move()
    assert set(pair.wait_until_up(2)) == {("a0", "b1"), ("a1", "b0")}
    pair.close()
    for nics in dead:
        fabric.separate(*nics, resolve_ms=0)
    eventually(lambda: all(fabric.log(nic, "close") for nic in fabric.nics))


def test_with_no_working_pair_tcp_is_used_and_the_reason_given(make_mesh, make_pair, caplog):
    make_mesh().separate("a0", "b0")
    pair = make_pair(transports="rdma,tcp")
    assert pair.move()["transports"] == ["tcp"]
    assert "separate networks" in pair.initiator.stats()["peers"][0]["reason"]
    eventually(lambda: "separate networks" in caplog.text)
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 1


def test_rdma_alone_fails_with_the_reason(make_mesh, make_pair):
    make_mesh().separate("a0", "b0")
    with pytest.raises(pyxfer.NoPathError, match="separate networks"):
        make_pair().move()


def test_hosts_with_nothing_in_common(host, make_fabric, make_pair):
    host.nic("a0", gids={0: "10.0.0.1"})
    host.nic("b0", gids={0: "fd00::2"})
    host.nic("c0", lid=1)
    make_fabric(host)
    with pytest.raises(pyxfer.NoPathError, match="no kind of GID in common"):
        make_pair().move()
    with pytest.raises(pyxfer.NoPathError, match="only InfiniBand"):
        make_pair(second={"devices": "c0"}).move()


def test_a_list_of_devices_may_be_narrowed_by_other_settings(host, make_fabric, make_engine):
    host.nic("a", lid=1)
    host.nic("a", lid=2, port=2)
    host.nic("b", lid=3)
    fabric = make_fabric(host)
    make_engine(devices="a,b", rdma_port=2, transports="rdma")
    assert [len(fabric.log(nic, "open")) for nic in "ab"] == [1, 0]


def test_a_nic_that_does_not_open(host, make_mesh, make_engine):
    make_mesh().set("a0", fail_open_device=errno.EACCES)
    host.nic("unlisted")
    rdma = rdma_report(make_engine().stats())
    assert [nic["used"] for nic in rdma["nics"]] == [False, True, False]
    with pytest.raises(pyxfer.DeviceError, match=r"a0.*Permission denied.*/dev/infiniband"):
        make_engine(devices="a0,b0")
    with pytest.raises(pyxfer.NoPathError, match="unlisted: libibverbs does not list it"):
        make_engine(devices="^a0,b0", transports="rdma")


@pytest.mark.parametrize("nic", ["a1", "b1"])
@pytest.mark.parametrize(
    "call", ["reg_mr", "create_comp_channel", "create_cq", "create_qp", "modify_qp"]
)
def test_a_call_that_fails_costs_one_nic_and_leaks_nothing(make_mesh, make_pair, nic, call):
    fabric = make_mesh(2)
    pair = make_pair(MIB)
    fabric.set(nic, **{f"fail_{call}": errno.EIO})
    pair.peer.disconnect()
    pair.move()
    eventually(lambda: any("Input/output" in (r["reason"] or "") for r in pair.rails().values()))
    pair.close()
    eventually(lambda: fabric.log(nic, "close"))
    for made, ended in ("create_qp", "destroy_qp"), ("register", "deregister"):
        assert len(fabric.log(nic, made)) == len(fabric.log(nic, ended))


@pytest.mark.parametrize("direction", ["write", "read"])
@pytest.mark.parametrize(
    ("nic", "fault"),
    [("a1", "down"), ("b1", "down"), ("b1", "cut"), ("a1", 4), ("a1", 11), ("a1", 21)],
)
def test_a_failed_rail_is_replaced_and_then_regained(make_mesh, make_pair, nic, fault, direction):
    fabric, pair = make_mesh(2), make_pair()
    pair.wait_until_up(2)
    if fault == "down":
        fabric.down(nic)
    else:
        fabric.set(nic, **{"cut": 1} if fault == "cut" else {"status": fault})
    pair.move(direction)
    eventually(lambda: not any(nic in rail for rail in pair.rails("up")))
    pair.move(direction)
    fabric.set(nic, status=None)
    fabric.heal(nic)
    pair.wait_until_it_carries(nic)


@pytest.mark.parametrize("control", ["works", "is lost with it", "was lost before"])
def test_a_silent_link_is_left_without_waiting_for_its_nic(make_mesh, stack, control):
    """Neither the NIC's timeout nor the heartbeats' gives this reason."""
    fabric = make_mesh(2, retries_ms=600_000)

    def cut_each_link(here):
        for nic in "b0", "b1":  # without TCP, one of them carries the control messages
            with contextlib.ExitStack() as stack:
                pair = stack.enter_context(contextlib.closing(Pair(pyxfer.Engine, MIB)))
                pair.move(), pair.wait_until_up(2)
                if control != "works":
                    stack.enter_context(drop_tcp(pair.target.address))
                if control == "was lost before":
                    pair.move(notify=b"")
                fabric.set(nic, cut=1)
                stack.callback(fabric.set, nic, cut=None)
                while not any(rail["errors"] for rail in pair.rails().values()):
                    pair.move(notify=b"")
                reasons = [rail["reason"] or "" for rail in pair.rails().values()]
                assert any("nothing is acknowledged" in reason for reason in reasons), reasons

    stack.enter_context(Child(fabric.environment(), ISOLATED)).call(cut_each_link)


def test_a_far_slower_link_is_given_next_to_nothing(make_mesh, make_pair):
    make_mesh(2).set("b1", megabits=8)
    pair = make_pair(MIB)
    pair.wait_until_up(2)
    for _ in range(30):
        pair.move()
    carried = pair.carried("remote")
    assert 0 < carried["b1"] < carried["b0"] / 10


def test_tcp_takes_over_from_the_last_rail_and_gives_way_again(make_mesh, make_pair):
    fabric, pair = make_mesh(), make_pair(transports="rdma,tcp")
    assert pair.move()["transports"] == ["rdma"]
    time.sleep(SETTLE)  # or the rail is still being watched, and fails before it gets a slice
    fabric.set("b0", cut=1)
    stats = pair.move()
    assert "tcp" in stats["transports"] and stats["retries"]
    fabric.heal("b0")
    eventually(lambda: pair.move()["transports"] == ["rdma"])


def test_a_write_that_is_still_in_the_network_never_lands_after_its_retry(make_mesh, make_pair):
    fabric, pair = make_mesh(2), make_pair()
    pair.wait_until_up(2)
    fabric.set("b1", hold=1)
    assert pair.move()["retries"]
    pair.theirs[:] = 0
    fabric.set("b1", hold=None)
    held = len(fabric.log("b1", "held"))
    assert held
    eventually(lambda: len(fabric.log("b1", "released")) == held)
    assert not pair.theirs.any()


def test_a_named_nic_is_used_once_it_is_up(make_mesh, make_pair):
    fabric = make_mesh(2)
    fabric.down("a1")
    pair = make_pair(first={"devices": "a0,a1"})
    pair.move()
    assert "not active" in reason_of(pair, "a1", "b1")
    fabric.heal("a1")
    pair.wait_until_it_carries("a1")


def test_gids_are_chosen_again_when_they_change(host, make_fabric, make_pair):
    host.nic("a0", gids={3: "10.0.0.1"})
    host.nic("b0", gids={3: "10.0.0.2"})
    fabric, pair = make_fabric(host), make_pair()
    pair.move()
    fabric.separate("a0", "b0", indexes=[3])
    for name, address in ("a0", "10.0.1.1"), ("b0", "10.0.1.2"):
        host.set_gid(name, 3, None)
        host.set_gid(name, 5, address)
        fabric.raise_event(name, verbs_double.GID_CHANGE)
    pair.move()
    assert pair.rails()["a0", "b0"]["detail"].startswith("GID 5 (10.0.1.1) to GID 5 (10.0.1.2)")


def test_host_memory_takes_its_own_nodes_nics_while_they_work(host, make_fabric, make_pair):
    for name, node in ("a0", 1), ("a1", 0), ("b0", 0), ("b1", 1):
        host.nic(name, (node,), node)
    fabric = make_fabric(host)
    rows = ", ".join(f'"cpu:{node}": [["a1", "b0"], ["a0", "b1"]]' for node in range(1, 8))
    pair = make_pair(nic_matrix="{" + rows + "}")  # in case this test runs on another node
    pair.move()
    eventually(lambda: ("a1", "b0") in pair.rails("up"))
    before = pair.carried().get("a0")
    pair.move()
    assert pair.carried().get("a0") == before
    fabric.down("a1")
    pair.wait_until_it_carries("a0")


def test_an_idle_engine_sleeps(make_mesh, make_pair):
    make_mesh(2)
    pair = make_pair()
    pair.move()
    pair.move("write", np.arange(1000) * 16, np.arange(1000) * 16, 8)
    start = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - start < 0.1

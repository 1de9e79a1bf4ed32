"""The work requests and connections that the NIC is given."""

import numpy as np
import pytest

from harness import KIB, MIB, eventually

both_directions = pytest.mark.parametrize("direction", ["write", "read"])


def every_other(count, length):
    return np.arange(count) * 2 * length


@both_directions
def test_pieces_share_doorbells_and_few_are_signalled(make_mesh, make_pair, direction):
    fabric, pair = make_mesh(), make_pair()
    pair.move(direction, every_other(1000, 2 * KIB), every_other(1000, 2 * KIB), 2 * KIB)
    pair.close()
    posted = fabric.posted("a0")
    read_backs = posted["reads"] if direction == "write" else 0
    assert posted[f"{direction}s"] == posted["requests"] - read_backs == 1000
    assert read_backs < 1000 / 64
    assert posted["signalled"] == posted["doorbells"] < 1000 / 16


@both_directions
def test_neighbours_share_a_request(make_mesh, make_pair, direction):
    fabric, pair = make_mesh(), make_pair()
    adjacent = np.arange(64) * 2 * KIB
    pair.move(direction, adjacent, adjacent, 2 * KIB)
    pair.move(direction, every_other(64, 2 * KIB), adjacent, 2 * KIB)
    pair.close()
    posted = fabric.posted("a0")
    assert posted[f"{direction}s"] == 1 + 64 // 8
    assert posted["entries"] == 1 + 64 + 2 * (direction == "write")  # each ends with a read


def test_small_writes_are_inlined(make_mesh, make_pair):
    fabric, pair = make_mesh(), make_pair()
    for direction, length in ("write", 1), ("write", 128), ("write", 129), ("read", 8):
        pair.move(direction, 5, 77, length)
    pair.close()
    assert (fabric.posted("a0")["writes"], fabric.posted("a0")["inlined"]) == (3, 2)


@both_directions
@pytest.mark.parametrize(("settings", "requests"), [({}, 0), ({"rdma_pack_below": 256}, 3000)])
def test_tiny_pieces_are_packed(make_mesh, make_pair, direction, settings, requests):
    fabric, pair = make_mesh(), make_pair(**settings)
    pair.move(direction, every_other(3000, 256), every_other(3000, 256)[::-1], 256)
    pair.close()
    assert fabric.posted("a0")[f"{direction}s"] == requests


@both_directions
def test_a_modest_nic_is_kept_within_its_limits(make_mesh, make_pair, direction):
    fabric = make_mesh(max_inline=0, max_qp_wr=64, max_sge=2, max_sge_rd=1, max_msg_sz=8 * KIB)
    fabric.set("a0", max_mr_size=1500 * KIB)
    fabric.set("b0", max_mr_size=512 * KIB)
    pair = make_pair(2 * MIB + 5)
    pair.move(direction)
    pair.move(direction, 3, 70_001, MIB)
    pair.move(direction, every_other(300, 3001), np.arange(300) * 3001 + 9, 3001)
    pair.move(direction, every_other(3000, 99), every_other(3000, 99), 99)
    pair.move(direction, 0, 0, 1)
    assert not any(rail["errors"] for rail in pair.rails().values())


def test_both_ends_take_the_smaller_mtu_and_the_full_read_depth(make_mesh, make_pair):
    fabric = make_mesh(read_depth=128)
    fabric.set("b0", mtu=1024, read_depth=16)
    pair = make_pair()
    pair.move("read")
    assert [fabric.log(nic, "connect")[0]["mtu"] for nic in fabric.nics] == [1024, 1024]
    assert fabric.log("a0", "ready")[0]["reads"] == 16
    assert pair.rails()["a0", "b0"]["detail"] == "GID 3 (10.0.0.1) to GID 3 (10.0.0.2), MTU 1024"


def test_settings_reach_the_nic(make_mesh, make_pair):
    fabric = make_mesh()
    settings = {"mtu": 512, "traffic_class": 106, "service_level": 3}
    settings |= {"ack_timeout": 18, "relaxed_ordering": False}
    make_pair(first={f"rdma_{name}": value for name, value in settings.items()}, gids="1").move()
    (connected,) = fabric.log("a0", "connect")
    assert connected.items() >= {"mtu": 512, "class": 106, "level": 3, "gid": 1}.items()
    assert fabric.log("a0", "ready")[0]["timeout"] == 18
    assert [fabric.log(nic, "register")[0]["relaxed"] for nic in fabric.nics] == [0, 1]


def test_the_partition_key_is_for_infiniband_alone(host, make_fabric, make_pair):
    for name, lid in ("a0", 1), ("a1", None), ("b0", 2), ("b1", None):
        host.nic(name, lid=lid)
    fabric = make_fabric(host)
    make_pair(rdma_pkey_index=2).wait_until_up(2)
    assert [fabric.log(nic, "init") for nic in ("a0", "a1")] == [[{"pkey": 2}], [{"pkey": 0}]]


@pytest.mark.parametrize(
    ("prefix", "virtual", "routed"), [("fe80::", 0, 0), ("fe80::", 1, 1), ("fec0:0:0:1::", 0, 1)]
)
def test_infiniband_is_addressed_by_lid(host, make_fabric, make_pair, prefix, virtual, routed):
    host.nic("a0", lid=7)
    host.nic("b0", lid=8)
    host.nic("b0", lid=9, port=2, gids={0: prefix + "9"})
    fabric = make_fabric(host)
    fabric.set("b0", needs_grh=virtual)
    pair = make_pair(second={"rdma_port": 2}, gids="3")  # which is for RoCE alone
    pair.move()
    assert fabric.log("a0", "connect")[0].items() >= {"lid": 9, "global": routed}.items()
    assert fabric.log("b0", "connect")[0].items() >= {"lid": 7, "port": 2}.items()
    assert pair.rails()["a0", "b0:2"]["detail"] == "LID 7 to LID 9, MTU 4096"


def test_a_bond_gets_several_queue_pairs(host, make_fabric, make_pair):
    host.nic("a0")
    host.nic("b0", bond=2)
    make_fabric(host)
    pair = make_pair()
    pair.wait_until_up(4)
    pair.move(), pair.move()
    assert [rail["bytes_sent"] > 0 for rail in pair.rails().values()] == [True] * 4


def test_queue_pairs_are_made_on_demand_and_bounded(make_mesh, make_engine, make_pair):
    fabric = make_mesh(4)
    make_engine().register(np.zeros(KIB))
    assert not any(fabric.log(nic, "create_qp") for nic in fabric.nics)
    pair = make_pair(first={"rdma_max_queue_pairs": 2})
    pair.move()
    pair.wait_until_up(2)
    assert len(pair.rails("up")) == 2
    assert any("rdma_max_queue_pairs" in rail["reason"] for rail in pair.rails("failed").values())


@pytest.mark.parametrize(
    ("direction", "key"), [("write", "bytes_received"), ("read", "bytes_sent")]
)
def test_the_target_counts_one_sided_bytes(make_mesh, make_pair, direction, key):
    make_mesh()
    pair = make_pair()
    pair.move(direction)
    eventually(lambda: sum(nic[key] for nic in pair.target.stats()["nics"]) == 4 * MIB)

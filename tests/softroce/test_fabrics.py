"""Fabrics on which not every pair works, and NICs that fail. fabric_check.py is the long form."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, eventually

MATCHED = {("a0", "b0"), ("a1", "b1")}


def on_the_wire(nic):
    direction = "tx" if nic.startswith("a") else "rx"
    return int(Path(f"/sys/class/net/nic-{nic}/statistics/{direction}_bytes").read_text())


def check_even_use(pair, count, moves):
    """By the kernel's counters, so that the bytes are known to cross the NICs that are named."""
    pair.wait_until_up(count)
    before = {f"{end}{i}": on_the_wire(f"{end}{i}") for end in "ab" for i in range(count)}
    for _ in range(moves):
        pair.move()
    shares = [on_the_wire(nic) - start for nic, start in before.items()]
    assert moves * len(pair.ours) / count / 1.1 <= min(shares) and max(shares) <= 1.1 * min(shares)


def test_single_small_writes_load_four_nics_evenly(fabric, make_pair):
    fabric.build("mesh", 4)
    check_even_use(make_pair(4 * KIB), 4, 400)


@pytest.mark.parametrize("direction", ["write", "read"])
def test_scattered_pieces(fabric, make_pair, direction):
    fabric.build("mesh", 4)
    pair, rng = make_pair(2 * MIB), np.random.default_rng(0)
    for length, count in (100, 10), (257, 3000), (1100, 1500):  # inlined, packed, chained
        scattered, adjacent = rng.permutation(count) * (length + 3), np.arange(count) * length
        pair.move(direction, scattered, scattered[::-1], length)
        pair.move(direction, scattered, adjacent, length)


@pytest.mark.parametrize("kind", ["rails", "rails-drop"])
def test_only_pairs_that_reach_each_other_are_used(fabric, make_pair, kind):
    fabric.build(kind)
    pair = make_pair(64 * KIB, probe_all=True)
    assert pair.move("read", 0, 0, 404)["retries"] == 0
    eventually(lambda: pair.rails("failed"))
    assert all("separate networks" in rail["reason"] for rail in pair.rails("failed").values())
    check_even_use(pair, 2, 40)
    assert set(pair.rails("up")) == MATCHED


def test_a_shared_gid_is_avoided_and_fails_its_probe_if_insisted_on(fabric, make_pair):
    fabric.build("dupgid")
    pair = make_pair(64 * KIB)
    check_even_use(pair, 2, 40)
    assert all(rail["detail"].startswith("GID 2 ") for rail in pair.rails("up").values())

    pair = make_pair(64 * KIB, gids="1", probe_all=True)
    eventually(lambda: len(pair.rails("failed")) == 3)
    assert "on several NICs" in pair.rails()["a1", "b0"]["reason"]  # whose write does land
    assert set(pair.wait_until_up(1)) == {("a0", "b0")}
    pair.move()


@pytest.mark.parametrize("fault", ["down a1", "down b1", "cut b1"])
def test_a_failed_nic_is_replaced_and_then_regained(fabric, make_pair, fault):
    fabric.build("mesh")
    pair, nic = make_pair(2 * MIB), fault[-2:]
    pair.wait_until_up(2)
    fabric.run(*fault.split())
    pair.move(), pair.move("read")
    eventually(lambda: not any(nic in rail for rail in pair.rails("up")))
    fabric.run("heal", nic)
    pair.wait_until_it_carries(nic)


def test_packets_queued_behind_a_failed_rail_never_land(fabric, make_pair):
    fabric.build("mesh")
    pair = make_pair(2 * MIB)
    pair.wait_until_up(2)
    fabric.run("netem", "b1", "delay", "3s")
    before = on_the_wire("b1")
    assert pair.move()["retries"]
    pair.theirs[:] = 0
    eventually(lambda: on_the_wire("b1") > before + 64 * KIB)
    time.sleep(0.5)
    assert not pair.theirs.any()


def test_tcp_takes_over_from_the_last_rail(fabric, make_pair):
    fabric.build("mesh", 1)
    pair = make_pair(MIB, transports="rdma,tcp")
    assert pair.move()["transports"] == ["rdma"]
    fabric.run("cut", "b0")
    assert "tcp" in pair.move()["transports"]
    fabric.run("heal", "b0")
    eventually(lambda: pair.move()["transports"] == ["rdma"])


def test_the_locked_memory_limit(fabric, make_node):
    fabric.build("mesh")
    node = make_node()
    node.call(lambda here: os.setuid(65534))  # root has no limit
    with pytest.raises(pyxfer.LimitError, match="limit is 8192 KiB, and 12288 KiB more"):
        node.register("pool", 6 * MIB)
    node.register("pool", 3 * MIB)

"""Registering host memory, and the routes to GPU memory."""

import errno
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu.gpus import GpuNode, check_move

import cuda_double
import pyxfer
from harness import KIB, MIB, Node, eventually
from rdma import sysfs_trees
from rdma.pairs import bytes_by_nic, rdma_report


def route(engine):
    return engine.stats()["regions"][0]["routes"]["rdma"]


def registered(fabric, nic):
    sizes = [
        sum(call["length"] for call in fabric.log(nic, word)) for word in ("register", "deregister")
    ]
    return sizes[0] - sizes[1]


def test_nics_register_in_parallel_while_transfers_go_on(make_mesh, make_pair):
    fabric, pair = make_mesh(3), make_pair()
    pair.wait_until_up(3)
    nics = ["b0", "b1", "b2"]
    fabric.set(*nics, register_ms=600_000)
    with ThreadPoolExecutor(1) as pool:
        registering = pool.submit(pair.target.register, np.zeros(8 * MIB, np.uint8))
        try:
            eventually(lambda: all(fabric.log(nic, "registering") for nic in nics))
            pair.move()
        finally:
            fabric.set(*nics, register_ms=None)
    assert registering.result().nbytes == 8 * MIB


def test_a_region_is_split_at_the_largest_that_a_nic_takes(make_mesh, make_engine):
    fabric = make_mesh(max_mr_size=MIB)
    engine = make_engine(devices="a0")
    region = engine.register(np.zeros(2 * MIB + 5, np.uint8))
    assert [call["length"] for call in fabric.log("a0", "register")] == [MIB, MIB, 5]
    assert route(engine) == "direct"
    region.unregister()
    assert registered(fabric, "a0") == 0
    assert not fabric.log("b0", "open")


def test_a_nic_that_refuses_host_memory_costs_only_itself(make_mesh, make_pair):
    fabric = make_mesh(2)
    fabric.set("b0", fail_reg_mr=errno.EIO)
    pair = make_pair()
    fabric.set("b0", fail_reg_mr=None)
    assert route(pair.target).startswith("direct on b1; staged on b0: b0 cannot register")
    pair.move()
    assert list(pair.carried("remote")) == ["b1"]


@pytest.fixture
def memlock(stack):
    """The limit that the double is to enforce, which is also this process's."""
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    stack.callback(resource.setrlimit, resource.RLIMIT_MEMLOCK, before)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 * KIB, before[1]))
    return r"limit is 64 KiB, and 8192 KiB more .*4096 KiB on each of 2 NICs.*ulimit -l unlimited"


def test_the_locked_memory_limit_is_named_and_work_undone(make_mesh, make_engine, memlock):
    fabric = make_mesh(2, memlock=6 * MIB, max_mr_size=MIB)
    engine = make_engine(devices="a", transports="rdma")
    with pytest.raises(pyxfer.LimitError, match=memlock):
        engine.register(np.zeros(4 * MIB, np.uint8))
    assert fabric.log("a0", "register") or fabric.log("a1", "register")
    assert registered(fabric, "a0") == registered(fabric, "a1") == 0
    engine.register(np.zeros(3 * MIB, np.uint8))


def test_unless_rdma_is_insisted_on_such_memory_is_staged(make_mesh, make_pair, memlock, caplog):
    make_mesh(2, memlock=6 * MIB)
    pair = make_pair(transports="rdma,tcp")
    assert pair.move()["transports"] == pair.move("read")["transports"] == ["rdma"]
    assert route(pair.target).startswith("staged: the locked-memory limit is 64 KiB")
    eventually(lambda: "ulimit -l unlimited" in caplog.text)


@pytest.mark.parametrize("call", ["reg_mr", "create_cq", "create_qp"])
def test_a_rail_that_hits_the_limit_names_it(make_mesh, make_pair, memlock, call):
    fabric, pair = make_mesh(), make_pair()
    pair.peer.disconnect()
    fabric.set("a0", **{f"fail_{call}": errno.ENOMEM})
    with pytest.raises(pyxfer.NoPathError, match=r"limit is 64 KiB, and each rail needs.*ulimit"):
        pair.move()


def test_root_in_a_rootless_container_has_the_limit_too(make_mesh, memlock):
    make_mesh()
    with Node(prefix=["unshare", "-r"], transports="rdma") as node:
        rdma = rdma_report(node.stats())
    assert rdma["memlock"] == 64 * KIB


@pytest.fixture
def make_gpu_node(stack):
    def make(fabric, *, gpus=None, without=(), allocator="default", **settings):
        double = {"without": without} | ({"pci": gpus} if gpus else {})
        env = fabric.environment(cuda_double.environment(allocator=allocator, **double))
        settings = {"transports": "rdma"} | settings
        return stack.enter_context(GpuNode(double=double, allocator=allocator, env=env, **settings))

    return make


def connect(nodes, nbytes=2 * MIB):
    for seed, node in enumerate(nodes):
        node.register("kv", nbytes, seed=seed)
    nodes[0].connect(nodes[1].address)
    return nodes


def move_both_ways(nodes):
    for direction in "write", "read":
        for lengths in [50], [40_000] * 20, [100] * 500:
            assert check_move(*nodes, direction, lengths) == ["rdma"]


@pytest.mark.parametrize("forced", ["dmabuf", "peermem", "staged"])
def test_each_gpu_route_in_turn(make_mesh, make_gpu_node, forced):
    fabric = make_mesh(dmabuf=1, peermem=1, max_mr_size=MIB)
    settings = {"rdma_gpu_route": forced, "without": ["ordering"]}
    nodes = connect([make_gpu_node(fabric, devices=end, **settings) for end in "ab"])
    assert nodes[0].route("kv")["rdma"].startswith(forced)
    on_gpu = [call["dmabuf"] for call in fabric.log("a0", "register") if call["gpu"]]
    assert on_gpu == {"dmabuf": [1, 1], "peermem": [0, 0], "staged": []}[forced]
    assert len({call["start"] for call in fabric.log("a0", "dmabuf")}) <= 1  # of one dma-buf
    for direction, destination in ("write", nodes[1]), ("read", nodes[0]):
        check_move(*nodes, direction, [40_000])
        assert bool(destination.count("cuFlushGPUDirectRDMAWrites")) == (forced != "staged")
    move_both_ways(nodes)


def test_the_route_is_decided_for_each_nic(make_mesh, make_gpu_node):
    fabric = make_mesh(4, peermem=1)
    fabric.set("a0", "a1", "a3", dmabuf=1)
    fabric.set("a1", fail_reg_dmabuf_mr=errno.EINVAL)
    fabric.set("a3", gpu_unreachable=1)
    nodes = connect([make_gpu_node(fabric, devices=end) for end in "ab"])
    assert (
        nodes[0]
        .route("kv")["rdma"]
        .startswith(
            "dmabuf on a0; peermem on a1, a2; staged on a3: the NIC cannot reach the GPU by dma-buf"
        )
    )
    move_both_ways(nodes)
    assert not nodes[1].count("cuFlushGPUDirectRDMAWrites")
    assert "a3" not in bytes_by_nic(nodes[0].stats())


@pytest.mark.parametrize("fault", ["gpu_unreachable", "cut"])
def test_a_far_nic_spoils_no_registration_and_is_tried_once(
    host, make_fabric, make_gpu_node, fault
):
    gpus = [host.gpu((0, "switch"), 0)]
    host.nic("near", (0, "switch"), 0), host.nic("far", (1,), 1)
    fabric = make_fabric(host, dmabuf=1)
    fabric.set("far", **{fault: 1})
    node = make_gpu_node(fabric, gpus=gpus, rdma_gpu_route="dmabuf")
    for layer in range(5):
        node.register(f"kv{layer}", 64 * KIB)
    assert [len(fabric.log(nic, "create_qp")) for nic in fabric.nics] == [1, 1]
    assert node.route("kv4")["rdma"].startswith("dmabuf")
    fabric.set("near", gpu_unreachable=1)
    with pytest.raises(pyxfer.DeviceError, match="fails on near"):
        make_gpu_node(fabric, gpus=gpus, rdma_gpu_route="dmabuf").register("kv", MIB)


def test_refused_gpu_memory_is_staged_and_explained(tmp_path, make_fabric, make_gpu_node):
    host = sysfs_trees.guest_without_peer_memory(tmp_path, quoted=True)
    fabric = make_fabric(host, dmabuf=1)
    settings = {"gpus": host.gpus, "gpu": 3, "allocator": "expandable", "without": ["dmabuf"]}
    nodes = connect([make_gpu_node(fabric, **settings) for _ in range(2)])
    explained = nodes[0].route("kv")["rdma"]
    assert explained.startswith("staged: ")
    for words in "dma-buf", "Bad address", "modprobe nvidia-peermem", "expandable_segments":
        assert words in explained
    move_both_ways(nodes)
    with pytest.raises(pyxfer.DeviceError, match=r"`auto`.*modprobe nvidia-peermem"):
        make_gpu_node(fabric, rdma_gpu_route="peermem").register("kv", MIB)


def test_each_gpu_uses_its_own_nic_at_both_ends(tmp_path, make_fabric, make_gpu_node):
    host = sysfs_trees.host_with_a_nic_per_gpu(tmp_path)
    fabric = make_fabric(host, peermem=1)
    nics = sysfs_trees.NICS_OF_GPUS
    sender, receiver = (
        make_gpu_node(fabric, gpus=host.gpus, devices=",".join(nics)) for _ in range(2)
    )
    for gpu in range(8):
        for node in sender, receiver:
            node.call(lambda here, gpu: here.gpu.use(gpu), gpu)
            node.register(f"kv{gpu}", (gpu + 1) * 4 * KIB)
    sender.connect(receiver.address)
    for gpu in range(8):
        sender.move("write", f"kv{gpu}", f"kv{7 - gpu}", 0, 0, 1000 + gpu)
    assert bytes_by_nic(sender.stats()) == {nics[gpu]: 1000 + gpu for gpu in range(8)}
    assert bytes_by_nic(sender.stats(), "remote") == {nics[7 - gpu]: 1000 + gpu for gpu in range(8)}

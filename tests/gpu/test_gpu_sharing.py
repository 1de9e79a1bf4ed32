"""CUDA IPC: which route memory takes, and how long peers keep it mapped."""

import os
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gpu.gpus import check_move

import pyxfer
from harness import KIB, MIB, eventually, pattern

PAGES = np.full(200, 4 * KIB)
shareable = pytest.mark.parametrize("allocator", ["default", "expandable"])


def unregister(here, name="kv"):
    here.regions[name].unregister()


def test_each_region_gives_its_route_and_any_remedy(make_node, allocator):
    node = make_node(allocator=allocator)
    node.register("kv", 5 * MIB)
    expected = {
        "default": ["CUDA IPC", "handle"],
        "expandable": ["CUDA IPC", "file descriptor"],
        "async": ["staged", "cannot export", "backend:cudaMallocAsync"],
    }
    route = node.route("kv")["cuda"]
    assert all(words in route for words in expected[allocator]), route


def test_chunks_that_cannot_be_exported_are_staged(make_pair):
    old_torch = {"allocator": "expandable", "double": {"without": ["descriptors"]}}
    initiator, target = make_pair(first={"double": {}}, second=old_torch)
    assert "expandable_segments" in target.route("kv")["cuda"]
    assert check_move(initiator, target, "read", PAGES) == ["shm"]


def test_an_explicit_choice_of_cuda_fails_for_memory_that_cannot_be_shared(make_pair):
    initiator, target = make_pair(allocator="async", transports="cuda")
    with pytest.raises(pyxfer.NoPathError):
        check_move(initiator, target, "write", PAGES)


def test_regions_that_share_an_allocation_come_and_go_separately(make_node):
    owner, reader = make_node(), make_node()
    reader.register("kv", MIB)

    def carve(here):
        start = here.gpu.allocate(3 * MIB)
        here.gpu.upload(start, pattern(3 * MIB, 5))
        for name, offset in ("a", 512), ("b", 2 * MIB - 7):
            here.regions[name] = here.engine.register_address(start + offset, MIB, name)

    owner.call(carve)
    reader.connect(owner.address)
    assert reader.move("read", "kv", "b") == reader.move("read", "kv", "a") == ["cuda"]
    assert np.array_equal(reader.memory("kv"), pattern(3 * MIB, 5)[512:][:MIB])
    owner.call(unregister, "a")
    assert reader.move("read", "kv", "b") == ["cuda"]
    assert np.array_equal(reader.memory("kv"), pattern(3 * MIB, 5)[2 * MIB - 7 :][:MIB])


def test_more_chunks_than_a_process_may_have_open_files(make_node):
    def limit_files(here):
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    nodes = owner, reader = [make_node(allocator="expandable", double={}) for _ in range(2)]
    for node in nodes:
        node.call(limit_files)
    reader.register("kv", MIB)

    def offer(here):
        start = here.gpu.allocate(1024 * MIB)
        here.gpu.upload(start + 1023 * MIB, pattern(MIB, 1))
        here.regions["kv"] = here.engine.register_address(start, 1024 * MIB, "kv")

    owner.call(offer)
    reader.connect(owner.address)
    assert reader.move("read", "kv", "kv", 0, 1023 * MIB, MIB) == ["cuda"]
    assert np.array_equal(reader.memory("kv"), pattern(MIB, 1))
    owner.call(unregister)
    reader.call(unregister)
    assert owner.count("handles") == reader.count("handles") == 0


@shareable
@pytest.mark.parametrize(
    ("visible", "without", "expected"),
    [
        (("0,1", "1,0"), [], "cuda"),
        (("0,1", "1,0"), ["p2p"], "shm"),
        (("0", "1"), [], "cuda"),
        (("0", "1"), ["p2p"], "shm"),
        (("0,1", "1,0"), ["routing"], "shm"),
        (("1", "1,0"), ["p2p"], "cuda"),
    ],
    ids=["peers", "no peer access", "hidden", "hidden, no peer access", "bad IOMMU", "one GPU"],
)
def test_gpu_0_of_each_process_is_known_by_uuid(make_pair, allocator, visible, without, expected):
    first, second = ({"env": {"CUDA_VISIBLE_DEVICES": devices}} for devices in visible)
    nodes = make_pair(2 * MIB, first, second, allocator=allocator, double={"without": without})
    for direction in ("write", "read")[:: 1 if allocator == "default" else -1]:
        assert check_move(*nodes, direction, PAGES)[-1] == expected
    assert [node.count("contexts") for node in nodes] == [1, 1]


@pytest.mark.parametrize(
    ("allocator", "call", "direction"),
    [
        ("default", "cuIpcOpenMemHandle_v2", "write"),
        ("expandable", "cuMemAddressReserve", "read"),
        ("expandable", "cuMemImportFromShareableHandle", "write"),
        ("expandable", "cuMemImportFromShareableHandle", "read"),
        ("expandable", "cuMemMap", "write"),
        ("expandable", "cuMemSetAccess", "read"),
    ],
)
def test_a_refusal_at_any_step_of_mapping_ends_in_staging(make_node, allocator, call, direction):
    nodes = [make_node(allocator=allocator, double={}) for _ in range(2)]
    importer, invalid_device = nodes[direction == "write"], 101
    for seed, node in enumerate(nodes):
        node.register("kv", 8 * MIB, seed=seed)
    importer.fail(call, invalid_device)
    nodes[0].connect(nodes[1].address)
    assert check_move(*nodes, direction, PAGES)[-1] == "shm"
    assert check_move(*nodes, direction, PAGES, seed=1) == ["shm"]
    assert importer.count(call) == 1
    eventually(lambda: not any(map(importer.count, ("mappings", "reservations", "handles"))))
    for node in nodes:
        node.call(unregister)


@shareable
def test_an_engine_reaches_its_own_process(make_node, allocator):
    node = make_node(allocator=allocator)
    node.register("from", 3 * MIB, seed=1)
    node.register("to", 3 * MIB)
    node.connect(node.address)
    assert node.move("write", "from", "to") == ["cuda"]
    assert np.array_equal(node.memory("to"), pattern(3 * MIB, 1))
    node.call(unregister, "from")


def test_a_sandbox_that_names_the_caller_as_every_peer_does_not_confuse_processes(
    make_pair, tmp_path
):
    source, built = Path(__file__).with_name("own_credentials.c"), tmp_path / "own_credentials.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", source, "-o", built], check=True)
    nodes = make_pair(2 * MIB, env={"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {built}"})
    for seed, direction in enumerate(("write", "read")):
        assert check_move(*nodes, direction, PAGES, seed=seed) == ["cuda"]
    node = nodes[0]
    node.register("to", 2 * MIB)
    node.connect(node.address)
    assert node.move("write", "kv", "to") == ["cuda"]
    assert np.array_equal(node.memory("to"), node.memory("kv"))


def test_two_gpus_of_one_process_are_staged(make_node):
    node = make_node(double={})
    node.register("from", MIB, seed=1)
    node.call(lambda here: here.gpu.use(1))
    node.register("to", MIB)
    node.connect(node.address)
    assert node.move("write", "from", "to") == ["shm"]
    assert np.array_equal(node.memory("to"), pattern(MIB, 1))


@shareable
def test_mappings_go_with_the_region_or_with_its_owner(make_pair, allocator):
    reader, owner = make_pair(allocator=allocator, double={})
    reader.move("read", "kv", "kv")
    assert reader.count("mappings") > 0
    owner.call(unregister)
    assert reader.count("mappings") == 0

    owner.register("kv", 8 * MIB)
    reader.move("read", "kv", "kv")
    assert reader.count("mappings") > 0
    owner.kill()
    eventually(lambda: reader.count("mappings") == 0, timeout=5)


@shareable
def test_unregister_reports_an_importer_that_does_not_confirm(make_pair, allocator):
    reader, owner = make_pair(allocator=allocator, gpu_unmap_timeout=0.2)
    owner.register("second", 8 * MIB)
    owner.register("unread", MIB, access="write")
    owner.register("last", 8 * MIB)
    for name in "kv", "second", "last":
        reader.move("read", "kv", name)
    reader.freeze()
    for name in "kv", "second":
        with pytest.raises(pyxfer.StillMappedError, match=f"process {reader.pid} .* not free"):
            owner.call(unregister, name)
    owner.call(unregister, "unread")
    reader.kill()
    eventually(lambda: not any(peer["state"] == "connected" for peer in owner.stats()["peers"]))
    owner.call(unregister, "last")


def test_a_frozen_importer_is_remembered_after_its_connection_is_dropped(make_pair):
    reader, owner = make_pair(gpu_unmap_timeout=0.2)
    idle = owner.descriptors()
    reader.move("read", "kv", "kv")
    reader.freeze()
    owner.call(lambda here, name: here.engine.disconnect(name), reader.name)
    with pytest.raises(pyxfer.StillMappedError):
        owner.call(unregister)
    reader.thaw()
    eventually(lambda: owner.descriptors() < idle)

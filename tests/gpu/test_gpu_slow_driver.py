"""The driver takes its time: over mapping, over launches, and with its lock held.

Each delay is far longer than the test's patience, or is ended by the test, so nothing is timed.
"""

import time

import numpy as np
import pytest
from gpu.gpus import HARSH, check_move

import pyxfer
from harness import KIB, MIB, eventually, pattern

PAGES = np.full(100, 4 * KIB)
OFFSETS = np.arange(100) * 8 * KIB
FOREVER = 1000  # seconds; the test kills the node


def test_regions_are_mapped_before_any_transfer_but_only_if_peers_may_read_them(make_node):
    nodes = first, second = [make_node(double={}, habits=HARSH) for _ in range(2)]
    for node in nodes:
        for name, access in ("kv", None), ("readable", "read"), ("writable", "write"):
            node.register(name, MIB, seed=1, access=access)
    first.connect(second.address)
    eventually(lambda: [node.count("mappings") for node in nodes] == [2, 2])
    second.register("later", MIB)
    eventually(lambda: first.count("mappings") == 3)
    assert first.move("write", "writable", "writable") == ["cuda"]
    assert [node.count("cuIpcOpenMemHandle_v2") for node in nodes] == [3, 3]


@pytest.mark.parametrize("direction", ["write", "read"])
@pytest.mark.parametrize("what", ["mapping", "launch"])
def test_a_rail_that_waits_for_the_driver_is_not_given_up(make_node, what, direction, capfd):
    """The wait is several times that after which a silent peer is lost."""
    settings = {"transports": "cuda" if what == "mapping" else "tcp", "gpu_buffers": 1}
    nodes = [make_node(double={}, habits=HARSH, peer_timeout=1.5, **settings) for _ in range(2)]
    for seed, node in enumerate(nodes):
        node.register("kv", MIB, seed=seed)
    source, destination = nodes[:: 1 if direction == "write" else -1]
    destination.delay(what, 3.2)
    nodes[0].connect(nodes[1].address)
    nodes[0].start_move(direction, "kv", "kv", OFFSETS, OFFSETS, 4 * KIB)
    time.sleep(0.5)
    destination.delay(what, 0)
    assert nodes[0].finish() == [settings["transports"]]
    assert "failed" not in capfd.readouterr().err
    assert np.array_equal(destination.memory("kv")[: 4 * KIB], source.memory("kv")[: 4 * KIB])
    assert destination.count("cuIpcOpenMemHandle_v2") <= 1


@pytest.mark.parametrize("allocator", ["default", "expandable"])
def test_mappings_outlive_a_rail(make_pair, allocator):
    nodes = initiator, target = make_pair(allocator=allocator, double={}, transports="cuda")

    def break_rings(here):
        """Shut down the connected unix stream sockets, which only rings have."""
        import os
        import socket

        for fd in map(int, os.listdir("/proc/self/fd")):
            try:
                with socket.socket(fileno=os.dup(fd)) as found:
                    name = found.getpeername()
                    if isinstance(name, bytes) and name.startswith(b"\0pyxfer-"):
                        found.shutdown(socket.SHUT_RDWR)
                        return True
            except OSError:
                continue
        return False

    for direction in "write", "read":
        check_move(*nodes, direction, PAGES)
    calls = "cuIpcOpenMemHandle_v2", "cuMemImportFromShareableHandle", "cuIpcCloseMemHandle"
    counts = [node.counting(*calls, "cuMemUnmap") for node in nodes]
    for seed in 1, 2:
        assert initiator.call(break_rings)
        for direction in "write", "read":
            assert check_move(*nodes, direction, PAGES, seed=seed) == ["cuda"]
    assert not any(counts[0]() + counts[1]())
    for node, other in (initiator, target), (target, initiator):
        node.call(lambda here: here.regions["kv"].unregister())
        assert other.count("mappings") == 0


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_slow_unmap_holds_up_only_what_the_driver_does(make_node, exclusive):
    decoder = make_node(double={}, workers=1, habits=["exclusive"] * exclusive)
    dying, healthy = make_node(double={}), make_node(double={})
    for seed, node in enumerate((decoder, dying, healthy)):
        node.register("kv", MIB, seed=seed)
        node.register("host", MIB, seed=seed, kind="host")
    dying.connect(decoder.address)
    dying.move("write", "kv", "kv")

    def run_a_long_kernel(here):
        here.release = here.gpu.fill_later(here.gpu.stream(), here.gpu.allocate(64), 1, 0)

    decoder.call(run_a_long_kernel)
    dying.kill()
    eventually(lambda: decoder.count("cuIpcCloseMemHandle"))
    healthy.connect(decoder.address)
    healthy.start_move("write", "kv", "kv")
    assert healthy.call(lambda here: here.transfer.wait(0.2 if exclusive else 30)) != exclusive
    healthy.call(lambda h: h.peer.write(h.regions["host"], h.peer.region("host")).wait())
    assert decoder.stats()["gpus"]
    decoder.call(lambda here: here.release())
    assert healthy.finish() == ["cuda"]
    for name in "kv", "host":
        assert np.array_equal(decoder.memory(name), pattern(MIB, 2))


@pytest.mark.parametrize("direction", ["write", "read"])
def test_a_transfer_ends_by_its_deadline_though_its_own_launch_waits(
    make_pair, transport, direction
):
    nodes = initiator, _ = make_pair(MIB, double={}, workers=1)
    for node in nodes:
        node.register("host", MIB, kind="host")
    initiator.delay("launch", FOREVER)
    initiator.start_move(direction, "kv", "kv", OFFSETS, OFFSETS, 4 * KIB, timeout=0.3)
    with pytest.raises(pyxfer.TimedOutError):
        initiator.finish()
    if transport != "cuda":
        initiator.move("write", "host", "host")
    initiator.call(lambda here: here.regions["kv"].unregister())
    initiator.kill()


@pytest.mark.parametrize("transports", ["cuda", "tcp"])
@pytest.mark.parametrize("fence", ["deadline", "cancel", "revoke"])
def test_a_launch_that_was_taken_back_writes_nothing(make_pair, transports, fence):
    nodes = initiator, target = make_pair(MIB, double={}, transports=transports)
    for direction in "write", "read":
        initiator.move(direction, "kv", "kv", MIB - 1, MIB - 1, 1)
    destination = nodes[fence == "revoke"]
    before, launches = destination.memory("kv"), destination.counting("cuLaunchKernel")
    destination.delay("launch", 1.5)
    pieces = "kv", "kv", OFFSETS, OFFSETS, 4 * KIB
    if fence == "revoke":
        target.call(lambda here: setattr(here, "arrival", here.engine.expect(7)))
        initiator.start_move("write", *pieces, request=7)
    else:
        initiator.start_move("read", *pieces, timeout=0.5 if fence == "deadline" else 60)
    eventually(lambda: launches()[0])
    if fence != "deadline":
        destination.call(lambda h: h.arrival.revoke() if fence == "revoke" else h.transfer.cancel())
    with pytest.raises(pyxfer.Error):
        initiator.finish()
    destination.call(lambda here: here.gpu.call("cuCtxSynchronize"))
    assert np.array_equal(destination.memory("kv"), before)


def test_a_transfer_is_not_final_while_a_copy_engine_has_its_work(make_pair):
    reader, owner = make_pair(4 * MIB, double={})
    reader.move("read", "kv", "kv", 0, 0, 1)
    copies = reader.counting("cuMemcpyAsync")
    reader.delay("launch", 1)
    reader.start_move("read", "kv", "kv")
    eventually(lambda: copies()[0])
    reader.call(lambda here: here.transfer.cancel())
    with pytest.raises(pyxfer.CancelledError):
        reader.finish()
    assert np.array_equal(reader.memory("kv"), owner.memory("kv"))


@pytest.mark.parametrize("direction", ["write", "read"])
def test_several_copies_are_in_flight_at_both_ends(make_pair, transport, direction):
    nodes = make_pair(32 * MIB, double={}, workers=1)
    check_move(*nodes, direction, [1])
    for node in nodes:
        node.delay("launch", 0.4)
    polls = [node.counting("cuEventQuery") for node in nodes]
    began = time.monotonic()

    def move(here):
        ends, offsets = (here.regions["kv"], here.peer.region("kv")), np.arange(128) * 64 * KIB
        parts = (offsets + part * 8 * MIB for part in range(4))
        for transfer in [getattr(here.peer, direction)(*ends, at, at, 32 * KIB) for at in parts]:
            transfer.wait()

    nodes[0].call(move)
    source, destination = nodes[:: 1 if direction == "write" else -1]
    assert destination.count("most busy streams") >= 3
    assert transport == "cuda" or source.count("most busy streams") >= 3
    assert max(count()[0] for count in polls) < 4 * (100 + 1000 * (time.monotonic() - began))


@pytest.mark.parametrize("failing", ["initiator", "target"])
@pytest.mark.parametrize("transports", ["cuda", "tcp"])
def test_a_fault_in_the_models_kernel_fails_gpu_transfers_and_no_others(
    make_node, transports, failing
):
    nodes = initiator, target = [
        make_node(double={}, habits=HARSH, transports=f"{transports},tcp") for _ in range(2)
    ]
    for node in nodes:
        node.register("kv", MIB, seed=1)
        node.register("host", MIB, kind="host")
    initiator.connect(target.address)
    direction = "read" if failing == "initiator" else "write"
    assert initiator.move(direction, "kv", "kv") == [transports]
    nodes[failing == "target"].call(lambda here: here.gpu.driver.double_fault() and None)
    with pytest.raises(pyxfer.DeviceError, match="ILLEGAL_ADDRESS"):
        initiator.move(direction, "kv", "kv")
    initiator.move(direction, "host", "host")

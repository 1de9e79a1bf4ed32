"""Sleep modes put new pages under registered addresses: new bytes or an error, and no fault."""

import numpy as np
import pytest
from gpu.gpus import CHUNK, HARSH

import pyxfer
import release
from harness import KIB, eventually

CHUNKS = 4
directions = pytest.mark.parametrize("direction", ["write", "read"])
transports = pytest.mark.parametrize("transport", ["cuda", "tcp"])


def connect_pools(nodes, direction):
    """Return the source, full of ones, the destination, and a function that moves whole chunks."""
    source, destination = nodes[:: 1 if direction == "write" else -1]
    source.register_pool(CHUNKS, 1)
    destination.register_pool(CHUNKS, 0)
    nodes[0].connect(nodes[1].address)

    def move(chunks=range(CHUNKS), piece=4 * KIB):
        offsets = np.concatenate([c * CHUNK + np.arange(0, CHUNK, piece)[::-1] for c in chunks])
        return nodes[0].move(direction, "kv", "kv", offsets, offsets, piece)

    return source, destination, move


def contents(node, chunks=range(CHUNKS)):
    return node.call(lambda here: [here.pool.bytes_in(chunk) for chunk in chunks])


def remap(here, byte, chunks=None):
    here.pool.sleep(chunks)
    here.pool.wake(byte, chunks)


@pytest.fixture
def make_pools(make_node):
    def make(direction, **arguments):
        return connect_pools([make_node(habits=HARSH, **arguments) for _ in range(2)], direction)

    return make


@transports
@directions
def test_after_waking_the_new_bytes_move(make_pools, transport, direction):
    source, destination, move = make_pools(direction, transports=transport)
    move()
    source.call(remap, 2)
    assert move() == [transport]
    assert contents(destination) == [{2}] * CHUNKS
    source.call(remap, 3, [2])
    destination.call(remap, 0, [1])
    assert move() == [transport]
    assert contents(destination) == [{2}, {2}, {3}, {2}]


@directions
def test_a_released_peer_gets_the_new_bytes_too(make_node, direction):
    nodes = [make_node(double={}), make_node(double={}, env=release.environment())]
    source, destination, move = connect_pools(
        nodes[:: 1 if direction == "write" else -1], direction
    )
    move()
    source.call(remap, 2)
    assert move() == ["cuda"]
    assert contents(destination) == [{2}] * CHUNKS
    source.call(lambda here: here.pool.sleep([1]))
    assert move([0, 2, 3]) == ["cuda"]
    with pytest.raises(pyxfer.Error, match="not mapped"):
        move([1])
    source.call(lambda here: here.pool.sleep([0, 2, 3]))
    eventually(lambda: destination.count("mappings") == 0)
    source.call(lambda here: here.pool.wake(3))
    assert move() == ["cuda"]
    assert contents(destination) == [{3}] * CHUNKS


def test_a_chunk_that_was_away_just_as_it_was_exported_is_still_watched(make_node):
    source, destination = make_node(double={}), make_node(double={})
    source.register_pool(CHUNKS, 1)
    destination.register_pool(CHUNKS, 0)
    source.call(lambda here: here.gpu.driver.double_fail_once(b"cuMemRetainAllocationHandle", 1))
    source.connect(destination.address)
    assert source.move("write", "kv", "kv") == ["cuda"]
    source.call(remap, 2, [0])
    assert source.move("write", "kv", "kv") == ["cuda"]
    assert contents(destination) == [{2}, {1}, {1}, {1}]


@transports
@directions
@pytest.mark.parametrize("sleeper", ["source", "destination"])
def test_only_pieces_in_memory_that_is_asleep_fail(make_pools, transport, direction, sleeper):
    source, destination, move = make_pools(direction, transports=transport)
    move([0])
    asleep = source if sleeper == "source" else destination
    asleep.call(lambda here: here.pool.sleep([1]))
    assert move([0, 2, 3]) == [transport]
    assert contents(destination, [0, 2, 3]) == [{1}] * 3
    for piece in 4 * KIB, CHUNK:  # for the kernel, and for a copy engine
        with pytest.raises(pyxfer.DeviceError, match=r"not mapped.*asleep"):
            move([1], piece)
    asleep.call(lambda here: here.pool.wake(1, [1]))
    assert move() == [transport]
    assert contents(destination) == [{1}] * CHUNKS


@directions
def test_a_sleepers_memory_is_let_go_without_anybody_being_told(make_pools, direction):
    source, destination, move = make_pools(direction, double={})
    move()
    assert destination.count("mappings") == CHUNKS
    source.call(lambda here: here.pool.sleep())
    eventually(lambda: destination.count("mappings") == source.count("handles") == 0)
    source.call(lambda here: here.pool.wake(2))
    eventually(lambda: destination.count("mappings") == CHUNKS)


def test_the_check_costs_the_same_for_more_pieces(make_pools):
    source, destination, move = make_pools("write", double={})
    move()
    calls = "cuMemGetAddressRange_v2", "cuMemGetAccess", "cuPointerGetAttributes"
    checks = [node.counting(*calls) for node in (source, destination)]
    move(piece=512)
    assert sum(checks[0]() + checks[1]()) <= 2 * CHUNKS

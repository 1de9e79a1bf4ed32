"""What every transport must do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyxfer
from harness import GIB, KIB, MIB, PATIENCE, pattern

pytestmark = pytest.mark.usefixtures("transport")


def test_whole_regions_of_awkward_sizes(engine, node, peer, transport):
    for nbytes in (1, 4095, 64 * KIB + 1, 9 * MIB + 7):
        node.register(f"{nbytes}", nbytes, seed=1)
        remote, ours = peer.region(f"{nbytes}"), np.zeros(nbytes, np.uint8)
        with engine.register(ours) as local:
            peer.read(local, remote).wait()
            assert np.array_equal(ours, pattern(nbytes, 1))
            ours[:] = pattern(nbytes, 2)
            transfer = peer.write(local, remote)
            assert transfer.wait() is True
        assert np.array_equal(node.memory(f"{nbytes}"), ours)
        stats = transfer.stats()
        assert (stats["bytes"], stats["pieces"], stats["retries"]) == (nbytes, 1, 0)
        assert stats["transports"] == [transport]
        assert 0 <= stats["queued"] <= stats["elapsed"]


def random_list(rng, nbytes):
    """Offsets in a source, disjoint offsets in a destination, and lengths."""
    longest = int(rng.choice([1, 7, 300, 5000, 200_000, nbytes // 2]))
    count = int(rng.integers(1, min(nbytes // longest, 6000) + 1))
    lengths = rng.integers(0, longest + 1, count) if rng.random() < 0.6 else np.full(count, longest)
    gaps = rng.integers(0, nbytes // count - longest + 1, count) * (
        rng.random(count) < rng.random()
    )
    destination = np.cumsum(lengths + gaps) - lengths
    source = destination if rng.random() < 0.3 else rng.integers(0, nbytes - longest + 1, count)
    order = rng.permutation(count) if rng.random() < 0.7 else np.arange(count)
    return source[order], destination[order], lengths[order]


@pytest.mark.parametrize("direction", ["write", "read"])
def test_random_lists_match_numpy(engine, node, peer, direction):
    nbytes = 3 * MIB
    ours, theirs = pattern(nbytes, 1), pattern(nbytes, 2)
    node.register("pool", nbytes, seed=2)
    local, remote, expected = engine.register(ours), peer.region("pool"), ours.copy()
    source, destination = (expected, theirs) if direction == "write" else (theirs, expected)
    for seed in range(60):
        rng = np.random.default_rng(seed)
        starts, offsets, lengths = random_list(rng, nbytes)
        for start, offset, length in zip(starts, offsets, lengths, strict=True):
            destination[offset : offset + length] = source[start : start + length]
        arguments = [starts, offsets] if direction == "write" else [offsets, starts]
        arguments.append(int(lengths[0]) if len(set(lengths)) == 1 else lengths)
        if seed % 2:
            arguments = [np.asarray(argument).tolist() for argument in arguments]
        getattr(peer, direction)(local, remote, *arguments).wait()
        assert np.array_equal(ours, expected), seed
        assert np.array_equal(node.memory("pool"), theirs), seed


@pytest.mark.parametrize("direction", ["write", "read"])
def test_random_grids_match_numpy(engine, node, peer, direction):
    nbytes, layers = MIB, 4
    ours = [pattern(nbytes, layer) for layer in range(layers)]
    theirs = [pattern(nbytes, 10 + layer) for layer in range(layers)]
    expected = [array.copy() for array in ours]
    for layer in range(layers):
        node.register(f"layer{layer}", nbytes, seed=10 + layer)
    local = [engine.register(array) for array in ours]
    remote = [peer.region(f"layer{layer}") for layer in range(layers)]
    for seed in range(40):
        rng = np.random.default_rng(seed)
        # Each layer's pages hold `parts` fields side by side, padded differently at each end.
        length, parts = int(rng.choice([1, 13, 256, 1152, 40_000])), int(rng.integers(1, 4))
        strides = [length * parts + int(rng.choice([0, 0, 5, 64])) for _ in range(2)]
        pages = min((nbytes - 100) // max(strides), 1500)
        count = int(rng.integers(1, pages + 1))
        here, there = (rng.permutation(pages)[:count] for _ in range(2))
        if seed % 4 == 0:
            here = there = np.arange(count)
        fields = []
        for mine, other in zip(range(rng.integers(1, 5)), rng.permutation(layers), strict=False):
            for bases in rng.integers(0, 100, 2) + length * np.arange(parts)[:, None]:
                fields.append(pyxfer.Field(local[mine], remote[other], length, *bases, *strides))
                at_ours = bases[0] + here[:, None] * strides[0] + np.arange(length)
                at_theirs = bases[1] + there[:, None] * strides[1] + np.arange(length)
                if direction == "write":
                    theirs[other][at_theirs] = expected[mine][at_ours]
                else:
                    expected[mine][at_ours] = theirs[other][at_theirs]
        transfer = getattr(peer, f"{direction}_grid")(fields, here, there)
        transfer.wait()
        assert transfer.stats()["bytes"] == len(fields) * count * length
        for layer in range(layers):
            assert np.array_equal(ours[layer], expected[layer]), seed
            assert np.array_equal(node.memory(f"layer{layer}"), theirs[layer]), seed


def test_empty_batches_succeed_and_still_notify(engine, node, peer):
    node.register("pool", KIB)
    local, remote = engine.register(pattern(KIB, 1)), peer.region("pool")
    peer.write(local, remote, [], [], 16, notify=b"list").wait()
    peer.write(local, remote, KIB, KIB, 0, notify=b"piece").wait()
    peer.write_grid([pyxfer.Field(local, remote, 16)], [], [], notify=b"grid").wait()
    peer.read_grid([], [0], [0]).wait()
    heard = node.call(lambda here: [here.engine.next_notification(0).data for _ in range(3)])
    assert heard == [b"list", b"piece", b"grid"]
    assert not node.memory("pool").any()


def test_the_arrays_of_a_batch_may_be_reused_at_once(engine, node, peer):
    node.register("pool", MIB)
    ours = pattern(MIB, 1)
    local, remote, offsets = engine.register(ours), peer.region("pool"), np.arange(0, MIB, 64)
    node.freeze()
    transfer = peer.write(local, remote, offsets, offsets, 64)
    offsets[:] = 0
    node.thaw()
    transfer.wait()
    assert np.array_equal(node.memory("pool"), ours)


def test_one_bad_piece_moves_nothing_and_is_named(engine, node, peer):
    node.register("pool", 8 * MIB)
    ours = pattern(8 * MIB, 1)
    local, remote = engine.register(ours), peer.region("pool")
    good = np.arange(0, 8 * MIB, KIB, dtype=np.uint64)
    for offset in (8 * MIB - KIB + 1, 8 * MIB, 2**63, 2**64 - 1, 2**64 - KIB):
        bad = good.copy()
        bad[7777] = offset
        for move in (peer.write, peer.read):
            for here, there in ((good, bad), (bad, good)):
                with pytest.raises(pyxfer.OutOfRangeError, match="7777"):
                    move(local, remote, here, there, KIB).wait()
    for index in (8 * KIB, 2**54, 2**64 - 1):  # the second wraps round to offset 0
        for here, there in (([0, 1], [0, index]), ([0, index], [0, 1])):
            with pytest.raises(pyxfer.OutOfRangeError):
                peer.write_grid([pyxfer.Field(local, remote, KIB)], here, there).wait()
    assert not node.memory("pool").any()
    assert np.array_equal(ours, pattern(8 * MIB, 1))


def test_access_is_enforced(engine, node, peer):
    for access in ("read", "write", "local"):
        node.register(access, KIB, fill=7, access=access)
    ours = np.zeros(KIB, np.uint8)
    local = engine.register(ours, access="local")
    assert {region.name: region.access for region in peer.regions()} == {
        "read": "read",
        "write": "write",
    }
    with pytest.raises(pyxfer.NotFoundError):
        peer.region("local")
    with pytest.raises(pyxfer.DeniedError):
        peer.write(local, peer.region("read")).wait()
    with pytest.raises(pyxfer.DeniedError):
        peer.read(local, peer.region("write")).wait()
    assert not ours.any()
    peer.write(local, peer.region("write")).wait()
    peer.read(local, peer.region("read")).wait()
    assert (ours == 7).all()
    assert not node.memory("write").any()


def test_one_forbidden_piece_moves_nothing(engine, node, peer):
    node.register("open", 4 * MIB)
    node.register("guarded", 4 * MIB, access="read")
    local = engine.register(pattern(4 * MIB, 1))
    fields = [pyxfer.Field(local, peer.region(name), 4 * MIB) for name in ("open", "guarded")]
    with pytest.raises(pyxfer.DeniedError):
        peer.write_grid(fields, [0], [0]).wait()
    assert not node.memory("open").any()


def test_regions_come_and_go_while_connected(engine, node, peer):
    local, handles = engine.register(pattern(KIB, 1)), []
    for _ in range(3):
        node.register("pool", KIB)
        handles.append(peer.region("pool"))
        for stale in handles[:-1]:
            with pytest.raises(pyxfer.StaleError):
                peer.write(local, stale).wait()
        assert not node.memory("pool").any()
        peer.write(local, handles[-1]).wait()
        assert np.array_equal(node.memory("pool"), pattern(KIB, 1))
        node.call(lambda here: here.regions["pool"].unregister())
        with pytest.raises(pyxfer.NotFoundError, match="pool"):
            peer.region("pool")


def test_a_region_can_be_waited_for(node, peer):
    later = threading.Timer(0.1, node.register, ["late", KIB])
    later.start()
    assert peer.region("late", timeout=PATIENCE).nbytes == KIB
    later.join()
    with pytest.raises(pyxfer.NotFoundError):
        peer.region("never", timeout=0.5)
    assert peer.region("late", timeout=0).name == "late"


def test_an_engine_reaches_itself(engine):
    source, destination = pattern(MIB, 1), np.zeros(MIB, np.uint8)
    engine.register(destination, "destination")
    myself = engine.connect(engine.address)
    myself.write(engine.register(source), myself.region("destination"), notify=b"hello").wait()
    assert np.array_equal(source, destination)
    assert engine.next_notification(0) == (engine.name, b"hello")


def test_a_notification_comes_once_and_after_its_bytes(engine, node, peer):
    def receive(here, rounds):
        for number in range(1, rounds + 1):
            sender, data = here.engine.next_notification(PATIENCE)
            assert data == bytes([number])
            assert (here.arrays["pool"].reshape(rounds, -1)[number - 1] == number).all()
        return sender, here.engine.next_notification(0.05)

    node.register("pool", 40 * MIB)
    ours = np.zeros(2 * MIB, np.uint8)
    local, remote = engine.register(ours), peer.region("pool")
    node.start(receive, 20)
    for number in range(1, 21):
        ours[:] = number
        offset = (number - 1) * ours.size
        peer.write(local, remote, 0, offset, ours.size, notify=bytes([number])).wait()
    assert node.result() == (engine.name, None)


def test_notifications_alone_keep_their_bytes(node, peer):
    messages = [b"", b"\0", "\u00e9".encode(), pattern(64 * KIB, 1).tobytes()]
    for message in messages:
        peer.notify(message).wait()
    peer.ping().wait()
    heard = node.call(lambda here: list(iter(lambda: here.engine.next_notification(0), None)))
    assert [notification.data for notification in heard] == messages


def test_a_small_transfer_overtakes_a_gibibyte(engine, node, peer):
    node.register("pool", GIB + 4 * KIB)
    local, remote = engine.register(np.zeros(GIB, np.uint8)), peer.region("pool")
    node.freeze()
    large = peer.write(local, remote, 0, 0, GIB, notify=b"large", timeout=100)
    small = peer.write(local, remote, 0, GIB, 4 * KIB, notify=b"small")
    node.thaw()
    assert small.wait() and large.wait()
    heard = node.call(lambda here: [here.engine.next_notification(0).data for _ in range(2)])
    assert heard == [b"small", b"large"]


def test_threads_share_one_peer(engine, node, peer):
    threads, share = 10, 256 * KIB
    node.register("pool", threads * share)
    ours, back = (np.zeros((threads, share), np.uint8) for _ in range(2))
    local, read_into, remote = engine.register(ours), engine.register(back), peer.region("pool")

    def work(thread):
        for turn in range(40):
            length = share >> turn % 10
            ours[thread, :length] = pattern(length, [thread, turn])
            peer.write(local, remote, thread * share, thread * share, length).wait()
            peer.read(read_into, remote, thread * share, thread * share, length).wait()
            assert np.array_equal(back[thread], ours[thread])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


def test_both_ends_write_and_read_at_once(engine, node, peer):
    def exchange(peer, out, read_into):
        inbox, outbox = peer.region("in"), peer.region("out")
        moves = [(peer.write(out, inbox), peer.read(read_into, outbox)) for _ in range(4)]
        assert all(transfer.wait() for pair in moves for transfer in pair)

    nbytes = 16 * MIB
    for name, seed in (("out", 2), ("in", None), ("read_into", None)):
        node.register(name, nbytes, seed=seed)
    inbox, read_into = np.zeros(nbytes, np.uint8), np.zeros(nbytes, np.uint8)
    engine.register(inbox, "in")
    out = engine.register(pattern(nbytes, 1), "out")
    node.connect(engine.address)
    node.start(lambda here: exchange(here.peer, here.regions["out"], here.regions["read_into"]))
    exchange(peer, out, engine.register(read_into))
    node.result()
    for copy in (inbox, read_into):
        assert np.array_equal(copy, pattern(nbytes, 2))
    for name in ("in", "read_into"):
        assert np.array_equal(node.memory(name), pattern(nbytes, 1))


def test_counters_add_up(engine, node, peer, transport):
    node.register("pool", MIB)
    local, remote = engine.register(pattern(MIB, 1)), peer.region("pool")
    before = engine.stats()["counters"]
    peer.write(local, remote, notify=b"").wait()
    peer.read(local, remote, 0, 0, KIB).wait()
    with pytest.raises(pyxfer.OutOfRangeError):
        peer.write(local, remote, 0, MIB, 1).wait()
    stats = engine.stats()
    added = {name: count - before[name] for name, count in stats["counters"].items()}
    assert (added["transfers"], added["errors"]) == (2, 1)
    assert (added["bytes_written"], added["bytes_read"]) == (MIB, KIB)
    (outgoing,) = stats["peers"]
    assert (outgoing["name"], outgoing["state"]) == (node.name, "connected")
    assert outgoing["transport"] == peer.transport == transport
    assert sum(rail["bytes_sent"] for rail in outgoing["rails"]) >= MIB
    theirs = node.stats()["counters"]
    assert theirs["notifications"] == 1
    assert theirs["bytes_received"] >= MIB or transport == "rdma"  # which its target never sees

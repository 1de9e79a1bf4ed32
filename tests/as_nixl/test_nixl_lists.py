"""Descriptor lists, and picking from prepared ones."""

import pickle

import numpy as np
import pytest

from as_nixl.agents import PAGE, POOL
from harness import pattern
from pyxfer.compat.nixl import nixlBind


def random_rows(rng, side, regions, lengths):
    """Strided rows with these lengths, and each of their pieces' offset and length.

    The pieces never overlap. Rows may run on from one region into the next.
    """
    rows, pieces, at, size = [], [], 0, POOL // regions
    for length in lengths:
        stride, count = 512 << rng.integers(3), int(rng.integers(0, 120))
        at += -at % stride
        rows.append((side.base + at, length, 0, stride, count))
        pieces += [(at + i * stride, length) for i in range(count)]
        at += count * stride + size // 4 * int(rng.integers(2)) // len(lengths)
    return np.array(rows, np.uint64), np.array(pieces)


@pytest.mark.parametrize("seed", range(12))
def test_picked_pieces_move_and_no_others(make_side, transport, seed):
    rng = np.random.default_rng(seed)
    sides, regions = [make_side("a", 1), make_side("b", 2)], [1, 8, 256][seed % 3]
    for side in sides:
        metadata = side.offer(*[(at, POOL // regions) for at in range(0, POOL, POOL // regions)])
    a, b = sides
    a.agent.add_remote_agent(metadata)
    lengths = rng.choice([0, 1, 256, 512] if seed % 2 else [256], 24).tolist()
    lists, tables = [], []
    for name, side in ("", a), ("b", b):
        rows, pieces = random_rows(rng, side, regions, lengths)
        if rng.integers(2):
            rows = np.column_stack([np.add(pieces, [side.base, 0]), np.zeros(len(pieces), int)])
        lists.append(a.agent.prep_xfer_dlist(name, rows, "DRAM"))
        tables.append(pieces)
    pairs = []
    for length in set(lengths):
        choices = [rng.permutation(np.flatnonzero(table[:, 1] == length)) for table in tables]
        pairs += zip(*choices, strict=False)
    pairs = rng.permutation(pairs) if seed % 4 < 2 else np.array(sorted(pairs))
    operation = "WRITE" if seed < 6 else "READ"
    wanted = [a.pool.copy(), b.pool.copy()]
    for here, there in pairs:
        (local, length), (remote, _) = tables[0][here], tables[1][there]
        views = wanted[0][local : local + length], wanted[1][remote : remote + length]
        views[operation == "WRITE"][:] = views[operation == "READ"]
    for part in pairs[:1], pairs[1:2], pairs[2:]:
        here, there = part[:, 0].astype(np.int32), part[:, 1].tolist()
        a.run(a.agent.make_prepped_xfer(operation, lists[0], here, lists[1], there))
    assert np.array_equal(a.pool, wanted[0]) and np.array_equal(b.pool, wanted[1])


def test_a_regular_list_is_kept_as_a_run_for_each_region(a, b):
    a.agent.add_remote_agent(b.offer((0, POOL // 2), (POOL // 2, POOL // 2)))
    rows = [(b.base + at, 256, 0) for at in range(0, POOL, 512)]
    prepared = a.agent.prep_xfer_dlist("b", rows, "DRAM")._prepared
    assert (prepared.pieces, prepared.run_count) == (len(rows), 2)


@pytest.mark.parametrize(
    "row, error",
    [
        ((PAGE - 1, 2, 0, 0, 1), nixlBind.nixlNotFoundError),  # across two registrations
        ((0, 1, 1, 0, 1), nixlBind.nixlNotFoundError),  # another device
        ((0, PAGE, 0, PAGE, 3), nixlBind.nixlNotFoundError),
        ((0, 2**64 - 1, 0, 0, 1), nixlBind.nixlNotFoundError),
        ((0, 8, 0, 2**63, 3), nixlBind.nixlInvalidParamError),
        ((0, 8, 0, 0, 2**64 - 1), nixlBind.nixlInvalidParamError),
    ],
)
def test_a_row_outside_the_snapshot_is_named(a, b, row, error):
    a.agent.add_remote_agent(b.offer((0, PAGE), (PAGE, PAGE)))
    rows = np.array([(b.base, 8, 0, 8, 1), (b.base + row[0], *row[1:])], np.uint64)
    with pytest.raises(error, match="descriptor 1"):
        a.agent.prep_xfer_dlist("b", rows, "DRAM")
    with pytest.raises(nixlBind.nixlNotFoundError, match="descriptor 0"):
        a.agent.prep_xfer_dlist("b", rows, "VRAM")


@pytest.mark.parametrize(
    "here, there",
    [
        ([], []),
        ([0], [0, 1]),
        ([-1], [0]),
        ([0], [4]),
        ([0, 2**40], [0, 1]),
        ([0.5], [0]),
        ([0], [3]),
    ],
)
def test_wrong_indices_are_refused(a, b, here, there):
    a.agent.add_remote_agent(b.offer())
    local = a.pages(b, count=4)[0]
    rows = [(b.base + i * PAGE, PAGE - i // 3, 0) for i in range(4)]
    remote = a.agent.prep_xfer_dlist("b", rows, "DRAM")
    with pytest.raises(nixlBind.nixlInvalidParamError):
        a.agent.make_prepped_xfer("WRITE", local, here, remote, there)


def test_lists_of_the_wrong_side_or_agent_are_refused(a, b):
    a.agent.add_remote_agent(b.offer())
    local, remote = a.pages(b)
    released = a.pages(b)[0]
    released.release()
    for agent, first, second in (
        (a, remote, local),
        (a, local, local),
        (b, local, remote),
        (a, released, remote),
    ):
        with pytest.raises(nixlBind.nixlInvalidParamError):
            agent.agent.make_prepped_xfer("WRITE", first, [0], second, [0])
    with pytest.raises(KeyError):
        a.agent.make_prepped_xfer("write", local, [0], remote, [0])
    assert np.array_equal(b.pool, pattern(POOL, 2))


def test_telemetry_merges_neighbours(a, b):
    a.agent.add_remote_agent(b.offer())
    local, remote = a.pages(b, count=9)
    handle = a.run(a.agent.make_prepped_xfer("READ", local, [0, 1, 2, 5], remote, [3, 4, 6, 7]))
    telemetry = a.agent.get_xfer_telemetry(handle)
    assert (telemetry.totalBytes, telemetry.descCount) == (4 * PAGE, 3)
    with pytest.raises(nixlBind.nixlNoTelemetryError):
        b.agent.get_xfer_telemetry(handle)


def test_forms_of_descriptors(a):
    import torch

    get, high = a.agent.get_xfer_descs, 2**63 + 4096
    descs = get([(high, 8, 1), (np.int64(16), 4, 0)], "cuda")
    assert descs == get(np.array([[high - 2**64, 8, 1], [16, 4, 0]]), "VRAM") == get(descs)
    assert (descs.descCount(), descs[0], descs.getType()) == (2, (high, 8, 1), nixlBind.VRAM_SEG)
    descs.append((1, 2, 3))
    assert list(descs)[2] == (1, 2, 3) and descs
    tensor = torch.zeros(4, 4)
    assert a.agent.get_reg_descs([tensor, tensor]).trim()[1] == get(tensor)[0]
    assert get(tensor)[0] == (tensor.data_ptr(), 64, 0)
    for wrong in (
        [(1, 2)],
        [[1, 2, 3]],
        np.zeros((2, 4), int),
        tensor.T,
        a.agent.get_reg_descs(tensor),
    ):
        assert get(wrong, "DRAM") is None
    assert get([(1, 2, 3)]) is None
    with pytest.raises(IndexError):
        get([], "DRAM")


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_descriptors_are_never_unpickled(a, tmp_path):
    for protocol in 0, pickle.DEFAULT_PROTOCOL:
        with pytest.raises(nixlBind.nixlMismatchError):
            a.agent.deserialize_descs(pickle.dumps(Hostile(str(tmp_path / "ran")), protocol))
    assert not list(tmp_path.iterdir())


def test_descriptors_travel_whole_or_not_at_all(a):
    registered = a.agent.get_reg_descs([(1, 2, 3, "päth"), (4, 5, 6, b"\xff")], "FILE")
    for descs in registered, registered.trim():
        data = a.agent.get_serialized_descs(descs)
        assert a.agent.deserialize_descs(data) == descs
        for damaged in (*(data[:cut] for cut in range(len(data))), data + b"x"):
            with pytest.raises(nixlBind.nixlMismatchError):
                a.agent.deserialize_descs(damaged)

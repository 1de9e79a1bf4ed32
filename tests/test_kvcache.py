"""KVCache against plain tensor indexing, and what it refuses."""

import contextlib
import json
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pyxfer
from pyxfer import KVCache

CANON = ["layer", "kv", "page", "token", "head", "dim"]


@pytest.fixture
def pair(transport, make_engine):
    """Two engines, and the first one's handle on the second."""
    a, b = make_engine("a"), make_engine("b")
    return a, b, a.connect(b.address)


class Side:
    """A cache in some order of axes in memory, and `canon`, a view of it in the order of CANON."""

    def __init__(self, draw, sizes, dtype, seed):
        order = draw(st.just(CANON) | st.permutations(CANON[:-1]).map(lambda p: [*p, "dim"]))
        order = draw(st.sampled_from([order, order, draw(st.permutations(CANON))]))
        padded = draw(st.sampled_from([None, *CANON]))
        shape = [sizes[axis] + (axis == padded) for axis in order]
        noise = np.random.default_rng(seed).bytes(math.prod(shape) * np.dtype(dtype).itemsize)
        self.memory = np.frombuffer(bytearray(noise), dtype).reshape(shape)
        self._view = lambda memory: memory.transpose([order.index(axis) for axis in CANON])[
            tuple(slice(sizes[axis]) for axis in CANON)
        ]
        self.canon, self.page_size = self._view(self.memory), sizes["token"]
        names, view = CANON[1:], self.canon
        for axis in ("head", "token"):
            if sizes[axis] == 1 and draw(st.booleans()):
                view = view.squeeze(1 + names.index(axis))
                names.remove(axis)
        if draw(st.booleans()):  # K and V as separate tensors
            view, names = [tuple(layer) for layer in view], names[1:]
        self.layers, self.axes = view, " ".join(names)

    def copy(self):
        memory = self.memory.copy()
        return memory, self._view(memory)

    def slots(self, pages, tokens):
        page, token = np.divmod(np.array(tokens, int), self.page_size)
        return np.array(pages, int)[page], token


@settings(
    max_examples=100,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.data())
def test_any_two_layouts_agree_with_indexing(pair, data):
    a, b, peer = pair
    draw = data.draw

    def number(least, most):
        return draw(st.integers(least, most))

    common = {"layer": number(1, 3), "kv": number(1, 2), "dim": number(1, 5)}
    dtype = draw(st.sampled_from(["u1", "u2", "u4", "u8"]))
    stop = draw(st.sampled_from([8, 16, 24]) | st.integers(0, 30))
    tokens = range(draw(st.sampled_from([0, 0, stop // 2, stop // 3])), stop)
    first = number(0, common["layer"] - 1)
    layers = range(first, number(first + 1, common["layer"]))
    sides, pages, heads = [], [], []
    for seed in (1, 2):
        size = draw(st.sampled_from([1, 2, 3, 4, 8]))
        needed = math.ceil(stop / size)
        heads.append(range(number(0, 2), number(3, 5)))  # head 2 is always shared
        sizes = {"page": needed + number(1, 3), "token": size, "head": len(heads[-1]), **common}
        sides.append(Side(draw, sizes, dtype, seed))
        pages.append(draw(st.permutations(range(sizes["page"])))[: needed + number(0, 1)])
    push = draw(st.booleans())

    source, target = (0, 1) if push else (1, 0)
    untouched = sides[source].memory.copy()
    wanted, view = sides[target].copy()
    there, here = (sides[i].slots(pages[i], tokens) for i in (target, source))
    for layer in layers:
        for head in set(heads[0]) & set(heads[1]):
            moved = sides[source].canon[layer][:, here[0], here[1], head - heads[source].start]
            view[layer][:, there[0], there[1], head - heads[target].start] = moved

    with (
        KVCache(a, sides[0].layers, axes=sides[0].axes, first_head=heads[0].start) as ours,
        KVCache(b, sides[1].layers, axes=sides[1].axes, first_head=heads[1].start) as theirs,
    ):
        peer.ping().wait()  # hear that the last example's cache is gone
        which = {"tokens": tokens, "layers": layers}
        arrival = theirs.expect(7, pages=pages[1], **which) if push else None
        move = ours.send if push else ours.fetch
        (transfer := move(peer, *pages, **which, request=7 if push and tokens else None)).wait()
        if push:
            is_whole = set(heads[1]) <= set(heads[0]) or not tokens
            assert arrival.wait(None if is_whole else 0) == is_whole
            assert arrival.stats()["bytes"] == transfer.stats()["bytes"]
    np.testing.assert_array_equal(sides[target].memory, wanted)
    np.testing.assert_array_equal(sides[source].memory, untouched)


def pool(layers=2, pages=6, tokens=4, heads=2, dim=8, dtype=np.uint16, seed=None):
    shape = layers, 2, pages, tokens, heads, dim
    if seed is None:
        return np.zeros(shape, dtype)
    return np.random.default_rng(seed).integers(1, 200, shape).astype(dtype)


def cache(engine, memory, **arguments):
    return KVCache(engine, memory, axes="kv page token head dim", **arguments)


@pytest.mark.parametrize(
    ("axes", "shape", "pieces"),
    [
        ("kv page token head dim", (2, 6, 4, 2, 8), 2),
        ("page kv head token dim", (6, 2, 2, 4, 8), 1),
        ("page head token kv dim", (6, 2, 4, 2, 8), 1),
        ("page token dim", (6, 4, 576), 1),
    ],
)
def test_equal_layouts_move_whole_pages(pair, axes, shape, pieces):
    a, b, peer = pair
    ours, _ = (KVCache(engine, np.zeros((3, *shape), np.uint8), axes=axes) for engine in (a, b))
    transfer = ours.send(peer, [4, 1], [0, 3])
    transfer.wait()
    assert transfer.stats()["pieces"] == 3 * 2 * pieces


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_torch_tensors_with_wider_keys_than_values(pair, dtype):
    torch = pytest.importorskip("torch")
    a, b, peer = pair
    source, target = (
        [[fill(5, 4, 2, dim).to(getattr(torch, dtype)) for dim in (12, 8)] for _ in range(2)]
        for fill in (torch.randn, torch.zeros)
    )
    ours, _ = KVCache(a, source), KVCache(b, target)
    ours.send(peer, torch.tensor([3, 0], dtype=torch.int32), np.array([1, 4], np.int16)).wait()
    for sent, received in zip(source, target, strict=True):
        for here, there in zip(sent, received, strict=True):
            assert torch.equal(here.float()[[3, 0]], there.float()[[1, 4]])
            assert not there.float()[[0, 2, 3]].any()


def test_two_ranks_fill_one_ranks_pages(pair):
    a, b, peer = pair
    whole, received = pool(seed=1), pool()
    arrival = cache(b, received).expect(7, senders=2)
    cache(a, whole[..., :1, :].copy()).send(peer, [0, 1], [5, 2], request=7).wait()
    assert not arrival.wait(0.05)
    with pyxfer.Engine() as other:
        second = cache(other, whole[..., 1:, :].copy(), first_head=1)
        second.send(other.connect(b.address), [0, 1], [5, 2], request=7).wait()
    arrival.wait()
    np.testing.assert_array_equal(received[:, :, [5, 2]], whole[:, :, [0, 1]])


def test_each_cache_of_a_request_counts_as_a_sender(pair):
    a, b, peer = pair
    ours = [cache(a, pool(seed=1), name=name) for name in ("full", "windowed")]
    theirs = [cache(b, pool(), name=name) for name in ("full", "windowed")]
    arrival = theirs[0].expect(7, senders=2)
    for one in ours:
        assert not arrival.wait(0.02)
        one.send(peer, [1], [2], request=7).wait()
    assert arrival.wait()


@pytest.mark.parametrize("tokens", [range(4095), range(3, 4096), range(17, 4001)])
def test_a_ragged_end_leaves_the_other_pages_whole(pair, tokens):
    a, b, peer = pair
    rng = np.random.default_rng(1)
    source = rng.integers(1, 256, (2, 260, 2, 8, 16, 4), np.uint8)
    target, wanted = np.zeros_like(source), np.zeros_like(source)
    here, there = (rng.permutation(260)[:256] for _ in range(2))
    ours, _ = (KVCache(*side, axes="page kv head token dim") for side in ((a, source), (b, target)))
    (transfer := ours.send(peer, here, there, tokens=tokens)).wait()
    page, token = np.divmod(tokens, 16)
    wanted[:, there[page], :, :, token] = source[:, here[page], :, :, token]
    np.testing.assert_array_equal(target, wanted)
    assert transfer.stats()["pieces"] <= 2 * (256 + 16 * 16)


def test_a_layout_in_format_1_is_understood(pair):
    a, b, peer = pair
    target = np.zeros((3, 2, 4), np.uint8)
    record = b"""{"version": 1, "pages": 2, "page_size": 2, "first_head": 0, "heads": 1, "later": 0,
        "layers": [[{"region": %d, "offset": 8, "dtype": "uint8", "itemsize": 1, "width": 4,
                     "page": 8, "token": 4, "head": 0, "dim": 1}]]}"""
    b.register(record % b.register(target)._key, name="kv-cache")
    source = np.arange(8, dtype=np.uint8).reshape(1, 2, 4)
    KVCache(a, [source], axes="page token dim").send(peer, [0], [1]).wait()
    np.testing.assert_array_equal(target, [0 * source[0], 0 * source[0], source[0]])


def test_layer_by_layer_arrives_with_the_last_layer(pair):
    a, b, peer = pair
    source, target = pool(layers=3, seed=1), pool(layers=3)
    ours, arrival = cache(a, source), cache(b, target).expect(7)
    for layer in range(3):
        assert not arrival.wait(0.02)
        assert not target[layer:].any()
        ours.send(peer, [1], [2], layers=layer, request=7).wait()
    arrival.wait()
    np.testing.assert_array_equal(target[:, :, 2], source[:, :, 1])


def test_nothing_is_written_after_revoke(pair):
    a, b, peer = pair
    target = pool()
    ours, theirs = cache(a, pool(seed=1)), cache(b, target)
    theirs.expect(7)  # the arrival need not be kept
    for request in range(100, 300):  # nor do later requests push it out
        theirs.expect(request).revoke()
    ours.send(peer, [1], [2], layers=0, request=7).wait()
    assert theirs.revoke(7)
    assert not theirs.revoke(8)
    with pytest.raises(pyxfer.RevokedError):
        ours.send(peer, [1], [2], layers=1, request=7).wait()
    assert target[0].any()
    assert not target[1].any()


def test_a_replaced_cache_is_described_again(pair):
    a, b, peer = pair
    source, target = pool(seed=1), pool(tokens=2)
    ours = cache(a, source)
    with cache(b, pool()):
        ours.send(peer, [1], [2]).wait()
    cache(b, target)
    with contextlib.suppress(pyxfer.Error):  # the sender may not have heard yet
        ours.send(peer, [1], [0, 3], tokens=4).wait()
    ours.send(peer, [1], [0, 3], tokens=4).wait()
    np.testing.assert_array_equal(target[:, :, 3], source[:, :, 1, 2:])


@pytest.mark.parametrize(
    ("theirs", "arguments", "words"),
    [
        (pool(layers=3), {}, "number of layers is 2 here but 3 there"),
        (pool(dtype=np.float16), {}, "dtype of layer 0 is uint16 here but float16 there"),
        (pool(dim=4), {}, "`dim` in layer 0 is 8 here but 4 there"),
        (pool()[:, :1], {}, "tensors in a layer .* is 2 here but 1 there"),
        (pool(), {"first_head": 2}, "heads 0 to 1 are here, and heads 2 to 3 there"),
        (pool(), {"first_layer": 2}, "layers 0 to 1 are here, and layers 2 to 3 there"),
        (pool(), {"name": "draft"}, "'kv-cache' of 'b' does not exist"),
    ],
)
def test_caches_that_do_not_fit_are_refused(pair, theirs, arguments, words):
    a, b, peer = pair
    cache(b, theirs, **arguments)
    with pytest.raises(pyxfer.Error, match=words):
        cache(a, pool(seed=1)).send(peer, [0], [0]).wait()
    assert not theirs.any()


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (b"\xff" * 64, "no description"),
        (b"[" * 100_000, "no description"),
        (json.dumps({"version": 1, "layers": [[{}]]}).encode(), "no description"),
        (json.dumps({"version": 2}).encode(), "format 2: upgrade"),
    ],
    ids=["binary", "nested", "incomplete", "newer"],
)
def test_a_region_that_is_no_cache_is_refused(pair, record, words):
    a, b, peer = pair
    b.register(record, name="kv-cache")
    with pytest.raises(pyxfer.InvalidError, match=words):
        cache(a, pool()).send(peer, [0], [0]).wait()


@pytest.mark.parametrize(
    ("pages", "remote_pages", "arguments", "words"),
    [
        ([6], [0], {}, r"pages\[0\] is 6, but that cache has pages 0 to 5"),
        ([0, 1], [0, 6], {}, r"remote_pages\[1\] is 6"),
        ([-1], [0], {}, "is -1"),
        ([0.0], [0], {}, "integer"),
        ([0, 1], [3, 3], {}, "page 3 is named twice"),
        ([0, 1], [0], {}, "hold 8 tokens and `remote_pages` 4"),
        ([0], [0], {"tokens": 5}, "hold 4 tokens"),
        ([0], [0], {"layers": 2}, "layers is"),
        ([0], [0], {"layers": range(0, 2, 2)}, "consecutive"),
        ([0], [0], {"layers": slice(0, 2)}, "an integer or a range"),
    ],
)
def test_bad_pages_move_nothing(pair, pages, remote_pages, arguments, words):
    a, b, peer = pair
    ours, _ = cache(a, pool(seed=1)), cache(b, target := pool())
    with pytest.raises(pyxfer.InvalidError, match=words):
        ours.send(peer, pages, remote_pages, **arguments).wait()
    ours.send(peer, [], []).wait()
    with pytest.raises(pyxfer.InvalidError, match=words):  # at once, now that the layout is known
        ours.send(peer, pages, remote_pages, **arguments)
    assert not target.any()


@pytest.mark.parametrize(
    ("layers", "axes", "words"),
    [
        ([np.zeros((4, 2))], "page width", "must name `page` and `dim`"),
        ([np.zeros((4, 2, 2))], "page dim dim", "each once"),
        ([np.zeros((4, 2, 2))], "page dim", r"shape \(4, 2, 2\)"),
        ([], "page dim", "at least one layer"),
        ([np.zeros((4, 2))[::-1]], "page dim", "reversed"),
        ([np.broadcast_to(np.zeros(2), (4, 2))], "page dim", "broadcast"),
        ([np.zeros((3, 4, 2))], "kv page dim", "3 entries"),
        ([np.zeros((4, 2)), np.zeros((5, 2))], "page dim", "layer 1 has"),
        ([np.zeros((4, 4, 2)), np.zeros((4, 4, 2)).swapaxes(0, 1)], "page token dim", "laid out"),
    ],
)
def test_a_bad_description_leaves_nothing_registered(layers, axes, words):
    with pyxfer.Engine() as engine:
        with pytest.raises(pyxfer.InvalidError, match=words):
            KVCache(engine, layers, axes=axes)
        assert engine.stats()["regions"] == []


def test_closing_unregisters_and_revokes():
    with pyxfer.Engine() as engine:
        with KVCache(engine, pool(), axes=" KV, Page,token  head,dim, ") as closed:
            arrival = closed.expect(7)
        assert engine.stats()["regions"] == []
        assert isinstance(arrival.exception(), pyxfer.RevokedError)
        with pytest.raises(pyxfer.ClosedError):
            closed.send(engine.connect(engine.address), [0], [1])

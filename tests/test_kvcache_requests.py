"""KVCache under a server: arrivals by coverage, calls that never block, stages and shared bytes."""

import threading
import weakref

import numpy as np
import pytest
from test_kvcache import cache, pair, pool  # noqa: F401

import pyxfer
from cluster.stores import DictStore
from harness import PATIENCE, eventually

# ruff: noqa: F811

LONG = 20 * PATIENCE  # no test lasts as long
either_layout = pytest.mark.parametrize("layout", ["known", "unknown"])


def learn(ours, peer, layout):
    if layout == "known":
        ours.send(peer, [], []).wait()


def has_layout_thread():
    return any(thread.name == "pyxfer-layout" for thread in threading.enumerate())


# Arrivals that end by coverage.


def test_pages_arrive_when_the_last_byte_does_whatever_the_senders_say(pair, make_engine):
    a, b, peer = pair
    whole, target, other = pool(layers=3, seed=1), pool(layers=3), make_engine()
    arrival = cache(b, target).expect("a", pages=[5, 2], tokens=7, senders=1)
    ranks = [
        (cache(engine, whole[..., head : head + 1, :].copy(), first_head=head), link)
        for head, (engine, link) in enumerate([(a, peer), (other, other.connect(b.address))])
    ]
    parts = [
        (rank, {"layers": layer, "tokens": tokens, "more": layer == 1})
        for layer in (2, 0, 1)
        for tokens in (range(3, 7), range(3))
        for rank in ranks
    ]
    moved = 0
    for (ours, link), which in parts:
        link.ping().wait()  # the receiver has finished with the last commit
        assert not arrival.done() and arrival.stats()["bytes"] == moved
        (transfer := ours.send(link, [0, 1], [5, 2], request="a", **which)).wait()
        moved += transfer.stats()["bytes"]
    assert arrival.wait()
    assert arrival.stats()["bytes"] == moved == np.count_nonzero(target) * target.itemsize
    np.testing.assert_array_equal(target[:, :, 5], whole[:, :, 0])
    np.testing.assert_array_equal(target[:, :, 2, :3], whole[:, :, 1, :3])


def test_a_part_sent_twice_counts_once(pair):
    a, b, peer = pair
    ours, target = cache(a, pool(seed=1)), pool()
    arrival = cache(b, target).expect(7, pages=[2])
    for tokens in (4, 4, range(1, 3)):
        ours.send(peer, [1], [2], layers=0, tokens=tokens, request=7).wait()
    ours.send(peer, [1], [2], layers=1, tokens=3, request=7).wait()
    assert not arrival.wait(0.05)
    ours.send(peer, [1], [2], request=7).wait()
    assert arrival.wait() and arrival.stats()["bytes"] == target[:, :, 2].nbytes


@pytest.mark.parametrize(
    ("remote_pages", "which"),
    [
        ([2, 3], {"tokens": 6, "layers": 0}),
        ([2, 4], {"tokens": 7, "layers": 0}),
        ([2, 4], {"tokens": 6}),
    ],
    ids=["page", "token", "layer"],
)
def test_a_send_to_other_bytes_is_denied_and_the_arrival_goes_on(pair, remote_pages, which):
    a, b, peer = pair
    ours, target = cache(a, pool(seed=1)), pool()
    arrival = cache(b, target).expect("a", pages=[2, 4], tokens=6, layers=0)
    with pytest.raises(pyxfer.DeniedError, match="outside the pages that are expected"):
        ours.send(peer, [0, 1], remote_pages, request="a", **which).wait()
    assert not target.any() and not arrival.done()
    ours.send(peer, [0, 1], [2, 4], tokens=6, layers=0, request="a").wait()
    assert arrival.wait()


def test_a_read_does_not_cover_pages(pair):
    a, b, peer = pair
    arrival = cache(b, pool()).expect(7, pages=[2])
    with pytest.raises(pyxfer.DeniedError, match="written, not read"):
        cache(a, pool()).fetch(peer, [1], [2], request=7).wait()
    assert not arrival.done()


def test_pages_do_not_arrive_while_a_transfer_could_still_write_them(pair):
    a, b, peer = pair
    ours, theirs = cache(a, pool(seed=1)), cache(b, pool())
    waits_for_a_layout = cache(a, pool(), name="absent")
    arrival = theirs.expect("a", pages=[2])
    held = waits_for_a_layout.send(peer, [1], [2], request="a", timeout=LONG)
    ours.send(peer, [1], [2], request="a").wait()
    assert not arrival.wait(0.05)
    held.cancel()
    with pytest.raises(pyxfer.SenderFailedError):
        arrival.wait()


def test_a_timeout_says_how_much_has_come(pair):
    _, b, _ = pair
    with pytest.raises(pyxfer.TimedOutError, match="'a': 0 of 512 bytes"):
        cache(b, pool()).expect("a", pages=[2], timeout=0.01).wait()


def test_a_destination_longer_than_one_message(pair):
    a, b, peer = pair
    count = 150_000
    source, target = (np.full((1, 2 * count, 1), fill, np.uint8) for fill in (1, 0))
    ours, theirs = (pyxfer.KVCache(*end, axes="page dim") for end in ((a, source), (b, target)))
    pages = np.random.default_rng(1).permutation(2 * count)[:count]
    arrival = theirs.expect("a", pages=pages)
    assert ours.send(peer, np.arange(count), pages, request="a").wait() and arrival.wait()
    assert target.sum() == arrival.stats()["bytes"] == count


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"pages": [6]}, "pages 0 to 5"),
        ({"pages": [1, 1]}, "named twice"),
        ({"pages": [1], "tokens": 5}, "hold 4 tokens"),
        ({"pages": [1], "layers": 2}, "layers is"),
        ({"tokens": 4}, "need pages"),
        ({"layers": 0}, "need pages"),
    ],
)
def test_a_bad_expect_leaves_the_id_free(engine, arguments, words):
    theirs = cache(engine, pool())
    with pytest.raises(pyxfer.InvalidError, match=words):
        theirs.expect("a", **arguments)
    assert theirs.expect("a", pages=[]).wait()


def test_a_revoke_before_the_expect_is_heard_and_remembered(pair):
    a, b, peer = pair
    ours, theirs = cache(a, pool(seed=1)), cache(b, target := pool())
    waiting = ours.send(peer, [1], [2], request="a", timeout=LONG)
    peer.ping().wait()
    assert not theirs.revoke("a")
    with pytest.raises(pyxfer.RevokedError):
        waiting.wait(PATIENCE)
    assert isinstance(theirs.expect("a", pages=[2]).exception(), pyxfer.RevokedError)
    assert not target.any()


# Without pages, a call that raises must leave no hole.


@either_layout
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("cause", ["busy", "bad option", "bad page"])
def test_a_refused_layer_is_repeated_or_fails_the_request(
    transport, make_engine, layout, cause, repeats
):
    a, b = make_engine(max_pending=1), make_engine()
    source, target, peer = pool(layers=3, seed=1), pool(layers=3), a.connect(b.address)
    ours, arrival = cache(a, source), cache(b, target).expect(7)
    learn(ours, peer, layout)

    def send(layer, pages=(1,), **options):
        return ours.send(peer, pages, [2], layers=layer, request=7, **options)

    blocker = peer.notify(b"", request=8)
    with pytest.raises(pyxfer.BusyError if cause == "busy" else pyxfer.InvalidError):
        send(0, **{"busy": {}, "bad option": {"timeout": -1}, "bad page": {"pages": [6]}}[cause])
    blocker.cancel()
    send(1).wait()
    if repeats:
        assert send(0).wait() and send(2).wait() and arrival.wait()
        np.testing.assert_array_equal(target[:, :, 2], source[:, :, 1])
        return
    for operation in (send(2), arrival):
        with pytest.raises(pyxfer.SenderFailedError, match="was refused"):
            operation.wait()


@pytest.mark.parametrize(
    "mistake",
    [
        {"remote_pages": [99]},
        {"remote_pages": [2.5]},
        {"remote_pages": [2, 3]},
        {"tokens": 10_000},
        {"layers": range(9)},
        {"layers": 9},
    ],
    ids=str,
)
def test_a_corrected_call_makes_up_for_a_mistaken_one(pair, mistake):
    a, b, peer = pair
    ours, arrival = cache(a, pool(seed=1)), cache(b, pool()).expect(7)
    learn(ours, peer, "known")
    right = {"pages": [1], "remote_pages": [2], "request": 7}
    with pytest.raises(pyxfer.InvalidError):
        ours.send(peer, **right | {"layers": 0} | mistake)
    assert all(ours.send(peer, layers=layer, **right).wait() for layer in range(2))
    assert arrival.wait()


def test_a_last_call_makes_up_for_a_refused_one_however_fast_it_is(pair, monkeypatch):
    def slowly(*arguments, real=pyxfer._submit.Submitter.make_up_for):
        peer.ping().wait(), peer.ping().wait(), peer.ping().wait()
        real(*arguments)

    a, b, peer = pair
    ours, arrival = cache(a, pool(seed=1)), cache(b, pool()).expect(7)
    learn(ours, peer, "known")
    with pytest.raises(pyxfer.InvalidError):
        ours.send(peer, [99], [2], layers=0, request=7)
    monkeypatch.setattr(pyxfer._submit.Submitter, "make_up_for", slowly)
    assert ours.send(peer, [1], [2], request=7).wait() and arrival.wait()


def test_a_finished_sender_can_use_a_number_again_after_a_revoke(pair):
    a, b, peer = pair
    ours, theirs = cache(a, pool(seed=1)), cache(b, pool())
    arrival = theirs.expect(7, pages=[2, 3])
    assert ours.send(peer, [1], [2], request=7).wait() and arrival.revoke()
    early = ours.send(peer, [1], [4], request=7)
    peer.ping().wait()
    assert theirs.expect(7, pages=[4]).wait() and early.wait()


@either_layout
def test_another_chunk_does_not_make_up_for_a_refused_one(pair, layout):
    a, b, peer = pair
    ours, arrival = cache(a, pool(seed=1)), cache(b, pool()).expect(7)
    learn(ours, peer, layout)
    with pytest.raises(pyxfer.InvalidError):
        ours.send(peer, [0], [2], request=7, more=True, priority="urgent")
    ours.send(peer, [1], [3], request=7, more=True).wait()
    peer.notify(b"", request=7)
    with pytest.raises(pyxfer.SenderFailedError):
        arrival.wait()


def test_with_pages_a_refused_layer_can_come_after_the_last(pair):
    a, b, peer = pair
    ours, arrival = cache(a, pool(seed=1)), cache(b, pool()).expect("a", pages=[2])
    with pytest.raises(pyxfer.InvalidError):
        ours.send(peer, [1], [2], layers=0, request="a", timeout=-1)
    ours.send(peer, [1], [2], layers=1, request="a").wait()
    assert not arrival.wait(0.05)
    assert ours.send(peer, [1], [2], layers=0, request="a").wait() and arrival.wait()


# Calls that never block.


@pytest.mark.parametrize("verb", ["send", "fetch"])
@pytest.mark.parametrize("state", ["connected", "connecting"])
def test_calls_return_while_the_peer_is_frozen(transport, make_engine, node, verb, state):
    engine = make_engine(timeout=LONG, peer_timeout=LONG)
    node.call(lambda here: vars(here).update(cache=cache(here.engine, p := pool(seed=2)), pool=p))
    ours, peer = cache(engine, memory := pool(seed=1)), None
    if state == "connected":
        peer = engine.connect(node.address)
    node.freeze()
    peer, move = peer or engine.connect(node.address, wait=False), getattr(ours, verb)
    pages = np.array([1])
    transfers = [move(peer, pages, pages + 1, layers=layer) for layer in range(2)]
    pages[0] = 3  # the arrays may be reused at once
    cancelled, late = move(peer, [4], [4]), move(peer, [5], [5], timeout=0.01)
    assert cancelled.cancel() and pyxfer.wait_any([late, *transfers]) is late
    assert isinstance(late.exception(), pyxfer.TimedOutError)
    node.thaw()
    assert all(transfer.wait() for transfer in transfers)
    wanted = [pool(seed=1), pool(seed=2)]
    to = verb == "send"
    wanted[to][:, :, 1 + to] = wanted[not to][:, :, 2 - to]
    np.testing.assert_array_equal([memory, node.call(lambda here: here.pool)], wanted)
    eventually(lambda: not has_layout_thread())


def test_calls_that_end_while_the_peer_is_frozen_are_let_go(make_engine, node):
    engine = make_engine(peer_timeout=LONG)
    ours, peer = cache(engine, pool()), engine.connect(node.address)
    node.freeze()
    transfer = ours.send(peer, [0], [0])
    first = weakref.ref(transfer._handle)

    def keep_one_waiting():
        nonlocal transfer
        earlier, transfer = transfer, ours.send(peer, [0], [0])
        earlier.cancel()
        return first() is None

    eventually(keep_one_waiting)


@pytest.mark.parametrize("end", ["cancel", "abort", "cache", "peer", "engine"])
def test_whatever_ends_a_waiting_call_ends_its_thread(make_engine, node, end):
    engine = make_engine(timeout=LONG, peer_timeout=LONG)
    ours, peer = cache(engine, pool()), engine.connect(node.address)
    node.freeze()
    transfer = ours.send(peer, [0], [0], request="a")
    assert has_layout_thread()
    ends = {"cancel": transfer.cancel, "abort": lambda: peer.abort("a")}
    (ends | {"cache": ours.close, "peer": peer.close, "engine": engine.close})[end]()
    assert eventually(transfer.exception)
    eventually(lambda: not has_layout_thread())


def test_a_timeout_waits_for_the_peer_to_make_its_cache(pair):
    a, b, peer = pair
    ours = cache(a, pool(seed=1))
    patient = ours.send(peer, [1], [2], timeout=LONG)
    with pytest.raises(pyxfer.NotFoundError):
        ours.send(peer, [1], [3]).wait()
    cache(b, target := pool())
    assert patient.wait() and target[:, :, 2].all() and not target[:, :, 3].any()


def test_the_receiver_hears_why_a_call_failed_later(pair):
    a, b, peer = pair
    arrival = cache(b, pool(dim=4)).expect("a", pages=[0], timeout=LONG)
    transfer = cache(a, pool()).send(peer, [0], [0], request="a")
    for operation, error in (transfer, pyxfer.InvalidError), (arrival, pyxfer.SenderFailedError):
        with pytest.raises(error, match="8 here but 4 there"):
            operation.wait(PATIENCE)


def test_a_replaced_worker_is_found_without_waiting_for_the_store(make_engine):
    store = DictStore()
    a, b = (make_engine(name, metadata=store) for name in "ab")
    ours, _, peer = cache(a, pool(seed=1)), cache(b, pool()), a.connect("b")
    ours.send(peer, [0], [0]).wait()
    b.close()
    eventually(lambda: not peer.connected)
    cache(make_engine("b", metadata=store), target := pool(tokens=2))
    asked_by, refresh = [], peer._connection.refresh
    peer._connection.refresh = lambda *arguments: (
        asked_by.append(threading.current_thread()) or refresh(*arguments)
    )
    ours.send(peer, [1], [0, 3], tokens=4).wait()
    assert asked_by and threading.current_thread() not in asked_by
    assert target[:, :, [0, 3]].all()


# Pipeline stages.


@either_layout
@pytest.mark.parametrize("by_pages", [False, True])
@pytest.mark.parametrize(
    ("senders", "receivers"),
    [([0, 2, 5], None), (None, [0, 3, 5]), ([0, 2, 5], [0, 1, 4, 5])],
    ids=["stages to one", "one to stages", "unequal stages"],
)
def test_stages_move_the_layers_that_they_share(
    transport, make_engine, senders, receivers, by_pages, layout
):
    def stages(memory, bounds):
        spans = [range(*ends) for ends in zip(bounds or [0], (bounds or [0, 5])[1:], strict=False)]
        return [
            (span, engine := make_engine(), cache(engine, memory[span.start : span.stop], **first))
            for span in spans
            for first in [{"first_layer": span.start} if bounds else {}]
        ]

    source, target = pool(layers=5, seed=1), pool(layers=5)
    sending, transfers = stages(source, senders), []
    for theirs, engine, receiver in stages(target, receivers):
        sharing = [stage for stage in sending if set(stage[0]) & set(theirs)]
        arrival = receiver.expect(7, **{"pages": [2]} if by_pages else {"senders": len(sharing)})
        for ours, own, sender in sharing:
            learn(sender, peer := own.connect(engine.address), layout)
            assert not arrival.done()
            for layer in sorted(set(ours) & set(theirs)):
                transfers.append(sender.send(peer, [1], [2], layers=layer, request=7))
        assert arrival.wait()
        np.testing.assert_array_equal(target[theirs, :, 2], source[theirs, :, 1])
    assert all(transfer.wait() for transfer in transfers)


def test_a_stage_numbers_layers_as_the_model_does(pair):
    a, b, peer = pair
    ours = cache(a, source := pool(seed=1), first_layer=16)
    cache(b, target := pool(), first_layer=17)
    with pytest.raises(pyxfer.OutOfRangeError, match=r"range\(16, 18\), as they are numbered"):
        ours.send(peer, [1], [2], layers=0)
    with pytest.raises(pyxfer.InvalidError, match="share no layer"):
        ours.send(peer, [1], [2], layers=16).wait()
    ours.send(peer, [1], [2]).wait()
    np.testing.assert_array_equal(target[0, :, 2], source[1, :, 1])
    assert not target[1].any()


# Shared bytes, access, and copies within an engine.


def test_groups_that_share_bytes(pair):
    a, b, peer = pair
    source, target = pool(seed=1), pool()

    def groups(engine, memory):
        yield cache(engine, memory, name="full", overlap=True)
        halves = memory.reshape(2, 2, 12, 2, 2, 8)
        with pytest.raises(pyxfer.OverlapError):
            cache(engine, halves, name="window")
        yield cache(engine, halves, name="window", overlap=True)

    (full, window), theirs = groups(a, source), list(groups(b, target))
    arrivals = theirs[0].expect("full", pages=[0]), theirs[1].expect("window", pages=[3])
    full.send(peer, [1], [0], request="full").wait()
    assert arrivals[0].wait()
    theirs[0].close()
    window.send(peer, [4], [3], request="window").wait()
    assert arrivals[1].wait()
    np.testing.assert_array_equal(target[:, :, 0], source[:, :, 1])
    np.testing.assert_array_equal(target[:, :, 1, 2:], source[:, :, 2, :2])


def test_a_cache_that_peers_may_only_read(pair):
    a, b, peer = pair
    ours, theirs = cache(a, mine := pool()), cache(b, shared := pool(seed=1), access="read")
    with pytest.raises(pyxfer.DeniedError):
        ours.send(peer, [0], [1]).wait()
    with pytest.raises(pyxfer.DeniedError):
        theirs.expect(7, pages=[1])
    ours.fetch(peer, [0], [1]).wait()
    theirs.fetch(b.connect(a.address), [2], [0]).wait()  # its owner may still fill it
    np.testing.assert_array_equal([mine[:, :, 0], shared[:, :, 2]], [pool(seed=1)[:, :, 1]] * 2)


@pytest.mark.parametrize("access", [None, "read", "local"])
def test_copies_between_two_caches_of_one_engine(transport, make_engine, access):
    engine = make_engine(advertise="elsewhere.invalid:1")
    hot = cache(engine, memory := pool(seed=1))
    cold = cache(engine, offloaded := pool(tokens=8), name="host", access=access)
    hot.send(cold, [4, 1], [3]).wait()
    np.testing.assert_array_equal(offloaded[:, :, 3, 4:], memory[:, :, 1])
    hot.fetch(cold, [0, 2], [3]).wait()
    cold.send(hot, [3], [3, 5]).wait()
    hot.send(hot, [0], [1]).wait()
    np.testing.assert_array_equal(memory, pool(seed=1)[:, :, [4, 4, 1, 4, 4, 1]])


def test_copies_that_cannot_be_made(make_engine, engine):
    first, second = (cache(engine, pool(), name=name, access="local") for name in "ab")
    with pytest.raises(pyxfer.DeniedError, match="a copy needs"):
        first.send(second, [0], [0])
    with pytest.raises(pyxfer.InvalidError, match="this cache's engine"):
        first.send(cache(make_engine(), pool()), [0], [0])
    with pytest.raises(pyxfer.InvalidError, match=r"'wide' .* does not fit"):
        first.send(cache(engine, pool(dim=16), name="wide"), [0], [0])
    second.close()
    with pytest.raises(pyxfer.ClosedError):
        first.send(second, [0], [0])

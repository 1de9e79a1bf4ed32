"""An engine of the release and one of this checkout work together, whichever is the initiator."""

import contextlib
import itertools
from pathlib import Path

import numpy as np
import pytest
import verbs_double
from gpu.gpus import GpuNode, copied, scatter

import pyxfer
from harness import KIB, MIB, PATIENCE, Node, eventually, flood, pattern
from rdma.sysfs_trees import Host
from release import SITE

POOL, PAGE = 4 * MIB, 4 * KIB
SECRET = "the cluster's secret"
serials = itertools.count(1)


class Pair:
    """Two connected nodes. The initiator has `here.local` and `here.remote`, which are fresh in
    each test, and the target has that region as `here.region`."""

    def __init__(self, initiator, target, transport):
        self.initiator, self.target, self.transport = initiator, target, transport
        initiator.connect(target.address)

    def renew(self):
        self.request = next(serials)
        self.name = name = f"pool {self.request}"
        self.initiator.register(name, POOL, seed=1)
        self.target.register(name, POOL, seed=2)
        self.target.call(lambda here: setattr(here, "region", here.regions[name]))
        self.initiator.call(
            lambda here: vars(here).update(local=here.regions[name], remote=here.peer.region(name))
        )

    def start(self, direction, *pieces, **options):
        def start(here):
            move = getattr(here.peer, direction)
            here.transfer = move(here.local, here.remote, *pieces, **options)

        self.initiator.call(start)

    def finish(self):
        stats = self.initiator.call(lambda here: here.transfer.wait() and here.transfer.stats())
        assert stats["transports"] == [self.transport]

    def expect(self):
        request = self.request
        self.target.call(lambda here: setattr(here, "arrival", here.engine.expect(request)))

    def start_flood(self):
        def start(here, request):
            here.transfer = flood(here.peer.write, here.local, here.remote, request=request)

        self.expect()
        self.initiator.call(start, self.request)
        eventually(lambda: np.array_equal(self.memories()[1][:PAGE], pattern(PAGE, 1)))

    def memories(self):
        return self.initiator.memory(self.name), self.target.memory(self.name)

    def check(self, direction, here, there, lengths):
        """Exactly these pieces have moved."""
        ours, theirs = pattern(POOL, 1), pattern(POOL, 2)
        if direction == "write":
            theirs = copied(theirs, ours, there, here, lengths)
        else:
            ours = copied(ours, theirs, here, there, lengths)
        assert np.array_equal(self.memories(), (ours, theirs))


@pytest.fixture(scope="module", params=["old-to-new", "new-to-old"])
def environments(request, released):
    return (released, {}) if request.param == "old-to-new" else ({}, released)


@pytest.fixture(scope="module", params=["tcp", "shm", "rdma", "cuda-gpu", "tcp-gpu"])
def connected(request, environments, tmp_path_factory):
    transport, _, on_gpu = request.param.partition("-")
    settings = [{"env": env, "transports": transport, "secret": SECRET} for env in environments]
    if transport == "rdma":
        host = Host(tmp_path_factory.mktemp("fabric") / "sys")
        for nic in ("a0", "a1", "b0", "b1"):
            host.nic(nic)
        fabric = verbs_double.Fabric(host)
        for own, devices in zip(settings, "ab", strict=True):
            own.update(env=fabric.environment(own["env"]), devices=devices)
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context((GpuNode if on_gpu else Node)(**own)) for own in settings]
        for node, env in zip(nodes, environments, strict=True):
            assert (str(SITE) in Path(f"/proc/{node.pid}/maps").read_text()) == bool(env)
        yield Pair(*nodes, transport)


@pytest.fixture
def pair(connected):
    connected.renew()
    return connected


@pytest.mark.parametrize("direction", ["write", "read"])
@pytest.mark.parametrize(
    "lengths",
    [[3 * MIB], [100] * 3000, np.random.default_rng(0).integers(1, 20 * KIB, 200)],
    ids=["large", "small pieces", "unequal pieces"],
)
def test_lists(pair, direction, lengths):
    here, there = (scatter(end, lengths, POOL) for end in (0, 1))
    pair.start(direction, here, there, lengths)
    pair.finish()
    pair.check(direction, here, there, lengths)


@pytest.mark.parametrize("direction", ["write", "read"])
def test_grids(pair, direction):
    layers = np.arange(4) * MIB
    ours, theirs = (np.random.default_rng(end).permutation(MIB // PAGE)[:100] for end in (0, 1))

    def start(here):
        fields = [
            pyxfer.Field(here.local, here.remote, PAGE, local_base=at, remote_base=at)
            for at in layers.tolist()
        ]
        here.transfer = getattr(here.peer, f"{direction}_grid")(fields, ours, theirs)

    pair.initiator.call(start)
    pair.finish()
    pair.check(direction, *(np.add.outer(layers, at * PAGE).ravel() for at in (ours, theirs)), PAGE)


def test_a_request_in_parts_and_its_notification(pair):
    pair.start("write", 0, 0, MIB, request=pair.request, more=True)
    pair.expect()
    pair.finish()
    assert not pair.target.call(lambda here: here.arrival.done())
    pair.start("write", MIB, MIB, MIB, request=pair.request, notify=b"all sent")
    assert pair.target.call(lambda here: here.arrival.wait())
    pair.check("write", 0, 0, 2 * MIB)
    pair.finish()
    heard = pair.target.call(lambda here: tuple(here.engine.next_notification(PATIENCE)))
    assert heard == (pair.initiator.name, b"all sent")


def test_the_receiver_hears_of_a_cancel(pair):
    pair.start_flood()
    pair.initiator.call(lambda here: here.transfer.cancel())
    with pytest.raises(pyxfer.SenderFailedError):
        pair.target.call(lambda here: here.arrival.wait())


def test_revoke(pair):
    pair.start_flood()
    assert pair.target.call(lambda here: here.arrival.revoke())
    with pytest.raises(pyxfer.RevokedError):
        pair.finish()


def test_unregister(pair):
    pair.start_flood()
    pair.target.call(lambda here: here.region.unregister())
    with pytest.raises(pyxfer.RevokedError):
        pair.finish()
    pair.start("write")
    with pytest.raises(pyxfer.StaleError):
        pair.finish()


def test_disconnect_and_reconnect(pair):
    pair.start_flood()
    pair.target.call(lambda here, name: here.engine.disconnect(name), pair.initiator.name)
    with pytest.raises((pyxfer.PeerLostError, pyxfer.RevokedError)):
        pair.finish()
    eventually(lambda: not pair.initiator.call(lambda here: here.peer.connected))
    pair.start("write")
    pair.finish()
    pair.check("write", 0, 0, POOL)


def test_no_secret_works_and_a_wrong_one_is_refused(environments, make_node):
    def ping(here, address, secret):
        with pyxfer.Engine(secret=secret) as engine:
            return engine.connect(address).ping().wait()

    def open_guarded(here):
        here.guarded = pyxfer.Engine(secret=SECRET)
        return here.guarded.address

    initiator, target = (make_node(env=env) for env in environments)
    assert initiator.call(ping, target.address, None)
    guarded = target.call(open_guarded)
    for address, secret in (guarded, "another"), (guarded, None), (target.address, SECRET):
        with pytest.raises(pyxfer.UnauthenticatedError):
            initiator.call(ping, address, secret)


def kv_cache(engine, fill=0, layers=2, **arguments):
    memory = np.full((layers, 4, 8), fill, np.uint8)
    return pyxfer.KVCache(engine, memory, axes="page dim", **arguments), memory


@pytest.fixture
def old(make_node, released):
    """A released engine with `here.cache`, whose `here.memory` holds ones."""
    node = make_node("old", env=released)
    shape = 2, 4, 8

    def start(here):
        here.memory = np.ones(shape, np.uint8)
        here.cache = pyxfer.KVCache(here.engine, here.memory, axes="page dim")

    node.call(start)
    return node


def old_sends(old, engine, **options):
    old.connect(engine.address)
    return old.call(lambda here: here.cache.send(here.peer, [0], [1], **options).wait())


def test_caches_of_both_releases_fit(engine, old):
    ours, memory = kv_cache(engine, 2, first_layer=0)
    arrival = ours.expect(7)
    assert old_sends(old, engine, request=7) and arrival.wait() and (memory[:, 1] == 1).all()
    old.call(lambda here: setattr(here, "arrival", here.cache.expect(7)))
    peer = engine.connect(old.address)
    assert all([ours.send(peer, [0], [3], layers=n, request=7).wait() for n in range(2)])
    assert old.call(lambda here: here.arrival.wait() and (here.memory[:, 3] == 2).all())


def test_a_released_receiver_hears_of_an_abort_and_of_a_refused_layer(engine, old):
    old.call(lambda here: setattr(here, "arrivals", [here.cache.expect(n) for n in range(2)]))
    (ours, _), peer = kv_cache(engine), engine.connect(old.address)
    assert peer.abort(0).wait()
    with pytest.raises(pyxfer.InvalidError):
        ours.send(peer, [0], [0], layers=0, request=1, timeout=0)
    ours.send(peer, [0], [0], layers=1, request=1)
    for number, words in enumerate(["aborted", "was refused"]):
        with pytest.raises(pyxfer.SenderFailedError, match=words):
            old.call(lambda here, number: here.arrivals[number].wait(), number)


def test_a_text_id_is_refused_by_name(engine, old):
    peer = engine.connect(old.address)
    old.call(lambda here: setattr(here, "arrival", here.engine.expect(0)))
    for transfer in peer.notify(b"", request="a"), peer.abort("a"):
        with pytest.raises(pyxfer.RefusedError, match="'old' runs a release without text request"):
            transfer.wait()
    assert peer.ping().wait() and not old.call(lambda here: here.arrival.done())


@pytest.mark.parametrize("starts", ["before", "after"])
def test_an_arrival_with_pages_refuses_a_released_sender_by_name(engine, old, starts):
    def start(here):
        here.transfer = here.cache.send(here.peer, [0], [1], request=7)
        here.peer.ping().wait()

    ours, memory = kv_cache(engine)
    old.connect(engine.address)
    if starts == "before":
        old.call(start)
    arrival = ours.expect(7, pages=[1])
    if starts == "after":
        old.call(start)
    with pytest.raises(pyxfer.RefusedError, match=r"'old' runs a release .* with pages"):
        arrival.wait()
    assert not memory.any()


@pytest.mark.parametrize("feature", [{"first_layer": 2}, {"overlap": True}], ids=str)
def test_a_released_sender_refuses_a_newer_cache_by_name(engine, old, feature):
    _, memory = kv_cache(engine, **feature)
    with pytest.raises(pyxfer.InvalidError, match=f"{min(feature)}': upgrade"):
        old_sends(old, engine)
    assert not memory.any()


@pytest.mark.parametrize("connects", ["before", "after"])
def test_a_released_peer_does_not_see_overlapping_regions(engine, old, caplog, connects):
    if connects == "before":
        old.connect(engine.address)
    memory = bytearray(8)
    for name in "abc":
        engine.register(memory, name, overlap=True)
    if connects == "after":
        old.connect(engine.address)
    assert old.call(lambda here: [region.name for region in here.peer.regions()]) == ["a"]
    eventually(lambda: "'old' runs a release without overlapping regions" in caplog.text)
    assert caplog.text.count("overlapping") == 1

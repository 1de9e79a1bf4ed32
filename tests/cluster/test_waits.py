"""What an operator sees of requests: how they end, and what the open ones wait for."""

import json
import os
import re
import socket

import numpy as np
import pytest

import pyxfer
import pyxfer.metrics
from cluster.commands import run
from cluster.stores import DictStore, free_ports
from harness import MIB, ROOT, eventually, flood
from pyxfer._cli import _show, top
from pyxfer.metadata._record import Record


def series(engine, name, label=None):
    return {
        sample.labels.get(label): sample.value
        for family in pyxfer.metrics.collector().collect()
        for sample in family.samples
        if sample.name == name and sample.labels["address"] == engine.address and sample.value
    }


def screen(*engines):
    """What `top` shows, less the engines of other tests."""
    with (console := _show.console()).capture() as shown:
        reports = [one.stats() | {"pid": 1, "time": 0} for one in engines]
        console.print(top._render({"nics": [], "engines": [top._compare(r, r) for r in reports]}))
    return "\n".join(" ".join(line.split()) for line in shown.get().splitlines())


def alerts(*engines):
    """The series that the recommended alert watches."""
    page = (ROOT / "docs/metrics.md").read_text()
    (name,) = re.findall(r"Are transfers failing\? \| `rate\((\w+)\[5m\]\) > 0`", page)
    return [sum(series(engine, name).values()) for engine in engines]


@pytest.mark.parametrize("how", ["cancel", "abort", "revoke"])
def test_an_abort_is_counted_by_status_and_raises_no_alert(engine, target, caplog, how):
    ours, theirs = (
        pyxfer.KVCache(one, np.zeros((30, 2, 2, 16, 3, 64), "f2"), axes="kv page token head dim")
        for one in (engine, target)
    )
    peer, arrival = engine.connect(target.address), theirs.expect("request", pages=[0])
    ours.send(peer, [0], [0], layers=0, request="request").wait()
    if how == "revoke":
        arrival.revoke()
    elif how == "abort":
        peer.abort("request").wait()
    else:
        ours.send(peer, [0], [0], layers=0, request="unexpected").cancel()
    request = "unexpected" if how == "cancel" else "request"
    for layer in range(1, 30):
        with pytest.raises((pyxfer.RevokedError, pyxfer.SenderFailedError)):
            ours.send(peer, [0], [0], layers=layer, request=request).wait()
    arrival.revoke()
    errors = series(engine, "pyxfer_peer_errors_total", "status")
    assert errors == engine.stats()["errors_by_status"] and sum(errors.values()) >= 29
    ended = "sender failed" if how == "abort" else "revoked"
    assert series(target, "pyxfer_engine_arrivals_total", "status") == {ended: 1}
    assert alerts(engine, target) == [0, 0] and not caplog.messages


def test_failures_raise_the_alert_at_the_end_that_sees_them(engine, target, caplog):
    for request in range(20):
        with pytest.raises(pyxfer.TimedOutError):
            target.expect(request, timeout=0.001).wait()
    peer, arrival = engine.connect(target.address), target.expect(20)
    peer.notify(b"", request=20).wait(), arrival.wait()
    assert target.stats()["arrivals_by_status"] == {"ok": 1, "timed out": 20}
    assert alerts(engine, target) == [0, 20]
    assert "an arrival has failed (1 so far): timed out" in eventually(lambda: caplog.text)
    assert len(caplog.messages) < 3
    with pytest.raises(pyxfer.TimedOutError):
        peer.notify(b"", request=21, timeout=0.01).wait()
    assert series(engine, "pyxfer_engine_errors_total", "status") == {"timed out": 1}
    assert alerts(engine) == [1]


def test_probes_of_dead_records_raise_no_alert(make_engine):
    store, nowhere = DictStore(), f"127.0.0.1:{free_ports(1)[0]}"
    store.records = {name: Record(name, nowhere, 1).encode() for name in ("restarted", "dead")}
    engine = make_engine("restarted", metadata=store)
    with pytest.raises(pyxfer.TimedOutError):
        engine.wait_for_peers(1, timeout=0.1)
    assert alerts(engine) == [0] and engine.stats()["errors_by_status"] == {}
    with pytest.raises(pyxfer.RefusedError):
        engine.connect("dead")
    assert alerts(engine) == [1]


def test_refused_callers_are_counted_by_reason(make_engine):
    engine, stranger = make_engine("decode", secret="ours"), make_engine(secret="theirs")
    for _ in range(3):
        with pytest.raises(pyxfer.UnauthenticatedError):
            stranger.connect(engine.address)
    host, _, port = engine.address.rpartition(":")
    with socket.create_connection((host, int(port))) as health_probe:
        health_probe.sendall(b"GET /healthz HTTP/1.1\r\nHost: decode\r\n\r\n")
        eventually(lambda: engine.stats()["refused_handshakes"]["other_protocol"])
    wrong = engine.stats()["refused_handshakes"]["wrong_secret"]
    assert 3 <= wrong <= 6  # a connect() that is refused before it waits tries once more
    counts = series(engine, "pyxfer_engine_refused_handshakes_total", "reason")
    assert counts == {"wrong_secret": wrong, "other_protocol": 1}
    assert f"decode refused handshakes wrong_secret: {wrong}, other_protocol: 1" in screen(engine)


def test_grants_and_transfers_say_what_they_wait_for(make_engine, stack):
    text = 'a "text" id \x1b[0m' + os.urandom(4).hex()
    sender, receiver = make_engine("sender"), make_engine("receiver")
    local, _ = sender.register(bytearray(64)), receiver.register(bytearray(64), "pool")
    peer = sender.connect(receiver.address)
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    nowhere = f"127.0.0.1:{silent.getsockname()[1]}"
    held = [receiver.expect(text, timeout=600), receiver.expect(2**64 - 1, senders=2, timeout=600)]
    peer.write(local, peer.region("pool"), request=2**64 - 1).wait()
    held.append(peer.write(local, peer.region("pool"), request="mistyped", timeout=600))
    held.append(sender.connect(nowhere, wait=False).ping(timeout=600))

    unexpected = eventually(lambda: receiver.stats()["unexpected_transfers"])
    assert unexpected == [{"request": "mistyped", "peer": "sender"}]
    first, second = receiver.stats()["grants"]
    assert (first["request"], first["waits_for"], first["peers"]) == (text, "first transfer", [])
    assert 0 < first["elapsed"] < first["time_left"] < 600
    assert (second["request"], second["waits_for"]) == (2**64 - 1, "next transfer")
    assert (second["senders_done"], second["senders"], second["bytes_done"]) == (1, 2, 64)
    waiting = sender.stats()["waiting_transfers"]
    assert [(t["peer"], t["request"], t["waits_for"], t["bytes"]) for t in waiting] == [
        ("receiver", "mistyped", "grant", 64),
        (nowhere, None, "connection", 0),
    ]
    waits = series(sender, "pyxfer_engine_waiting_transfers", "waits_for")
    assert waits == {"grant": 1, "connection": 1}

    def shown():
        reading = json.loads(run("top", "--once", "--json", "--interval", 0.01).stdout)
        return [one for one in reading["engines"] if one["address"] == receiver.address]

    assert eventually(shown)[0]["grants_by_wait"] == {"first transfer": 1, "next transfer": 1}
    lines = screen(sender, receiver)
    assert "sender transfer mistyped receiver grant" in lines and "1 of 2 senders" in lines
    assert "receiver incoming mistyped sender expect" in lines and "\x1b" not in lines
    for handle in held[:2]:
        handle.revoke()
    assert receiver.stats()["grants"] == []


def test_a_frozen_end_leaves_the_other_waiting_for_data(make_engine, make_node):
    engine, node = make_engine(peer_timeout=600), make_node("far", peer_timeout=600)
    node.register("pool", 4 * MIB)
    node.call(lambda here: setattr(here, "arrival", here.engine.expect(7, timeout=600)))
    peer, local = engine.connect(node.address), engine.register(bytearray(4 * MIB))
    transfer = flood(peer.write, local, peer.region("pool"), request=7)
    eventually(lambda: node.stats()["grants_by_wait"] == {"data": 1})
    assert node.stats()["grants"][0]["peers"] == [engine.name]
    eventually(lambda: engine.stats()["waiting_transfers"][0]["bytes_done"])
    node.freeze()
    eventually(lambda: engine.stats()["transfers_by_wait"] == {"data": 1})
    transfer.cancel()


def test_the_lists_are_bounded_and_the_counts_are_not(engine, target):
    peer = engine.connect(target.address)
    held = [target.expect(n, timeout=600) for n in range(1000)]
    held += [peer.notify(b"", request=n, timeout=600) for n in range(1000, 2000)]
    grants, transfers = target.stats(), engine.stats()
    assert [grant["request"] for grant in grants["grants"]] == list(range(256))
    assert grants["grants_by_wait"] == {"first transfer": 1000}
    assert len(transfers["waiting_transfers"]) == 32
    assert transfers["transfers_by_wait"] == {"grant": 1000}

"""Metadata, secrets, notifications, and peers that fail."""

import time

import numpy as np
import pytest

import pyxfer
from as_nixl.agents import PAGE, Far, finish
from harness import MIB, eventually, pattern
from pyxfer.compat.nixl import _metadata, nixl_agent, nixlBind


def test_only_the_metadata_lets_a_peer_in(a, b, make_side):
    metadata = b.offer()
    secret = _metadata.decode(metadata).contact.secret
    for guess in None, a.agent._open.contact.secret:
        with pyxfer.Engine(secret=guess) as stranger, pytest.raises(pyxfer.UnauthenticatedError):
            stranger.connect(b.engine.address)
    assert len(secret) == 64 and secret not in str(b.engine.stats())
    a.agent.add_remote_agent(metadata)
    a.run(a.make("WRITE", b))


def test_a_clusters_secret_stays_out_of_the_metadata(a, make_side, monkeypatch):
    monkeypatch.setenv("PYXFER_SECRET", "the cluster's")
    b, member = make_side("b"), make_side("member")
    metadata = b.offer()
    assert b"cluster" not in metadata
    with pytest.raises(
        (nixlBind.nixlBackendError, nixlBind.nixlRemoteDisconnectError), match="secret"
    ):
        a.agent.add_remote_agent(metadata)
        a.run(a.make("WRITE", b))
    member.offer()
    for side in a, b:
        member.agent.add_remote_agent(side.agent.get_agent_metadata())
        member.run(member.make("WRITE", side))


def test_metadata_that_is_not_whole_or_not_ours_is_refused(a, b):
    metadata = b.offer()
    flipped = [
        metadata[:i] + bytes([metadata[i] ^ 1]) + metadata[i + 1 :] for i in range(len(metadata))
    ]
    for junk in (*flipped, *(metadata[:cut] for cut in range(len(metadata)))):
        with pytest.raises(nixlBind.nixlMismatchError):
            a.agent.add_remote_agent(junk)
    with pytest.raises(nixlBind.nixlMismatchError, match="NIXL itself"):
        a.agent.add_remote_agent(b"nixlSerDes|Agent\x01\0\0\0\0\0\0\0b|")
    with pytest.raises(nixlBind.nixlInvalidParamError):
        b.agent.add_remote_agent(metadata)
    assert not a.agent.check_remote_metadata("b")


def test_partial_and_old_metadata_only_add(a, b):
    def knows(page):
        descs = a.agent.get_xfer_descs([(b.base + page * PAGE, PAGE, 0)], "DRAM")
        return a.agent.check_remote_metadata("b", descs)

    old = b.offer((0, PAGE))
    b.offer((PAGE, PAGE), (2 * PAGE, PAGE))
    second = b.agent.get_reg_descs([(b.base + PAGE, PAGE, 0, "")], "DRAM")
    a.agent.add_remote_agent(b.agent.get_partial_agent_metadata(second, True))
    assert [knows(page) for page in range(3)] == [False, True, False]
    a.agent.add_remote_agent(old)
    assert [knows(page) for page in range(3)] == [True, True, False]
    b.withdraw(0, PAGE)
    for metadata in b.agent.get_agent_metadata(), old:
        a.agent.add_remote_agent(metadata)
        assert [knows(page) for page in range(3)] == [False, True, True]


def test_a_restarted_agent_is_not_taken_for_the_old_one(make_side, make_child, monkeypatch):
    monkeypatch.setenv("PYXFER_SECRET", "shared")
    a, old = make_side("a"), Far(make_child(), "far", 2)
    a.offer()
    a.agent.add_remote_agent(old.metadata)
    old.child.kill()
    address = _metadata.decode(old.metadata).contact.address
    new = Far(make_child(env={"PYXFER_LISTEN": address}), "far", 3)
    with pytest.raises(nixlBind.nixlRemoteDisconnectError, match="has started there since"):
        a.run(a.make("WRITE", old, nbytes=0, notification=b"for the old one"))
    with pytest.raises(nixlBind.nixlNotAllowedError, match="remove_remote_agent"):
        a.agent.add_remote_agent(new.metadata)
    a.agent.remove_remote_agent("far")
    a.agent.add_remote_agent(new.metadata)
    a.run(a.make("WRITE", new, notification=b"for the new one"))
    assert new.child.call(lambda here: here.side.agent.get_new_notifs()) == {
        "a": [b"for the new one"]
    }


def test_a_dead_peer_raises_from_every_call(a, far):
    far.child.kill()
    handle = a.make("READ", far)
    a.agent.transfer(handle)
    for _ in range(2):
        with pytest.raises(nixlBind.nixlRemoteDisconnectError):
            finish(a.agent, handle)
    with pytest.raises(nixlBind.nixlRemoteDisconnectError):
        eventually(lambda: a.agent.send_notif("far", b"anyone?"))
    assert a.agent.check_remote_metadata("far")


def test_a_deadline_raises_what_sglang_expects(make_side, make_child, monkeypatch):
    far = Far(make_child(), "far", 2)
    monkeypatch.setenv("PYXFER_TIMEOUT", "0.5")
    a = make_side("a")
    a.offer()
    far.child.freeze()
    a.agent.add_remote_agent(far.metadata)
    with pytest.raises(nixlBind.nixlRemoteDisconnectError, match="timed out"):
        a.run(a.make("READ", far))


def test_a_transfer_outlasts_the_timeout_while_bytes_move(make_side, monkeypatch, transport):
    monkeypatch.setenv("PYXFER_TIMEOUT", "1")
    a, b = make_side("a"), make_side("b")
    a.offer()
    a.agent.add_remote_agent(b.offer())
    handles = [a.make("WRITE", b, nbytes=8 * MIB, times=100_000) for _ in range(2)]
    assert [a.agent.transfer(handle) for handle in handles] == ["PROC"] * 2
    time.sleep(2.5)
    assert [a.agent.check_xfer_state(handle) for handle in handles] == ["PROC"] * 2


@pytest.mark.parametrize("name", [" spaced ", "a%20b", "名前\n", "x" * 255])
def test_names_come_back_as_they_were_given(b, make_side, name):
    side = make_side(name)
    assert b.agent.add_remote_agent(side.offer()) == name.encode()
    side.agent.add_remote_agent(b.offer())
    side.agent.send_notif("b", "text")
    assert b.notifications(1, name) == [b"text"]


@pytest.mark.parametrize("name", ["", "x" * 256])
def test_a_name_past_the_limits_is_refused(name):
    with pytest.raises(ValueError, match="1 to 255"):
        nixl_agent(name)


def test_an_agent_is_its_own_peer(a):
    descs = [a.agent.get_xfer_descs([(a.base + at, PAGE, 0)], "DRAM") for at in (0, PAGE)]
    a.run(a.agent.initialize_xfer("WRITE", *descs, "a", b"tag: self"))
    assert np.array_equal(a.pool[:PAGE], a.pool[PAGE : 2 * PAGE])
    assert not a.agent.check_remote_xfer_done("a", b"self")
    assert a.agent.check_remote_xfer_done("a", b"self", tag_is_prefix=False)
    assert a.agent.update_notifs() == {"a": []}


def test_notifications_of_any_size_wait_for_a_frozen_peer_in_order(a, far):
    sizes = [0, 65536, 65537, 20 * MIB, 131072]
    sent = [pattern(size, size).tobytes() for size in sizes] + [b"%d" % n for n in range(70_000)]
    far.child.freeze()
    for message in sent:
        a.agent.send_notif("far", message)
    far.child.thaw()
    count = len(sent)
    assert far.child.call(lambda here: here.side.notifications(count, "a")) == sent
    a.run(a.make("WRITE", far, notification=sent[3]))
    assert far.child.call(lambda here: here.side.agent.get_new_notifs()) == {"a": [sent[3]]}


def test_unread_notifications_are_bounded_and_fail_nothing(a, b, caplog):
    a.agent.add_remote_agent(b.offer())
    for number in range(20):
        a.run(a.make("READ", b, notification=bytes([number]) * (16 * MIB)))
    assert [message[0] for message in b.agent.get_new_notifs()["a"]] == list(range(4, 20))
    eventually(lambda: "oldest are being dropped" in caplog.text)
    assert caplog.text.count("being dropped") == 1


def test_a_notification_longer_than_a_sessions_backlog_arrives(a, b):
    a.agent.add_remote_agent(b.offer())
    message = pattern(300 * MIB, 1).tobytes()
    a.run(a.make("READ", b, notification=message))
    assert b.agent.get_new_notifs() == {"a": [message]}


def test_a_notification_that_is_given_up_halfway_leaves_nothing_behind(a, far):
    far.child.freeze()
    handle = a.make("WRITE", far, nbytes=0, notification=bytes(32 * MIB))
    a.agent.transfer(handle)
    sent = [b"short", b"long" * 65536]
    for message in sent:
        a.agent.send_notif("far", message)
    handle.release()
    far.child.thaw()
    assert far.child.call(lambda here: here.side.notifications(2, "a")) == sent


@pytest.mark.parametrize("end", ["exit", "drop", "remove"])
def test_the_last_notifications_arrive(b, make_child, end):
    sent = [bytes([number]) * 100_000 for number in range(200)]

    def send_and_leave(here, metadata):
        here.agent = nixl_agent("brief")
        here.agent.add_remote_agent(metadata)
        for number in range(200):
            here.agent.send_notif("b", bytes([number]) * 100_000)
        if end == "remove":
            here.agent.remove_remote_agent("b")
        if end != "exit":
            del here.agent

    with make_child() as child:
        child.call(send_and_leave, b.offer())
    assert b.agent.get_new_notifs() == {"brief": sent}


def test_lost_notifications_are_logged_once(a, far, caplog):
    far.child.freeze()
    for _ in range(3):
        a.agent.send_notif("far", b"unheard")
    far.child.kill()
    eventually(lambda: a.engine.stats()["counters"]["errors"] == 3)
    a.engine.close()
    assert caplog.text.count("may be lost") == 1


@pytest.mark.parametrize("transport", ["tcp"])
def test_an_agents_own_secret_keys_encryption(a, make_side, monkeypatch, transport):
    monkeypatch.setenv("PYXFER_ENCRYPT", "yes")
    b = make_side("b")
    a.agent.add_remote_agent(b.offer())
    a.run(a.make("WRITE", b))
    assert np.array_equal(a.pool[:PAGE], b.pool[:PAGE]) and "encrypted" in str(
        b.engine.stats()["peers"]
    )

"""Releases, deregistrations and removals."""

import gc
import time

import numpy as np
import pytest

from as_nixl.agents import PAGE, POOL, Side, finish
from harness import MIB, SETTLE, eventually, pattern
from pyxfer.compat.nixl import _metadata, nixlBind
from relay import Relay, message

FLOOD = {"nbytes": POOL, "times": 100_000}


@pytest.mark.parametrize("end", ["release", "drop", "remove"])
def test_nothing_is_written_here_once_a_read_is_given_up(a, far, transport, end):
    far.child.freeze()
    handle = a.make("READ", far, nbytes=POOL)
    assert a.agent.transfer(handle) == "PROC"
    if end == "release":
        handle.release()
    elif end == "drop":
        del handle
    else:
        a.agent.remove_remote_agent("far")
        a.agent.add_remote_agent(far.metadata)
    far.child.thaw()
    a.run(a.make("READ", far, POOL - PAGE))  # which is answered after it
    time.sleep(SETTLE)
    assert np.array_equal(a.pool[:-PAGE], pattern(POOL, 1)[:-PAGE])


@pytest.mark.parametrize("count", [1, 2])
def test_old_metadata_does_not_reach_the_next_user_of_an_address(a, b, transport, count):
    a.agent.add_remote_agent(b.offer())
    local, remote = a.pages(b, count=2)
    handle = a.agent.make_prepped_xfer("WRITE", local, range(count), remote, range(count), b"n")
    b.withdraw()
    fresh = b.offer()
    for _ in range(2):
        with pytest.raises(nixlBind.nixlBackendError, match="unregistered"):
            a.run(handle)
    assert np.array_equal(b.pool, pattern(POOL, 2)) and not b.agent.get_new_notifs()
    a.agent.add_remote_agent(fresh)
    a.run(a.make("WRITE", b))
    assert np.array_equal(b.pool[:PAGE], a.pool[:PAGE])


@pytest.mark.parametrize("count", [1, 2])
def test_a_handle_whose_local_memory_is_gone_moves_nothing(a, b, count):
    a.agent.add_remote_agent(b.offer())
    local, remote = a.pages(b, count=2)
    handle = a.agent.make_prepped_xfer("READ", local, range(count), remote, range(count))
    a.withdraw()
    a.offer()
    with pytest.raises(nixlBind.nixlNotFoundError):
        a.agent.transfer(handle)
    assert np.array_equal(a.pool, pattern(POOL, 1))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("owner", ["a", "b"])
def test_another_registration_keeps_its_bytes_open(a, b, owner, count):
    side = {"a": a, "b": b}[owner]
    b.offer()
    side.offer((PAGE, 4 * PAGE))
    a.agent.add_remote_agent(b.agent.get_agent_metadata())
    local, remote = a.pages(b, count=4)
    side.withdraw()
    inside, outside = ([1, 2][:count], [0, 1][:count])
    a.run(a.agent.make_prepped_xfer("WRITE", local, inside, remote, inside, b"once"))
    with pytest.raises((nixlBind.nixlBackendError, nixlBind.nixlNotFoundError)):
        a.run(a.agent.make_prepped_xfer("WRITE", local, outside, remote, outside, b"never"))
    wanted = pattern(POOL, 2)
    wanted[PAGE : (1 + count) * PAGE] = a.pool[PAGE : (1 + count) * PAGE]
    assert np.array_equal(b.pool, wanted) and b.agent.get_new_notifs() == {"a": [b"once"]}


def test_a_later_registration_neither_hides_nor_replaces_an_earlier(a, b):
    b.offer((0, 2 * PAGE), (0, PAGE))
    a.agent.add_remote_agent(b.agent.get_agent_metadata())
    b.offer()
    b.withdraw(0, 2 * PAGE)
    a.run(a.make("WRITE", b))
    unrelated = b.agent.register_memory([(b.base + MIB, PAGE, 0, "")], "DRAM")
    a.agent.add_remote_agent(b.agent.get_partial_agent_metadata(unrelated))
    with pytest.raises(nixlBind.nixlBackendError, match="unregistered"):
        a.run(a.make("WRITE", b, PAGE))
    assert np.array_equal(b.pool[: 2 * PAGE], [*a.pool[:PAGE], *pattern(POOL, 2)[PAGE : 2 * PAGE]])


def test_a_transfer_outlives_one_of_two_registrations(a, far, transport):
    a.offer((MIB, MIB))
    far.child.freeze()
    handle = a.make("READ", far, MIB, MIB, notification=b"once")
    a.agent.transfer(handle)
    a.withdraw()
    far.child.thaw()
    finish(a.agent, handle)
    assert np.array_equal(a.pool[MIB : 2 * MIB], far.pool[MIB : 2 * MIB])
    assert far.child.call(lambda here: here.side.agent.get_new_notifs()) == {"a": [b"once"]}


@pytest.mark.parametrize("transport", ["tcp"])
def test_a_read_that_may_have_notified_is_not_repeated(a, b, stack, transport):
    """The notification tells the owner to reuse the source."""
    relay = stack.enter_context(Relay(b.engine.address))
    metadata = _metadata.decode(b.offer())
    contact = metadata.contact._replace(address=relay.address)
    a.agent.add_remote_agent(_metadata.encode(metadata._replace(contact=contact)))
    a.offer((MIB, MIB))
    committed = relay.catch(message(11))
    handle = a.make("READ", b, MIB, MIB, notification=b"free it")
    a.agent.transfer(handle)
    answer = committed()
    b.pool[:] = 0
    a.withdraw()
    answer.release()
    with pytest.raises(nixlBind.nixlBackendError, match="unregistered"):
        finish(a.agent, handle)
    assert b.agent.get_new_notifs() == {"a": [b"free it"]}


def test_a_deregistration_in_mid_write_fences(a, b, transport):
    a.agent.add_remote_agent(b.offer())
    handle = a.make("WRITE", b, **FLOOD)
    a.agent.transfer(handle)
    eventually(lambda: b.pool[-1] == a.pool[-1])
    b.withdraw()
    b.pool[:] = 0
    for _ in range(2):
        with pytest.raises(nixlBind.nixlBackendError):
            finish(a.agent, handle)
    assert not b.pool.any()


def test_registering_and_deregistering_take_all_or_none(a, b):
    good, unmapped = (b.base, PAGE, 0, ""), (PAGE, PAGE, 0, "")
    with pytest.raises(nixlBind.nixlBackendError, match="descriptor 1"):
        b.agent.register_memory([good, unmapped], "DRAM")
    with pytest.raises(nixlBind.nixlBackendError, match="cannot use CUDA"):
        b.agent.register_memory([good], "VRAM")
    assert not b.engine.stats()["regions"]
    empty = b.agent.register_memory([good, (0, 0, 0, "")], "DRAM")
    for unknown in good, (b.base, 8, 0, ""):
        with pytest.raises(nixlBind.nixlNotFoundError):
            b.agent.deregister_memory(b.agent.get_reg_descs([good, unknown], "DRAM"))
    b.agent.deregister_memory(empty)
    assert not b.engine.stats()["regions"]


def test_removing_a_peer_leaves_its_own_transfers_alone(a, b):
    a.agent.add_remote_agent(b.offer())
    b.agent.add_remote_agent(a.agent.get_agent_metadata())
    theirs, ours = b.make("READ", a, **FLOOD), a.make("READ", b)
    b.agent.transfer(theirs)
    a.run(ours)
    connection = ours._remote.connection
    a.agent.send_notif("b", b"last words")
    a.agent.remove_remote_agent(b"b")
    a.agent.remove_remote_agent("b")
    eventually(lambda: not connection.connected)
    assert b.agent.check_xfer_state(theirs) == "PROC"
    assert b.agent.get_new_notifs() == {"a": [b"last words"]}
    theirs.release()
    a.agent.add_remote_agent(b.agent.get_agent_metadata())
    with pytest.raises(nixlBind.nixlNotFoundError):
        a.agent.transfer(ours)


def test_a_dropped_agent_lets_nobody_in(a):
    side = Side("brief", 2)
    metadata = side.offer()
    side.agent.add_remote_agent(a.agent.get_agent_metadata())
    side.agent.remove_remote_agent("a")
    gc.disable()
    try:
        del side.agent
        with pytest.raises(nixlBind.nixlBackendError, match="'brief'"):
            eventually(
                lambda: (
                    not a.agent.add_remote_agent(metadata) or a.agent.remove_remote_agent("brief")
                )
            )
    finally:
        gc.enable()

"""wait_any, context managers and asyncio. A request that is not yet expected holds a transfer."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyxfer
from harness import PATIENCE, eventually, pattern
from pyxfer import _native
from pyxfer._native import ffi, lib
from pyxfer._submit import _Arguments


@pytest.fixture
def peer(engine, target):
    return engine.connect(target.address)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_wait_any_gives_whichever_ends(engine, target, peer):
    waiting = [*(peer.notify(b"", request=request) for request in range(3)), engine.expect(9)]
    assert pyxfer.wait_any(waiting, timeout=0.01) is None
    target.expect(1)
    assert pyxfer.wait_any(waiting) is waiting.pop(1)
    threading.Timer(0.15, waiting[2].revoke).start()
    assert isinstance(pyxfer.wait_any(iter(waiting)).exception(), pyxfer.RevokedError)
    for bad in ([], [1], [waiting[0], target.expect(5)]):
        with pytest.raises(pyxfer.InvalidError):
            pyxfer.wait_any(bad)


def test_a_with_block_ends_its_transfer(target, peer):
    with peer.notify(b"", request=1) as finished:
        target.expect(1)
    assert finished.done() and finished.exception() is None
    with pytest.raises(KeyError), peer.notify(b"", request=2) as abandoned:
        raise KeyError
    assert isinstance(abandoned.exception(), pyxfer.CancelledError)
    assert "cancelled" in repr(abandoned)


def test_closing_wakes_every_waiter(engine, peer):
    waits = peer.notify(b"", request=1).wait, engine.expect(1).wait, engine.next_notification
    with ThreadPoolExecutor(3) as pool:
        waiters = [pool.submit(wait) for wait in waits]
        engine.close()
        assert all(isinstance(waiter.exception(PATIENCE), pyxfer.Error) for waiter in waiters)
    for call in (peer.ping, lambda: engine.register(bytearray(1)), lambda: engine.expect(2)):
        with pytest.raises(pyxfer.ClosedError):
            call()


def test_await_leaves_the_loop_free(target, peer):
    async def main():
        sends = [asyncio.ensure_future(peer.notify(b"", request=n)) for n in range(200)]
        await asyncio.sleep(0.02)
        assert not any(send.done() for send in sends)
        await asyncio.gather(*sends, *(target.expect(n) for n in reversed(range(200))))
        with pytest.raises(pyxfer.TimedOutError):
            await peer.notify(b"", request=200, timeout=0.01)

    run(main())


def test_cancelling_the_task_ends_the_transfer(engine, peer):
    async def main(awaitable):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(awaitable, 0.02)
        return awaitable.exception()

    assert isinstance(run(main(peer.notify(b"", request=1))), pyxfer.CancelledError)
    assert isinstance(run(main(engine.expect(1))), pyxfer.RevokedError)


async def cancel_task(awaitable):
    task = asyncio.ensure_future(awaitable)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def cancel_gather(awaitable):
    (both := asyncio.gather(awaitable, asyncio.sleep(PATIENCE))).cancel()
    with pytest.raises(asyncio.CancelledError):
        await both


async def run_out_of_time(awaitable):
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(awaitable, 0)


async def fail_task_group(awaitable):
    if not hasattr(asyncio, "TaskGroup"):
        pytest.skip("needs Python 3.11")
    with pytest.raises(Exception, match="TaskGroup"):
        async with asyncio.TaskGroup() as group:
            group.create_task(awaitable)
            raise KeyError


@pytest.mark.parametrize("cancel", [cancel_task, cancel_gather, run_out_of_time, fail_task_group])
def test_cancelling_before_the_first_step_ends_it_too(engine, peer, cancel):
    transfer, arrival = peer.notify(b"", request=1), engine.expect(1)
    run(cancel(transfer))
    run(cancel(arrival))
    assert isinstance(transfer.exception(), pyxfer.CancelledError)
    assert isinstance(arrival.exception(), pyxfer.RevokedError)


def test_a_task_has_the_outcome_of_its_transfer(target, peer):
    async def main():
        good = asyncio.create_task(peer.notify(b"", request=1))
        bad = asyncio.create_task(peer.notify(b"", request=2, timeout=0.01))
        assert "pending" in repr(good)
        await asyncio.wait([bad])
        await target.expect(1)
        return await good, bad.exception()

    result, error = run(main())
    assert result is None and isinstance(error, pyxfer.TimedOutError)


def test_cancelling_inside_a_coroutine_ends_the_transfer(peer):
    transfer = peer.notify(b"", request=1)

    async def handler():
        await transfer

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(handler(), 0.02))
    assert isinstance(transfer.exception(), pyxfer.CancelledError)


def test_several_loops_share_an_engine_and_a_transfer(target, peer):
    shared, started = peer.notify(b"", request=7), threading.Barrier(5)

    async def main():
        waiter = asyncio.ensure_future(shared)
        for _ in range(100):
            await peer.ping()
        started.wait(PATIENCE)
        await waiter

    with ThreadPoolExecutor(4) as pool:
        loops = [pool.submit(run, main()) for _ in range(4)]
        started.wait(PATIENCE)
        target.expect(7)
        assert [loop.result() for loop in loops] == [None] * 4


def test_awaited_notifications_are_not_lost(engine, target, peer):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(target.next_notification_async(), 0.01)
        listeners = asyncio.gather(*(target.next_notification_async() for _ in range(20)))
        for number in range(20):
            await peer.notify(bytes([number]))
        return await listeners

    assert sorted(run(main())) == [(engine.name, bytes([number])) for number in range(20)]


def test_a_notification_wakes_one_task_and_they_take_turns(target, peer, monkeypatch):
    inbox, looks = target._core.inbox, []
    monkeypatch.setattr(inbox, "take", lambda t, take=inbox.take: looks.append(t) or take(t))

    async def main():
        tasks = [asyncio.ensure_future(target.next_notification_async()) for _ in range(100)]
        await asyncio.sleep(0.01)
        for task in tasks[::2]:
            task.cancel()
        for number in range(50):
            await peer.notify(bytes([number]))
            await tasks[2 * number + 1]
        return [task.result().data[0] for task in tasks[1::2]]

    assert run(main()) == list(range(50))
    assert len(looks) <= 3 * 50


def test_a_waiting_thread_sleeps_until_its_transfer_ends(target, peer):
    def sleeps():
        with open(f"/proc/self/task/{thread.native_id}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("voluntary_c"))

    (thread := threading.Thread(target=peer.notify(b"", request=1).wait)).start()
    try:
        eventually(lambda: sleeps() == (thread.join(0.3), sleeps())[1], 10)
    finally:
        target.expect(1).wait()
        thread.join()


def test_closing_wakes_every_task(engine, peer):
    async def main():
        asyncio.get_running_loop().call_later(0.02, engine.close)
        awaited = peer.notify(b"", request=1), engine.expect(1), engine.next_notification_async()
        return await asyncio.gather(*awaited, return_exceptions=True)

    assert all(isinstance(result, pyxfer.Error) for result in run(main()))


def test_a_transfer_that_ends_within_its_submission_behaves_like_any_other(engine, node):
    """Such a transfer gets no handle. Here the C library is told to wait, so that none does."""
    ours, peer = pattern(1024, 1), engine.connect(node.address)
    node.register("theirs", 1024)
    local, remote = engine.register(ours), peer.region("theirs")
    peer._submitter._spare.append(_Arguments(peer._handle, 0, wait=PATIENCE))
    transfers = [
        peer.write(local, remote, at, at, 2, **({"timeout": 60} if at % 16 else {}))
        for at in range(0, 1024, 2)
    ]
    assert np.array_equal(node.memory("theirs"), ours) and peer.name == node.name
    assert all(transfer._handle is None for transfer in transfers)
    for transfer in transfers:
        assert isinstance(transfer, pyxfer.Transfer) and repr(transfer) == "<pyxfer.Transfer: ok>"
        assert transfer.done() and transfer.exception() is None and not transfer.cancel()
        stats = transfer.stats()
        assert (stats["status"], stats["bytes"], stats["pieces"]) == ("ok", 2, 1)
        assert stats["transports"] == [peer.transport] and 0 < stats["queued"] < stats["elapsed"]
        assert pyxfer.wait_any([engine.expect(id(transfer)), transfer]) is transfer

    async def main():
        await asyncio.gather(*transfers)

    run(main())


@pytest.mark.parametrize(
    ("piece", "error"),
    [
        ((1, 0, 16), pyxfer.OutOfRangeError),
        ((0, 1, 16), pyxfer.OutOfRangeError),
        ((-1, 0, 1), pyxfer.InvalidError),
        ((0, 1 << 64, 1), pyxfer.InvalidError),
        ((0, 0, 1.0), pyxfer.InvalidTypeError),
        ((0, np.zeros(1, int), 1), pyxfer.InvalidTypeError),
        ((0, None, 1), pyxfer.InvalidError),
        ((0, 0, True), pyxfer.InvalidTypeError),
    ],
)
def test_a_bad_piece_is_refused_and_the_next_is_not(engine, target, peer, piece, error):
    target.register(bytearray(16), "theirs")
    local, remote = engine.register(bytearray(16)), peer.region("theirs")
    with pytest.raises(error):
        peer.read(local, remote, *piece).wait()
    assert peer.read(local, remote, 0, 0, 16).wait()


def test_a_submission_never_waits_for_a_frozen_peer(engine, node, transport):
    peer = engine.connect(node.address)
    node.register("theirs", 16)
    ends = engine.register(bytearray(16)), peer.region("theirs")
    for _ in range(20):
        peer.write(*ends, 0, 0, 16).wait()
    node.freeze()
    held = peer.write(*ends, 0, 0, 16)
    assert not held.done()
    node.thaw()
    assert held.wait()


def test_options_do_not_carry_over_to_the_next_transfer(engine, target, peer):
    target.register(bytearray(16), "theirs")
    ends = engine.register(bytearray(16)), peer.region("theirs")
    held = peer.write(*ends, request=1, more=True, notify=b"held")
    with pytest.raises(pyxfer.InvalidError):
        peer.write(*ends, request=2, notify=b"refused", after="never")
    assert peer.write(*ends).wait(PATIENCE) and not held.done()
    assert target.next_notification(0) is None


def test_disconnect_ends_transfers_to_a_peer_that_has_never_answered(engine, node):
    node.freeze()
    peers = [engine.connect(node.address, wait=False) for _ in range(2)]
    transfers = [peer.ping() for peer in peers]
    peers[0].disconnect()
    assert all(transfer.exception() for transfer in transfers)
    node.thaw()
    assert peers[0].ping().wait()


def test_an_event_loop_in_c_learns_of_closing(engine, peer):
    held, tag = peer.notify(b"", request=1), ffi.new("uint64_t *")
    lib.pyxfer_watch(held._handle, 7)
    assert lib.pyxfer_next_completion(engine._handle, tag) == lib.PYXFER_PENDING
    engine.close()
    assert lib.pyxfer_next_completion(engine._handle, tag) == lib.PYXFER_OK and tag[0] == 7
    record, info = _native.struct("pyxfer_log_record"), _native.struct("pyxfer_region_info")
    assert {
        lib.pyxfer_next_completion(engine._handle, tag),
        lib.pyxfer_next_log(engine._handle, record),
        lib.pyxfer_peer_find_region(peer._handle, b"kv", info),
        lib.pyxfer_peer_set_address(peer._handle, b"127.0.0.1:1"),
    } == {lib.PYXFER_CLOSED}


def test_engines_that_never_poll_work(make_engine, make_node, transport):
    node, engine = make_node(spin=0), make_engine(spin=0)
    node.register("theirs", 1 << 22)
    peer, ours = engine.connect(node.address), pattern(1 << 22, 1)
    ends = engine.register(ours), peer.region("theirs")
    assert peer.write(*ends, 0, 0, 16).wait() and peer.write(*ends).wait()
    assert np.array_equal(node.memory("theirs"), ours)

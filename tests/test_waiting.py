"""wait_any, context managers and asyncio. A request that is not yet expected holds a transfer."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyxfer
from harness import PATIENCE, pattern
from pyxfer import _native
from pyxfer._native import ffi, lib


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


def test_closing_wakes_every_task(engine, peer):
    async def main():
        asyncio.get_running_loop().call_later(0.02, engine.close)
        awaited = peer.notify(b"", request=1), engine.expect(1), engine.next_notification_async()
        return await asyncio.gather(*awaited, return_exceptions=True)

    assert all(isinstance(result, pyxfer.Error) for result in run(main()))


def test_transfers_that_are_waited_for_at_once_behave_like_any_other(engine, node):
    """In such a loop the submission does the waiting, and most transfers never get a handle."""
    ours, peer = pattern(1024, 1), engine.connect(node.address)
    node.register("theirs", 1024)
    local, remote = engine.register(ours), peer.region("theirs")
    transfers = []
    for at in range(0, 1024, 2):
        options = {"timeout": 60} if at % 16 else {}
        transfers.append(peer.write(local, remote, at, at, 2, **options))
        transfers[-1].wait()
    assert np.array_equal(node.memory("theirs"), ours) and peer.name == node.name
    assert any(transfer._handle is None for transfer in transfers)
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
def test_a_bad_piece_is_refused_in_such_a_loop(engine, target, peer, piece, error):
    target.register(bytearray(16), "theirs")
    local, remote = engine.register(bytearray(16)), peer.region("theirs")
    for _ in range(20):
        peer.read(local, remote, 0, 0, 16).wait()
    with pytest.raises(error):
        peer.read(local, remote, *piece).wait()


def test_a_submission_returns_even_in_such_a_loop(target, peer):
    for _ in range(20):
        peer.ping().wait()
    held = peer.notify(b"", request=1)
    assert not held.done()
    target.expect(1)
    assert held.wait()


def test_ctrl_c_in_such_a_submission_cancels_the_transfer(engine, node, make_child):
    def interrupt_reads(here, address):
        pyxfer._peer.HABIT_WAIT = 0.5  # so that the signal is sure to come inside the submission
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        here.engine, here.pages = pyxfer.Engine(), bytearray(16)
        here.peer, local = here.engine.connect(address), here.engine.register(here.pages)
        remote = here.peer.region("theirs")
        for options in ({}, {"timeout": 60}):
            pyxfer._transfer.habit.streak = 100
            yield
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with (
                pytest.raises(KeyboardInterrupt),
                here.peer.read(local, remote, 0, 0, 16, **options),
            ):
                pass

    def finish(here):
        list(here.steps)
        return here.engine.stats()["counters"]["errors"]

    node.register("theirs", 16, fill=1)
    reader, address = make_child(), node.address
    reader.call(lambda here: setattr(here, "steps", interrupt_reads(here, address)))
    reader.call(lambda here: next(here.steps))
    node.freeze()
    assert reader.call(finish) == 2
    node.thaw()
    assert reader.call(lambda here: here.peer.ping().wait() and here.pages) == bytes(16)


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

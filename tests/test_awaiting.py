"""The awaitable forms of calls that block, and `async with` on an arrival."""

import asyncio
import threading

import pytest

import pyxfer
from cluster.stores import DictStore
from harness import PATIENCE, eventually


async def is_waiting(task):
    """The loop runs on while the task does not end."""
    await asyncio.wait([task], timeout=0.05)
    return not task.done()


def test_connecting_and_asking_leave_the_loop_free(engine, node):
    async def main():
        node.freeze()
        connecting = asyncio.create_task(engine.connect_async(node.address))
        assert await is_waiting(connecting)
        node.thaw()
        peer = await connecting
        assert peer.connected
        with pytest.raises(pyxfer.NotFoundError):
            await peer.region_async("kv")
        with pytest.raises(pyxfer.NotFoundError):
            await peer.region_async("kv", timeout=0.5)
        asking = asyncio.create_task(peer.region_async("kv", timeout=PATIENCE))
        assert await is_waiting(asking)
        node.register("kv", 24)
        assert (await asking).nbytes == 24

    asyncio.run(main())


def test_connecting_fails_as_it_does_without_await(engine, node, make_engine):
    async def main():
        with pytest.raises(pyxfer.InvalidError, match="no host:port"):
            await engine.connect_async("a name")
        with pytest.raises(pyxfer.UnauthenticatedError):
            await engine.connect_async(make_engine(secret="another").address)
        node.freeze()
        with pytest.raises(pyxfer.TimedOutError):
            await engine.connect_async(node.address, timeout=0.05)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(engine.connect_async(node.address), 0.05)

    asyncio.run(main())
    assert not engine.stats()["peers"]


def test_a_slow_store_leaves_the_loop_free(make_engine):
    class SlowStore(DictStore):
        def get(self, name):
            assert answers.wait(PATIENCE)
            return super().get(name)

    async def main():
        answers.clear()
        connecting = asyncio.create_task(a.connect_async("b"))
        assert await is_waiting(connecting)
        answers.set()
        peer = await connecting
        with pytest.raises(pyxfer.NotFoundError):
            await a.connect_async("c")
        b.close()
        eventually(lambda: not peer.connected)
        make_engine("b", metadata=store).register(bytearray(8), "kv")
        assert (await peer.region_async("kv")).nbytes == 8

    (answers := threading.Event()).set()
    store = SlowStore()
    a, b = (make_engine(name, metadata=store) for name in "ab")
    asyncio.run(main())


@pytest.mark.parametrize("end", ["succeeds", "is left", "raises", "is cancelled"])
def test_async_with_ends_an_arrival(engine, target, end):
    async def receive():
        async with arrival as entered:
            assert entered is arrival
            if end == "raises":
                raise KeyError
            if end != "is left":
                await arrival

    async def main():
        task = asyncio.create_task(receive())
        await asyncio.sleep(0)
        if end == "succeeds":
            await peer.notify(b"", request="a")
        elif end == "is cancelled":
            task.cancel()
        return (await asyncio.gather(task, return_exceptions=True))[0]

    peer, arrival = engine.connect(target.address), target.expect("a")
    outcome = asyncio.run(main())
    errors = {"raises": KeyError, "is cancelled": asyncio.CancelledError}
    assert isinstance(outcome, errors.get(end, type(None)))
    assert arrival.stats()["status"] == ("ok" if end == "succeeds" else "revoked")

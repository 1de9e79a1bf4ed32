"""Ctrl-C at every moment of a call: it reaches the caller, and nothing is leaked or lost.

Each test runs in a child, on its main thread. The signal is real, and CPython chooses where to
raise it. Only the moment at which it comes is controlled.
"""

import _thread
import asyncio
import dis
import gc
import itertools
import os
import re
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import pyxfer
from cluster.stores import DictStore
from harness import PATIENCE, eventually
from pyxfer.compat.mooncake import TransferEngine

pytestmark = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the moments are those of this interpreter's bytecode"
)

CHECKS = {code for name, code in dis.opmap.items() if name.startswith("CALL") or "BACKW" in name}

# The rest only computes, so one moment in it is like the one before the call.
TRACED = re.compile(r"threading|weakref|contextlib|pyxfer\.(?!_kv\._|_memory|_view|_arrays)")
HELPERS = {"check", "encode", "setting_pairs", "_setting_text", "struct", "text", "unsigned"}


class Signals:
    __getitem__ = _thread.interrupt_main  # unlike a call, indexing does not run the handler


def interrupt_at(moment, call):
    """Return the exception, "swallowed" (by a finalizer), or None if `call` ends too soon."""
    moments, sent = itertools.count(), []

    def trace(frame, event, _):
        if not TRACED.match(frame.f_globals.get("__name__", "")) or frame.f_code.co_name in HELPERS:
            return None
        frame.f_trace_opcodes = True
        checks = event == "opcode" and frame.f_code.co_code[frame.f_lasti] in CHECKS
        if not checks or next(moments) < moment:
            return trace
        sent.append(True)
        sys.settrace(None)
        return Signals()[signal.SIGINT]

    try:
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(None)
    except KeyboardInterrupt as interrupt:
        return interrupt
    return "swallowed" if sent else None


def interruptions(call, before=lambda: None, may_swallow=False):
    """Run `call` once for each moment. Yield while the exception, with its frames, is alive."""
    for moment in itertools.count():
        before()
        if not (outcome := interrupt_at(moment, call)):
            assert moment > 2
            return
        assert may_swallow or outcome != "swallowed", moment
        yield moment
        del outcome


def holdings():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def settle(before):
    eventually(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)), 20)


@pytest.fixture
def in_child(make_child):
    """Runs a function on two engines and a connection from the first to the second."""

    def run(here, function):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.disable()
        with pyxfer.Engine(transports="tcp") as a, pyxfer.Engine(transports="tcp") as b:
            function(a, b, a.connect(b.address))

    return lambda function: make_child().call(run, function)


@pytest.mark.parametrize("with_store", [False, True])
def test_opening_closing_and_dropping_an_engine(make_child, with_store):
    def run(here):
        def open_engine():
            engines.append(pyxfer.Engine("a", metadata=store, transports="tcp", sysfs="/none"))

        def check():
            engines.clear()
            settle(before)
            assert not (store and store.names())

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = lambda _: None
        store, engines, before = DictStore() if with_store else None, [], holdings()
        open_engine()  # for the imports
        for _ in interruptions(open_engine, check, may_swallow=True):
            assert engines or eventually(lambda: holdings()[1] <= before[1])
        check()
        for end in lambda: engines[0].close(), engines.clear:
            list(interruptions(end, lambda: check() or open_engine(), may_swallow=True))
            check()

    make_child().call(run)


def test_connecting(in_child):
    def run(a, b, peer):
        a.connect(b.address).ping().wait()
        eventually(lambda: (before := holdings()) == (time.sleep(0.1), holdings())[1] and before)
        before = holdings()
        for _ in interruptions(lambda: a.connect(b.address)):
            settle(before)

    in_child(run)


def test_expecting(in_child):
    def run(a, b, peer):
        cache, made = pyxfer.KVCache(b, np.zeros((1, 2, 2, 2, 2))), []
        for receiver in b, cache:
            for _ in interruptions(lambda: made.append(receiver.expect(7))):  # noqa: B023
                assert b.expect(7).revoke()
            assert made.pop().revoke()

    in_child(run)


def test_registering_and_unregistering(in_child):
    def run(a, b, peer):
        def renew():
            arrays[:] = [np.zeros((1, 2, 2, 2, 2))]

        def is_released():
            alive = weakref.ref(arrays.pop())
            return lambda: alive() is None

        def register():
            renew()
            regions[:] = [b.register(arrays[0], "pool")]

        arrays, regions = [], []
        for _ in interruptions(lambda: regions.append(b.register(arrays[0], "pool")), renew):
            assert not peer.regions() and not b._core.owners
        regions.pop().unregister()
        for _ in interruptions(lambda: regions[0].unregister(), register):
            released = is_released()
            assert not peer.regions() and not b._core.owners
        assert released()
        for _ in interruptions(lambda: regions.append(pyxfer.KVCache(b, arrays[0])), renew):
            assert not peer.regions() and not b._core.owners

    in_child(run)


def test_submitting(in_child):
    def run(a, b, peer):
        b.register(bytearray(16), "pool")
        ends = a.register(bytearray(16)), peer.region("pool")
        cache, _theirs = (pyxfer.KVCache(one, np.zeros((1, 2, 2, 2, 2))) for one in (a, b))
        fields, registered, made = [pyxfer.Field(*ends, 8)], set(a._core.owners), []
        for start in (
            lambda: peer.write(ends[0], ends[1], 0, 0, 8, request=7),
            lambda: peer.read(ends[0], ends[1], [0], [0], 8, request=7),
            lambda: peer.write_grid(fields, [0], [1], request=7),
            lambda: peer.notify(b"late", request=7),
            lambda: cache._links.clear() or cache.send(peer, [0], [1], request=7),
        ):
            for _ in interruptions(lambda: made.append(start())):  # noqa: B023
                assert set(a._core.owners) == registered
            made.pop().cancel()
            peer.ping().wait()  # the receiver has heard of every cancellation
            with pytest.raises(pyxfer.TimedOutError):  # as no transfer is left to take the grant
                b.expect(7, timeout=0.1).wait()

    in_child(run)


def test_a_loop_of_transfers_never_swallows_it(in_child):
    def run(a, b, peer):
        def loop():
            peer.ping()
            peer.ping().wait()

        assert len(list(interruptions(loop))) > 10
        assert peer.ping().wait()

    in_child(run)


def test_a_blocking_mooncake_call_gives_the_buffer_back(make_child, node):
    def start(here, address, remote):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        here.engine, here.pages = TransferEngine(), np.zeros(16, np.uint8)
        here.piece = address, here.pages.ctypes.data, remote, 16
        assert here.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert here.engine.send_probe(address) == 0

    def interrupt(here):
        for delay in 0.02, 0.15:  # within the submission, and in the wait after it
            signal.setitimer(signal.ITIMER_REAL, delay)
            with pytest.raises(KeyboardInterrupt):
                here.engine.transfer_sync_read(*here.piece)

    node.register("theirs", 16, fill=1)
    reader = make_child()
    reader.call(start, node.address, node.call(lambda here: here.regions["theirs"].address))
    node.freeze()
    reader.call(interrupt)
    node.thaw()
    assert reader.call(lambda here: here.engine.send_probe(here.piece[0]) or here.pages.sum()) == 0


def test_taking_notifications(in_child):
    def run(a, b, peer):
        def send():
            for data in b"first", b"second":
                peer.notify(data).wait()

        taken = []
        for _ in interruptions(lambda: taken.append(b.next_notification(1)), send):
            assert [b.next_notification(0).data for _ in "12"] == [b"first", b"second"]
        assert (taken[0].data, b.next_notification(0).data) == (b"first", b"second")

        mooncake = TransferEngine()
        assert mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        peer = a.connect(f"127.0.0.1:{mooncake.get_rpc_port()}")
        for _ in interruptions(mooncake.get_notifies, send):
            assert [notify.msg for notify in mooncake.get_notifies()] == ["first", "second"]

    in_child(run)


def test_a_notification_that_is_put_back_wakes_those_who_wait(engine):
    async def main():
        threading.Timer(0.05, engine._core.inbox.put_back, [[lost]]).start()
        assert await asyncio.wait_for(engine.next_notification_async(), PATIENCE) == lost
        threading.Timer(0.15, engine._core.inbox.put_back, [[lost]]).start()
        assert await asyncio.to_thread(engine.next_notification, PATIENCE) == lost

    lost = pyxfer.Notification("peer", b"data")
    asyncio.run(main())

"""The engine in someone else's process: import, dropped objects, fork, Ctrl-C and exit."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import pyxfer
from harness import KIB, MIB, PATIENCE, eventually, flood, pattern


def holdings():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def test_import_starts_nothing_and_no_use_imports_torch(tmp_path):
    program = """if True:
        import os, sys
        look = lambda: [os.listdir(f"/proc/self/{what}") for what in ("fd", "task")]
        before = look()
        import pyxfer
        assert look() == before
        with pyxfer.Engine() as engine:
            engine.register(bytearray(8), "pool")
            peer = engine.connect(engine.address)
            peer.write(engine.register(bytearray(8)), peer.region("pool"), [0], [0], 8).wait()
        assert not {"torch", "numpy", "asyncio", "pycparser"} & set(sys.modules)
        pyxfer.KVCache
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)


def test_an_idle_engine_sleeps(engine, node, peer, transport):
    def wakeups():
        total = 0
        for task in os.listdir(f"/proc/{node.pid}/task"):
            with open(f"/proc/{node.pid}/task/{task}/status") as status:
                total += sum(int(line.split()[1]) for line in status if "ctxt_switches" in line)
        return total

    def running():
        with open(f"/proc/{node.pid}/stat") as stat:
            return sum(map(int, stat.read().split()[13:15]))  # clock ticks

    node.register("pool", MIB)
    peer.write(engine.register(pattern(MIB, 1)), peer.region("pool")).wait()
    before = wakeups(), running()
    time.sleep(1)
    assert wakeups() - before[0] < 100 and running() - before[1] < 5


def test_a_dropped_engine_closes_and_leaks_nothing(make_child):
    def cycle():
        engine, pages = pyxfer.Engine(), np.zeros(KIB, np.uint8)
        engine.register(pages, "pool")
        peer = engine.connect(engine.address)
        peer.write(engine.register(bytearray(KIB)), peer.region("pool"), request=1)
        engine.expect(2)
        return weakref.ref(pages)

    def churn(here):
        gc.disable()  # reference counts alone must do it
        cycle()
        before = holdings()
        assert all(cycle()() is None for _ in range(30))
        eventually(lambda: all(a <= b for a, b in zip(holdings(), before, strict=True)))

    make_child().call(churn)


def test_dropped_handles_end_nothing(engine, make_engine):
    target, pages = make_engine(), np.zeros(MIB, np.uint8)
    target.register(pages, "pool")
    peer = engine.connect(target.address)
    peer.write(engine.register(pattern(MIB, 1)), peer.region("pool"), request=7, notify=b"done")
    del peer
    gc.collect()
    target.expect(7)
    assert target.next_notification(PATIENCE).data == b"done"
    assert np.array_equal(pages, pattern(MIB, 1))


def test_dropped_transfers_are_freed_and_their_failures_logged(engine, caplog):
    peer = engine.connect(engine.address)
    peer.notify(b"", request=7, timeout=0.001)
    for _ in range(500):
        peer.ping()
        peer.ping().wait()
    assert len(engine._core.running.handles) < 10
    engine.close()
    assert caplog.text.count("nobody waited for") == 1


def test_a_forked_child_leaves_the_parent_alone(engine, node, transport):
    def fork(here, address):
        peer = here.engine.connect(address)
        remote, held = peer.region("pool"), peer.notify(b"", request=7)
        if (pid := os.fork()) == 0:
            status = 1
            try:
                for call in (
                    peer.ping,
                    held.wait,
                    here.engine.stats,
                    here.engine.next_notification,
                ):
                    with pytest.raises(pyxfer.ClosedError):
                        call()
                del held, peer
                here.engine.close()
                with pyxfer.Engine(transports=transport) as own:
                    own.connect(address).notify(b"from the child").wait()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(pid, 0)[1] == 0
        peer.write(here.regions["data"], remote).wait()
        return held.done()

    pages = np.zeros(MIB, np.uint8)
    engine.register(pages, "pool")
    node.register("data", MIB, seed=1)
    assert node.call(fork, engine.address) is False
    assert engine.next_notification(0).data == b"from the child"
    assert np.array_equal(pages, pattern(MIB, 1))


def test_a_forked_child_does_not_hide_its_parents_death(make_engine, node, transport):
    def fork(here):
        if (pid := os.fork()) == 0:
            time.sleep(PATIENCE)
            os._exit(0)
        return pid

    held = make_engine(peer_timeout=600).connect(node.address).notify(b"", request=7, timeout=600)
    grandchild = node.call(fork)
    try:
        node.kill()
        with pytest.raises(pyxfer.PeerLostError):
            held.wait(PATIENCE / 2)
    finally:
        os.kill(grandchild, signal.SIGKILL)


def test_ctrl_c_interrupts_every_wait(engine, node):
    def interrupt(here, address):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        held = here.engine.connect(address).notify(b"", request=7, timeout=600)
        arrival = here.engine.expect(7, timeout=600)
        waits = held.wait, arrival.wait, here.engine.next_notification
        for wait in (*waits, lambda: pyxfer.wait_any([held])):
            try:
                threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGINT]).start()
                wait()
            except KeyboardInterrupt:
                continue
            raise AssertionError("the wait returned")
        here.held = held

    node.call(interrupt, engine.address)
    engine.expect(7)
    assert node.call(lambda here: here.held.wait())


@pytest.mark.parametrize("direction", ["read", "write"])
def test_exit_with_work_in_flight_both_ways(engine, node, peer, transport, direction, capfd):
    def start(here):
        move = getattr(here.peer, direction)
        transfer = flood(move, here.regions["pool"], here.peer.region("pool"))
        threading.Thread(target=lambda: pyxfer.wait_any([transfer]), daemon=True).start()

    ours = np.ones(4 * MIB, np.uint8)
    local = engine.register(ours, "pool")
    node.register("pool", 4 * MIB)
    node.connect(engine.address)
    incoming = flood(peer.write, local, peer.region("pool"))
    node.call(start)
    eventually(lambda: engine.stats()["counters"]["bytes_sent"] > 8 * MIB)
    node.close()  # checks that it exits by itself, with status 0
    with pytest.raises((pyxfer.PeerLostError, pyxfer.RevokedError)):
        incoming.wait(PATIENCE)
    assert "Traceback" not in capfd.readouterr().err


def test_an_engine_opens_on_a_python_without_memfd_create(make_child):
    def open_engine(here):
        vars(os).pop("memfd_create", None)
        with pyxfer.Engine("conda") as engine:
            return engine.name

    assert make_child().call(open_engine) == "conda"

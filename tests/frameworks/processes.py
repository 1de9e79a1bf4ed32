"""Servers' parts in forked processes, which pay for a framework's imports once."""

import contextlib
import logging
import multiprocessing as mp
import os
import signal
import sys
import time
import traceback

PATIENCE = 120  # seconds for what takes milliseconds on an idle machine
SETTLE = 0.5  # seconds for what must not happen to happen, if it is going to


def eventually(condition, what):
    end = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < end, f"timed out waiting for {what}"
        time.sleep(0.005)
    return value


class Part:
    """What lives in a `Process`."""

    def __init__(self):
        self.log = []
        (handler := logging.Handler(logging.WARNING)).emit = self.log.append
        logging.getLogger("pyxfer").addHandler(handler)

    def unfenced_warnings(self):
        return sum("not fenced" in record.getMessage() for record in self.log)


class Process:
    """`kind(*arguments)` in a child, whose methods are this one's.

    With `released` it runs the pyxfer in the folder $RELEASED. So this process must import none.
    """

    def __init__(self, stack, kind, *arguments, released=False):
        assert not (released and "pyxfer" in sys.modules)
        self._link, theirs = mp.Pipe()
        self._process = mp.get_context("fork").Process(
            target=_serve, args=(theirs, kind, arguments, released)
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        stack.callback(self.kill)

    def __getattr__(self, method):
        def call(*arguments):
            self._link.send((method, arguments))
            assert self._link.poll(PATIENCE), f"{method} gave no answer"
            value, trace = self._link.recv()
            assert not trace, trace
            return value

        return call

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        self.wait_until_frozen()

    def wait_until_frozen(self):
        flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        eventually(lambda: os.waitid(os.P_PID, self.pid, flags), "a process to stop")

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()


def _serve(link, kind, arguments, released):
    if released:
        site = os.environ["RELEASED"]
        sys.path[:] = [path for path in sys.path if not path.endswith("_shim")]
        sys.path[:0] = [f"{site}/pyxfer/compat/_shim", site]
        sys.path_importer_cache.clear()
    part = None
    while True:
        try:
            part = part or kind(*arguments)
            method, given = link.recv()
            link.send((getattr(part, method)(*given), None))
        except EOFError:
            os._exit(0)
        except BaseException:
            link.send((None, traceback.format_exc()))
            if not part:
                os._exit(1)


def main(scenarios):
    """Run those that the command line names, or all. Each gets an exit stack and a port."""
    failed = 0
    for port, name in enumerate(names := sys.argv[1:] or scenarios, 18998):
        try:
            with contextlib.ExitStack() as stack:
                scenarios[name](stack, port)
        except AssertionError:
            traceback.print_exc()
            failed += 1
            print(f"{name}: FAIL", flush=True)
        else:
            print(f"{name}: PASS", flush=True)
    print(f"{len(names) - failed} passed, {failed} failed")
    sys.exit(bool(failed))

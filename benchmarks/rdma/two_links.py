"""Two RDMA links, of which one falls silent or is slow: on the double, or with --soft-roce in QEMU.

The double is told to take half a second over a lost packet, as a NIC does.
"""

import contextlib
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import verbs_double

import pyxfer
from harness import ISOLATED, KIB, MIB, ROOT
from rdma.links import drop_tcp
from rdma.pairs import Pair
from rdma.sysfs_trees import Host

RIG = ROOT / "tests/softroce"


class Double:
    rounds, nbytes = 5, 16 * MIB

    def __init__(self, folder):
        host = Host(folder)
        for name in "a0", "a1", "b0", "b1":
            host.nic(name)
        ctypes.CDLL(verbs_double.library())
        self.fabric = verbs_double.Fabric(host, retries_ms=500)
        os.environ.update(self.fabric.environment())

    def cut(self, nic):
        self.fabric.set(nic, cut=1)

    def slow_down(self, nic):
        self.fabric.set(nic, megabits=8)

    def heal(self, nic):
        self.fabric.set(nic, cut=None, megabits=None)


class SoftRoce:
    rounds, nbytes = 3, 4 * MIB

    def __init__(self):
        self.run("mesh", "2")

    def run(self, *arguments):
        subprocess.run([RIG / "softroce-fabric", *arguments], check=True)

    def cut(self, nic):
        self.run("cut", nic)

    def slow_down(self, nic):
        self.run("netem", nic, "rate", "8mbit")

    def heal(self, nic):
        self.run("heal", nic)


def time_write(pair, **options):
    start = time.perf_counter()
    pair.peer.write(pair.local, pair.remote, **options).wait()
    return time.perf_counter() - start


def longest_write_across(pair, fault):
    """Each write ends with a notification, and so needs the control messages."""
    seconds = []
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(lambda: (time.sleep(0.2), fault(), time.sleep(0.8)))
        while not done.done():
            seconds.append(time_write(pair, notify=b""))
        done.result()
    pair.move()
    return max(seconds)


def silence(fabric, nic, control):
    with contextlib.ExitStack() as stack:
        pair = stack.enter_context(contextlib.closing(Pair(pyxfer.Engine, 256 * KIB)))
        pair.move(), pair.wait_until_up(2)
        stack.callback(fabric.heal, nic)
        if control == "was lost before":
            stack.enter_context(drop_tcp(pair.target.address))
            pair.move(notify=b"")

        def fault():
            if control == "is lost with it":
                stack.enter_context(drop_tcp(pair.target.address))
            fabric.cut(nic)

        return longest_write_across(pair, fault)


def writes(fabric, **settings):
    """The seconds of each of a new pair's first writes."""
    with contextlib.closing(Pair(pyxfer.Engine, fabric.nbytes, **settings)) as pair:
        pair.theirs[:] = pair.ours[:] = 1
        pair.wait_until_up(1 if settings else 2)
        seconds = [time_write(pair) for _ in range(20)]
        pair.move()
    return seconds


def measure(fabric):
    for control in "works", "is lost with it", "was lost before":
        seconds = [silence(fabric, n, control) for n in ("b0", "b1") for _ in range(fabric.rounds)]
        print(
            f"a link falls silent, and the TCP connection {control}: the longest write takes "
            f"{statistics.median(seconds):.3f} s, at worst {max(seconds):.3f} s",
            flush=True,
        )
    fabric.slow_down("b1")
    alone = {"first": {"devices": "a0"}, "second": {"devices": "b0"}}
    runs = [(writes(fabric, **alone), writes(fabric)) for _ in range(fabric.rounds)]
    names = "one good link", "and one of 8 Mbit/s"
    for name, each in zip(names, zip(*runs, strict=True), strict=True):
        first = statistics.median(seconds[0] for seconds in each)
        later = statistics.median(statistics.mean(seconds[1:]) for seconds in each)
        print(f"{name}: {fabric.nbytes // MIB} MiB in {first:.3f} s at first, then {later:.4f} s")


def main():
    if "SOFTROCE_GUEST" in os.environ:
        measure(SoftRoce())
    elif "TWO_LINKS_ISOLATED" in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            measure(Double(folder))
    else:
        prefix = [RIG / "softroce-run", "--"] if "--soft-roce" in sys.argv else ISOLATED
        env = os.environ | {"TWO_LINKS_ISOLATED": "1", "PYXFER_LOG_LEVEL": "error"}
        os.execvpe(prefix[0], [*prefix, sys.executable, __file__], env)


if __name__ == "__main__":
    main()

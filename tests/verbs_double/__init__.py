"""A double of libibverbs, for what Soft-RoCE cannot show. See double.h.

    fabric = Fabric(host_with_a_nic_per_gpu(tmp_path))
    node = Node(env=fabric.environment(), transports="rdma")

The knobs of a device, all numbers:

    limits   mtu, max_msg_sz, max_mr_size, max_qp_wr, max_sge, max_sge_rd, max_inline, read_depth,
             memlock (bytes that the process may register), needs_grh (1: as a virtual function)
    GPUs     dmabuf, peermem (1: the route works), gpu_unreachable (it only seems to)
    faults   cut (1: loses all packets), hold (1: delays writes to it, beyond their sender's
             patience), status (of its completions), fail_<call> (an errno), register_ms,
             stop_ms (how long a queue pair takes to stop),
             switch_mtu (larger packets to it are lost), megabits (the rate of each queue pair
             to it), retries_ms (how long a lost packet takes to become an error: 30, where a
             NIC takes 500 or more)
             acks_early (1: an acknowledged write stays out of memory until its queue pair reads
             some bytes of that kind of memory, or for host memory writes with an immediate)
    cost     firmware_ms (each call that makes, changes or destroys something, one at a time)
    null     1: one-sided requests complete at once, and move nothing

A port's rate and its partition keys are those in sysfs.
"""

import contextlib
import fcntl
import functools
import hashlib
import itertools
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
DEVICE_FATAL, PORT_ACTIVE, PORT_ERR, LID_CHANGE, PKEY_CHANGE, GID_CHANGE = 8, 9, 10, 11, 12, 18


@functools.cache
def library():
    """The path of the double's libibverbs.so.1, which is built when its sources have changed."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]"))))
    built = HERE.parents[1] / "build/verbs-double" / digest.hexdigest()[:16] / "libibverbs.so.1"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        draft = built.with_name(f"draft-{os.getpid()}")
        flags = "-shared -fPIC -O2 -g -pthread -D_GNU_SOURCE -Wl,-Bsymbolic,-soname,libibverbs.so.1"
        subprocess.run(["cc", *flags.split(), *HERE.glob("*.c"), "-o", draft], check=True)
        draft.rename(built)
    return built


class Fabric:
    """Brings the NICs of a sysfs tree to life, each reaching every other, with these knobs."""

    def __init__(self, host, **knobs):
        self.host, self._resets = host, itertools.count(1)
        self._devices = Path(host) / "class/infiniband"
        self.nics = sorted(device.name for device in self._devices.iterdir())
        for nic in self.nics:
            (self._devices / nic / "double/events").mkdir(parents=True)
        self.set(*self.nics, **knobs)

    def environment(self, base=None):
        """Variables that give a new process these NICs, added to the variables `base`."""
        base = base or {}
        paths = [str(library().parent), (os.environ | base).get("LD_LIBRARY_PATH")]
        return base | {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths)),
            "VERBS_DOUBLE_SYSFS": str(self.host),
            "PYXFER_SYSFS": str(self.host),
        }

    def set(self, *nics, **knobs):
        """Turn knobs, at any time. None puts one back."""
        for nic in nics:
            for name, value in knobs.items():
                path = self._devices / nic / "double" / name
                if value is None:
                    path.unlink(missing_ok=True)
                else:
                    path.write_text(f"{int(value)}\n")

    def separate(self, first, second, *, resolve_ms=None, indexes=None):
        """Part two NICs, or just their GIDs at these indexes. Packets between them are lost, or
        with `resolve_ms`, connecting fails after that long. 0 ends that wait, and joins them."""
        kind, value = ("deaf", 1) if resolve_ms is None else ("unreachable", resolve_ms)
        for nic, other in (first, second), (second, first):
            for entry in (self._devices / other).glob("ports/*/gids/*"):
                if indexes is None or int(entry.name) in indexes:
                    gid = entry.read_text().strip().replace(":", "")
                    self.set(nic, **{f"{kind}_{gid}": value})

    def join(self, *nics):
        """Undo `separate` for these NICs."""
        for nic in nics:
            for kind in "deaf", "unreachable":
                for path in (self._devices / nic / "double").glob(f"{kind}_*"):
                    path.unlink()

    def raise_event(self, nic, number):
        for path in (self._devices / nic / "double/events").iterdir():
            with contextlib.suppress(OSError):  # its process has closed the NIC, or died
                pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
                os.write(pipe, bytes([number]))
                os.close(pipe)

    def reset(self, nic):
        """The NIC fails, and works again for whoever opens it anew."""
        self.set(nic, resets=next(self._resets))
        self.raise_event(nic, DEVICE_FATAL)

    def down(self, nic):
        self.host.set_state(nic, "1: DOWN")
        self.set(nic, cut=1)
        self.raise_event(nic, PORT_ERR)

    def heal(self, nic):
        self.host.set_state(nic, "4: ACTIVE")
        self.set(nic, cut=None)
        self.raise_event(nic, PORT_ACTIVE)

    def is_held(self, nic):
        """Whether some process has the NIC open, which keeps its queue pairs and regions alive."""
        with (self._devices / nic / "double/uverbs").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def log(self, nic, word):
        """The calls of one kind that the NIC has seen, each as a dict of numbers."""
        path = self._devices / nic / "double/log"
        lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        return [
            {name: int(value) for name, value in (pair.split("=") for pair in line[1:])}
            for line in lines
            if line[0] == word
        ]

    def pinned(self, nic):
        """The bytes of host memory that the NIC has pinned now: regions, rings and queues."""

        def total(word, name):
            return sum(call[name] for call in self.log(nic, word) if not call.get("gpu"))

        regions = total("register", "length") - total("deregister", "length")
        return regions + total("create_qp", "pinned") - total("destroy_qp", "pinned")

    def posted(self, nic):
        """Counts of the one-sided requests of the NIC's queue pairs that have been destroyed."""
        counts = self.log(nic, "destroy_qp")
        return {name: sum(count[name] for count in counts) for name in counts[0]}

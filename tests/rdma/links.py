"""Two network namespaces, joined by rate-limited links, with an engine in each."""

import contextlib
import functools
import os
import subprocess
from pathlib import Path

from harness import ISOLATED, Child, Node


class Links(contextlib.ExitStack):
    """Link i has the interface `link<i>` at both ends. The handshake takes link 0."""

    def __init__(self, megabits, queue="20ms"):
        super().__init__()
        self.megabits, self.queue = megabits, queue
        self._holders = []
        for end in 0, 1:
            prefix = [*self._enter(0), "unshare", "-n"] if end else ISOLATED
            command = [*prefix, "sh", "-c", "echo; exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._holders.append(self.enter_context(holder))
            assert holder.stdout.readline(), "network namespaces cannot be made here"
        for link in range(len(megabits)):
            name, other = f"link{link}", self._holders[1].pid
            self._run(0, f"ip link add {name} type veth peer name {name} netns {other}")
            for end in 0, 1:
                self._run(end, f"ip address add 10.78.{link}.{end + 1}/24 dev {name}")
            self.heal(link)

    def _enter(self, end):
        user = ["-U", "--preserve-credentials"] if os.geteuid() else []
        return ["nsenter", "-t", str(self._holders[end].pid), "-n", *user]

    def _run(self, end, command):
        environment = {"PATH": os.environ["PATH"] + ":/usr/sbin"}
        subprocess.run([*self._enter(end), *command.split()], check=True, env=environment)

    def heal(self, link, burst=None):
        burst = burst or min(max(self.megabits[link] * 2000, 4000), 256_000)
        shape = f"tbf rate {self.megabits[link]}mbit burst {burst} latency {self.queue}"
        for end in 0, 1:
            self._run(end, f"tc qdisc replace dev link{link} root {shape}")
            self._run(end, f"ip link set link{link} up")

    def drop_large_packets(self, link):
        """As a switch with the wrong MTU does."""
        self.heal(link, burst=1000)

    def bytes_on_wire(self, link):
        """Sent from end 0, with headers and repeats."""
        lines = Path(f"/proc/{self._holders[0].pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if f"link{link}:" in line)

    def cut(self, link):
        """Lose every packet, with the carrier still on."""
        for end in 0, 1:
            self._run(end, f"tc qdisc replace dev link{link} root pfifo limit 0")

    def down(self, link):
        self._run(1, f"ip link set link{link} down")

    def lose(self, end, one_in):
        """Lone packets on their way to this end, on every link."""
        self._run(end, "nft add table ip lose")
        self._run(end, "nft add chain ip lose in { type filter hook input priority 0 ; }")
        self._run(end, f"nft add rule ip lose in numgen inc mod {one_in} 0 drop")

    def child(self, end):
        return self.enter_context(Child(prefix=self._enter(end)))

    def node(self, end, **settings):
        interfaces = ",".join(f"link{link}" for link in range(len(self.megabits)))
        settings |= {"transports": "tcp", "interfaces": interfaces, "secret": "links"}
        return self.enter_context(
            Node(prefix=self._enter(end), listen=f"10.78.0.{end + 1}", **settings)
        )

    def pair(self, nbytes, environments=(None, None), **settings):
        """A sender whose `here.write()` starts to write its "data" to the receiver's "pool"."""

        def prepare(here):
            remote = here.peer.region("pool")
            here.write = functools.partial(here.peer.write, here.regions["data"], remote)
            here.read = functools.partial(here.peer.read, here.regions["data"], remote)

        sender, receiver = (self.node(end, env=environments[end], **settings) for end in (0, 1))
        sender.register("data", nbytes, seed=1)
        receiver.register("pool", nbytes, fill=1)
        sender.connect(receiver.address)
        sender.call(prepare)
        return sender, receiver


@contextlib.contextmanager
def drop_tcp(address):
    """Lose the TCP packets of one loopback engine. For a network namespace of the caller's own."""
    port, environment = address.rpartition(":")[2], {"PATH": os.environ["PATH"] + ":/usr/sbin"}
    rules = "add table ip lose; add chain ip lose in { type filter hook input priority 0; };"
    rules += "".join(f"add rule ip lose in iif lo tcp {end}port {port} drop;" for end in "sd")
    subprocess.run(["nft", rules], check=True, env=environment)
    try:
        yield
    finally:
        subprocess.run(["nft", "delete table ip lose"], check=True, env=environment)

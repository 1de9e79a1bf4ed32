"""The controller: it starts engine processes and drives them, and never loads the engine."""

from __future__ import annotations

import contextlib
import json
import os
import random
import select
import signal
import socket
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faults.common import (
    DEADLINE,
    ETCD_PORT,
    GUARD,
    HOST,
    LIMIT,
    MIB,
    P2P,
    PAGE,
    SELF,
    WRITE,
    Failure,
    Usage,
    describe_exit,
    die_with_parent,
    need,
    now,
    ticks,
)


class Node:
    """The controller's handle on one engine process."""

    def __init__(self, lab: Lab, label: str, host: str = HOST) -> None:
        self.lab, self.label, self.host = lab, label, host
        self.name, self.addr, self.size, self.doing = "", 0, 0, ""
        # MC_TCP_BIND_ADDRESS: with etcd, Mooncake otherwise wants a LAN address.
        command = [*SELF, "--module", lab.module, "--worker"]
        self.proc = lab.spawn(label, command, {"MC_TCP_BIND_ADDRESS": host})

    def post(self, method: str, *args: Any) -> None:
        assert self.proc.stdin
        self.doing = str(args[0]) if method == "api" else method
        with contextlib.suppress(BrokenPipeError):  # result() reports the death
            self.proc.stdin.write(json.dumps([method, args]).encode() + b"\n")
            self.proc.stdin.flush()

    def result(self, timeout: float = LIMIT) -> Any:
        assert self.proc.stdout
        left = max(0.0, self.lab.end - now())
        when = f"after {timeout:.1f} s" if timeout <= left else "at the scenario's time limit"
        ready = select.select([self.proc.stdout], [], [], min(timeout, left))[0]
        need(ready, f"{self.label} still blocked in {self.doing} {when}")
        line = self.proc.stdout.readline()
        if not line:
            raise Failure(f"{self.label} died in {self.doing}: {describe_exit(self.proc.wait())}")
        ok, value = json.loads(line)
        need(ok, f"{self.label}: {value}")
        return value

    def call(self, method: str, *args: Any, timeout: float = LIMIT) -> Any:
        self.post(method, *args)
        return self.result(timeout)

    def api(self, method: str, *args: Any, timeout: float = LIMIT) -> int:
        return int(self.call("api", method, *args, timeout=timeout))

    def must(self, method: str, *args: Any) -> None:
        code = self.api(method, *args)
        need(code == 0, f"{self.label}: {method} returned {code}")

    def start(self, size: int = MIB, meta: str = P2P, name: str = "", devices: str = "") -> Node:
        """Initialize the engine and register one guarded region."""
        self.must("initialize", name or self.host, meta, "tcp", devices)
        host = f"[{self.host}]" if ":" in self.host else self.host
        self.name = name or f"{host}:{self.api('get_rpc_port')}"
        self.addr, self.size = self.call("alloc", size + 2 * GUARD) + GUARD, size
        self.must("register_memory", self.addr, size)
        return self

    def scramble(self) -> int:
        """Fill the region and its guards with new bytes; return their CRC."""
        return int(self.call("fill", self.addr - GUARD, self.size + 2 * GUARD, self.lab.seed()))

    def snapshot(self) -> int:
        return int(self.call("crc", self.addr - GUARD, self.size + 2 * GUARD))

    def to(self, peer: Node, size: int = PAGE) -> tuple[str, int, int, int]:
        """Arguments for a transfer between the starts of the two regions."""
        return peer.name, self.addr, peer.addr, size

    def batch_to(self, peer: Node, size: int) -> tuple[str, list[int], list[int], list[int]]:
        return peer.name, [self.addr], [peer.addr], [size]

    def reaches(self, peer: Node, at: int = 0, timeout: float = LIMIT) -> bool:
        """Try one write. Success without the bytes fails the scenario."""
        at = at or peer.addr
        want = self.call("fill", self.addr, PAGE, self.lab.seed())
        if self.api(WRITE, peer.name, self.addr, at, PAGE, timeout=timeout):
            return False
        need(peer.call("crc", at, PAGE) == want, "write returned 0 but its bytes are missing")
        return True

    def check(self, peer: Node, when: str, timeout: float = LIMIT) -> None:
        if not self.reaches(peer, timeout=timeout):
            peer.call("crc", peer.addr, 1)  # a dead peer is the better evidence
            raise Failure(f"valid write {self.label} -> {peer.label} failed {when}")

    def recovers(self, peer: Node, when: str, seconds: float = DEADLINE) -> str:
        start = now()
        for i in ticks(seconds, 100, 0.2):
            if self.reaches(peer):
                return f"recovered in {now() - start:.1f} s (try {i + 1}) {when}"
        raise Failure(f"still failing {now() - start:.1f} s ({i + 1} tries) {when}")

    def freeze(self) -> None:
        self.proc.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.proc.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self) -> None:
        self.proc.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.proc.kill()
        self.proc.wait()

    def usage(self) -> Usage:
        return Usage.of(self.proc.pid)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.proc.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def listeners(self) -> list[tuple[str, int]]:
        rows = [r for r in tool("ss", "-Hltnp").splitlines() if f"pid={self.proc.pid}," in r]
        found = [row.split()[3].rpartition(":") for row in rows]
        need(found, f"{self.label} has no listening TCP port")
        return [(host, int(port)) for host, _, port in found]


def tool(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=5).stdout


class Lab:
    """Everything one scenario starts."""

    def __init__(self, module: str, scratch: Path, logs: Path, deadline: int) -> None:
        self.module, self.scratch, self.logs, self.deadline = module, scratch, logs, deadline
        self.end = now() + LIMIT - 1.5
        self.procs: list[subprocess.Popen[bytes]] = []
        self.rng = random.Random(0)

    def seed(self) -> int:
        return self.rng.getrandbits(32)

    def spawn(self, label: str, command: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        with open(self.logs / f"{len(self.procs)}-{label}.log", "wb") as log:
            proc = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, "MC_TRANSFER_TIMEOUT": str(self.deadline), **env},
                preexec_fn=die_with_parent,  # safe: the controller has one thread
            )
        self.procs.append(proc)
        return proc

    def pair(self, size: int = MIB, meta: str = P2P, host: str = HOST) -> tuple[Node, Node]:
        """An initiator and a target that have completed one verified write."""
        a, b = Node(self, "initiator", host), Node(self, "target", host)
        for node, port in ((a, 7001), (b, 7002)):
            node.start(size, meta, "" if meta == P2P else f"{host}:{port}")
        a.check(b, "before any fault")
        return a, b

    def etcd(self) -> subprocess.Popen[bytes]:
        client, peer = f"http://{HOST}:{ETCD_PORT}", f"http://{HOST}:{ETCD_PORT + 1}"
        command = [
            "etcd",
            f"--data-dir={self.scratch / 'etcd'}",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--heartbeat-interval=20",
            "--election-timeout=200",
        ]
        proc = self.spawn("etcd", command, {})
        for _ in ticks(8, 200, 0.05):
            with contextlib.suppress(OSError):
                if b'"true"' in http_get(ETCD_PORT, "/health"):
                    return proc
        raise RuntimeError("etcd did not become healthy")

    def close(self) -> None:
        for proc in self.procs:
            proc.kill()
        for proc in self.procs:
            proc.wait()


def http_get(port: int, path: str) -> bytes:
    request = f"GET {path} HTTP/1.1\r\nHost: {HOST}:{port}\r\nConnection: close\r\n\r\n"
    with socket.create_connection((HOST, port), timeout=0.5) as sock:
        sock.sendall(request.encode())
        with contextlib.suppress(OSError):  # a reset or silence is a fair answer
            return sock.recv(4096)
    return b""


def connections_opened() -> int:
    rows = Path("/proc/net/snmp").read_text().splitlines()
    names, values = (row.split() for row in rows if row.startswith("Tcp:"))
    return int(values[names.index("ActiveOpens")])


def on_wire() -> bool:
    return os.environ["PYXFER_TRANSPORTS"] == "tcp"


@dataclass(frozen=True)
class Scenario:
    run: Callable[[Lab], str]
    tcp_only: bool
    deadline: int


SCENARIOS: dict[str, Scenario] = {}


def scenario(
    tcp_only: bool = False, deadline: int = DEADLINE
) -> Callable[[Callable[[Lab], str]], Callable[[Lab], str]]:
    def add(run: Callable[[Lab], str]) -> Callable[[Lab], str]:
        SCENARIOS[run.__name__] = Scenario(run, tcp_only, deadline)
        return run

    return add

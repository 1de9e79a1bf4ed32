"""Scenarios: faults of peers, networks and stores."""

from __future__ import annotations

import contextlib
import socket
import time

from faults.common import (
    DEADLINE,
    ETCD,
    HOST,
    MIB,
    PAGE,
    QUICK,
    READ,
    WRITE,
    Failure,
    need,
    now,
    ticks,
)
from faults.data import mirrored_region
from faults.lab import (
    Lab,
    Node,
    http_get,
    scenario,
    tool,
)


@scenario()
def target_killed(lab: Lab) -> str:
    """SIGKILL of the target mid-transfer is a quick error; the engine lives on."""
    a, size, delays = Node(lab, "initiator").start(64 * MIB), 64 * MIB, []
    for method in (WRITE, READ):
        b = Node(lab, "target").start(size)
        a.check(b, "before the kill")
        a.post("pump", 8, 10_000, method, *a.to(b, size))
        time.sleep(0.4)
        killed = now()
        b.kill()
        _, code, ended = a.result(QUICK)
        need(code != 0 and ended > killed, f"{method} returned {code}, not caused by the kill")
        need(a.api(method, *a.to(b), timeout=QUICK), f"{method} with a dead peer returned 0")
        delays.append(f"{(ended - killed) * 1e3:.0f} ms")
    a.check(Node(lab, "replacement").start(), "afterwards")
    return f"write and read failed {' and '.join(delays)} after the kill"


@scenario()
def initiator_killed(lab: Lab) -> str:
    """Initiators that die mid-transfer leave nothing behind in the target."""
    size = 32 * MIB
    a, b = lab.pair(size)
    before = b.usage()
    for method in (WRITE, READ) * 3:
        victim = Node(lab, "victim").start(size)
        victim.check(b, "before the kill")
        victim.post("pump", 5, 10_000, method, *victim.to(b, size))
        time.sleep(0.15)
        victim.kill()
    time.sleep(0.5)
    a.check(b, "after the kills")
    grown = b.usage().since(before)
    evidence = f"target after 6 kills: {grown.fds:+d} fds {grown.threads:+d} threads"
    need(grown.fds < 6 and grown.threads < 6, evidence)
    return evidence


@scenario()
def target_frozen(lab: Lab) -> str:
    """A write to a SIGSTOPped target errs by the deadline; SIGCONT brings it back."""
    a, b = Node(lab, "initiator").start(), Node(lab, "target").start()
    dst, mirror = mirrored_region(lab, a, b, PAGE)
    a.check(b, "before any fault")
    want = a.call("fill", a.addr, PAGE, lab.seed())
    b.freeze()
    start = now()
    code = a.api(WRITE, b.name, a.addr, dst, PAGE, timeout=DEADLINE + QUICK)
    took = now() - start
    need(code or a.call("crc", mirror, PAGE) == want, "returned 0 with the bytes undelivered")
    b.thaw()
    return f"returned {code} in {took:.1f} s; {a.recovers(b, 'after SIGCONT')}"


@scenario()
def frozen_first_contact(lab: Lab) -> str:
    """The deadline also holds when the peer froze before first contact."""
    a, b = Node(lab, "initiator").start(), Node(lab, "target").start()
    want = a.call("fill", a.addr, PAGE, lab.seed())
    b.freeze()
    start = now()
    code = a.api(WRITE, *a.to(b), timeout=DEADLINE + QUICK)
    took = now() - start
    b.thaw()
    need(code or b.call("crc", b.addr, PAGE) == want, "returned 0 with the bytes undelivered")
    return f"returned {code} in {took:.1f} s; {a.recovers(b, 'after SIGCONT')}"


@scenario(tcp_only=True)
def frozen_async_poll(lab: Lab) -> str:
    """A polled async write to a frozen target reports an error by the deadline."""
    a, b = lab.pair()
    need(a.call("submit_and_poll", QUICK, *a.to(b)) == 1, "async write failed before any fault")
    b.freeze()
    start = now()
    status = a.call("submit_and_poll", DEADLINE + QUICK, *a.to(b))
    evidence = f"transfer_check_status says {status} after {now() - start:.1f} s"
    need(status < 0, evidence)
    return evidence


@scenario(tcp_only=True)
def late_read(lab: Lab) -> str:
    """A READ that timed out never touches the initiator's buffer again."""
    a, b = lab.pair()
    b.call("paint", b.addr, MIB, 0xAA)
    b.freeze()
    need(a.api(READ, *a.to(b, MIB), timeout=DEADLINE + QUICK), "read of a frozen peer gave 0")
    a.call("paint", a.addr, MIB, 0x55)  # the caller reuses its buffer
    b.thaw()
    time.sleep(1)
    changed = MIB - a.call("count", a.addr, MIB, 0x55)
    need(not changed, f"{changed} B of the buffer overwritten after the read returned an error")
    return "buffer untouched 1 s after SIGCONT"


@scenario(tcp_only=True)
def late_write(lab: Lab) -> str:
    """A WRITE that timed out never sends what is put in its buffer afterwards."""
    size = 64 * MIB  # more than socket buffers hold
    a, b = lab.pair(size)
    a.call("paint", a.addr, size, 0xAA)
    b.call("paint", b.addr, size, 0)
    b.freeze()
    need(a.api(WRITE, *a.to(b, size), timeout=DEADLINE + QUICK), "write to a frozen peer gave 0")
    a.call("paint", a.addr, size, 0x55)  # the caller reuses its buffer
    b.thaw()
    time.sleep(1)
    sent = b.call("count", b.addr, size, 0x55)
    need(not sent, f"{sent} B put in the buffer after the error reached the target")
    return "none of the buffer's later contents reached the target"


@scenario(tcp_only=True)
def packet_loss(lab: Lab) -> str:
    """A black-holed link is an error by the deadline, and heals when restored."""
    a, b = lab.pair()
    chain = "add chain inet faults in { type filter hook input priority 0; policy drop; }"
    tool("nft", f"add table inet faults; {chain}")
    start = now()
    need(a.api(WRITE, *a.to(b, MIB), timeout=DEADLINE + QUICK), "write over a dead link gave 0")
    took = now() - start
    tool("nft", "delete table inet faults")
    return f"error in {took:.1f} s; {a.recovers(b, 'after the link came back')}"


def beside_stalled_peer(lab: Lab, connected: bool) -> str:
    a, b = lab.pair(16 * MIB)
    stalled = Node(lab, "stalled").start(16 * MIB)
    if connected:
        a.check(stalled, "before any fault")
    base, _ = a.call("latencies", 1, *a.to(b))
    stalled.freeze()
    # Off the wire the write may succeed; then it should not compete for the CPU.
    a.call("pump_in_thread", DEADLINE, 1, WRITE, *a.to(stalled, 16 * MIB))
    time.sleep(0.2)
    a.post("latencies", 2, *a.to(b))
    a.doing = "a write to the healthy peer"
    median, worst = a.result(DEADLINE + QUICK)
    evidence = f"median {base * 1e3:.2f} -> {median * 1e3:.2f} ms, worst {worst * 1e3:.0f} ms"
    need(median < 3 * base + 0.001 and worst < 1, evidence)
    a.check(b, "beside the stalled peer")
    return evidence


@scenario()
def stalled_peer(lab: Lab) -> str:
    """A connected peer that stalls does not slow writes to a healthy one."""
    return beside_stalled_peer(lab, connected=True)


@scenario()
def stalled_new_peer(lab: Lab) -> str:
    """First contact with a stalled peer does not slow writes to a healthy one."""
    return beside_stalled_peer(lab, connected=False)


@scenario()
def target_restarts(lab: Lab) -> str:
    """With etcd, the initiator finds a target restarted under the same name."""
    lab.etcd()
    a, b = lab.pair(meta=ETCD)
    b.kill()
    need(a.api(WRITE, *a.to(b), timeout=DEADLINE + QUICK), "write to a dead peer returned 0")
    reborn = Node(lab, "restarted").start(meta=ETCD, name=b.name)
    Node(lab, "newcomer").start(meta=ETCD, name=f"{HOST}:7003").check(reborn, "after the restart")
    return a.recovers(reborn, "after the restart, which a new engine reaches")


@scenario()
def etcd_dies(lab: Lab) -> str:
    """Connected peers carry on when etcd dies."""
    etcd = lab.etcd()
    a, b = lab.pair(meta=ETCD)
    etcd.kill()
    etcd.wait()
    for i in ticks(3, 30, 0.1):
        a.check(b, f"on try {i + 1} without etcd", timeout=QUICK)
    return f"{i + 1} verified writes over 3 s without etcd"


@scenario()
def etcd_absent(lab: Lab) -> str:
    """initialize fails, within two deadlines, when etcd is not running."""
    a, start = Node(lab, "engine"), now()
    code = a.api("initialize", f"{HOST}:7001", ETCD, "tcp", "", timeout=2 * DEADLINE + QUICK)
    need(code != 0, "initialize returned 0")
    return f"returned {code} in {now() - start:.1f} s"


@scenario()
def health_check(lab: Lab) -> str:
    """HTTP health checks on the engine's ports do no harm."""
    a, b = lab.pair()
    before, ports = b.scramble(), [port for _, port in b.listeners()]
    for port in ports * 3:
        try:
            http_get(port, "/healthz")
        except OSError as exc:
            raise Failure(f"port {port} stopped accepting after a health check: {exc}") from None
    need(b.snapshot() == before, "target memory changed")
    a.check(b, "after the health checks", timeout=QUICK)
    Node(lab, "newcomer").start().check(b, "after the health checks", timeout=QUICK)
    return f"3 GETs on each of {len(ports)} port(s); old and new peers fine"


@scenario()
def idle_client(lab: Lab) -> str:
    """A client that connects and says nothing delays nobody."""
    a, b = lab.pair()
    c = Node(lab, "newcomer").start()
    with contextlib.ExitStack() as stack:
        for _, port in b.listeners():
            stack.enter_context(socket.create_connection((HOST, port), timeout=1))
        time.sleep(0.1)
        a.check(b, "beside an idle client", timeout=QUICK)
        start = now()
        c.check(b, "beside an idle client")
        took = now() - start
    evidence = f"a new peer's first write took {took:.2f} s beside one idle client per port"
    need(took < QUICK, evidence)
    return evidence

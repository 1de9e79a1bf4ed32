"""Scenarios: the life of the host process, and its configuration."""

from __future__ import annotations

import signal
import subprocess
import time

from faults.common import (
    DEADLINE,
    HOST,
    LOAD_DEADLINE,
    MIB,
    P2P,
    PAGE,
    QUICK,
    WRITE,
    Failure,
    describe_exit,
    need,
    now,
)
from faults.lab import (
    Lab,
    Node,
    scenario,
)


def survives_fork(lab: Lab, finalize: bool) -> str:
    a, b = lab.pair()
    ending = a.call("fork", finalize)
    when = f"after its child ended with {ending}"
    a.check(b, when)
    Node(lab, "newcomer").start().check(a, when)
    need(ending == describe_exit(0), f"child ended with {ending}; the parent still works")
    return "child exited 0; the parent still sends and accepts new peers"


@scenario()
def fork_os_exit(lab: Lab) -> str:
    """A forked child that calls os._exit leaves the parent working."""
    return survives_fork(lab, finalize=False)


@scenario()
def fork_sys_exit(lab: Lab) -> str:
    """A forked child that exits normally, running finalizers, does too."""
    return survives_fork(lab, finalize=True)


def exits_cleanly(node: Node) -> str:
    start = now()
    node.post("leave")
    try:
        code = node.proc.wait(QUICK + 1)
    except subprocess.TimeoutExpired:
        raise Failure(f"{node.label} still running {QUICK + 1:.0f} s after sys.exit") from None
    evidence = f"{node.label} ended with {describe_exit(code)} in {now() - start:.1f} s"
    need(code == 0, evidence)
    return evidence


@scenario()
def exit_async_pending(lab: Lab) -> str:
    """The interpreter exits 0, quickly, with async writes stuck on a frozen peer."""
    a, b = lab.pair(64 * MIB)
    b.freeze()
    for _ in range(4):
        need(a.api("batch_transfer_async_write", *a.batch_to(b, b.size)) > 0, "submit failed")
    return exits_cleanly(a)


@scenario()
def exit_daemon_thread(lab: Lab) -> str:
    """The interpreter exits 0, quickly, while a daemon thread makes sync writes."""
    endings = []
    for _ in range(3):  # a race, so give it several chances
        a, b = lab.pair()
        a.call("pump_in_thread", 10, 1_000_000, WRITE, *a.to(b, MIB))
        time.sleep(0.2)
        endings.append(exits_cleanly(a))
    return f"3 of 3 runs clean; last: {endings[-1]}"


@scenario()
def exit_while_serving(lab: Lab) -> str:
    """A target exits 0, quickly, while a peer is writing to it."""
    a, b = lab.pair(16 * MIB)
    a.post("pump", 8, 100_000, WRITE, *a.to(b, b.size))
    time.sleep(0.2)
    evidence = exits_cleanly(b)
    need(a.result(QUICK)[1] != 0, "the writer never saw an error")
    return evidence


@scenario(deadline=LOAD_DEADLINE)
def ctrl_c(lab: Lab) -> str:
    """Ctrl-C interrupts a blocked sync transfer quickly; the engine stays usable."""
    a, b = lab.pair()
    b.freeze()
    a.post("pump_until_interrupted", 10, 1_000_000, WRITE, *a.to(b, MIB))
    a.doing = "a sync write despite SIGINT"
    time.sleep(0.5)
    sent = now()
    a.proc.send_signal(signal.SIGINT)
    raised = a.result(QUICK)
    need(raised, "no KeyboardInterrupt was raised")
    b.thaw()
    return f"interrupted in {(raised - sent) * 1e3:.0f} ms; {a.recovers(b, 'afterwards')}"


@scenario()
def create_destroy_50(lab: Lab) -> str:
    """50 engines made, used and dropped in 12 s leak nothing."""
    a, b = lab.pair()
    a.call("cycle", b.name, a.addr, b.addr, 2, 3)
    before, start = (a.usage(), b.usage()), now()
    done = a.call("cycle", b.name, a.addr, b.addr, 50, 12)
    took = now() - start
    time.sleep(0.2)
    grown = a.usage().since(before[0]), b.usage().since(before[1])
    evidence = f"{done} of 50 cycles in {took:.1f} s; owner {grown[0]}; peer {grown[1]}"
    steady = all(g.fds <= 4 and g.threads <= 2 and g.rss_mib < 16 for g in grown)
    need(done == 50 and steady, evidence)
    a.check(b, "afterwards")
    return evidence


def cpu_percent(nodes: list[Node], seconds: float) -> float:
    before, start = sum(n.cpu_seconds() for n in nodes), now()
    time.sleep(seconds)
    return 100 * (sum(n.cpu_seconds() for n in nodes) - before) / (now() - start)


@scenario()
def idle_cpu(lab: Lab) -> str:
    """A connected, idle pair uses under 1% of one core between them."""
    a, b = lab.pair()
    time.sleep(0.5)
    used = cpu_percent([a, b], 4)
    need(used < 1, f"{used:.2f}% of a core")
    a.check(b, "after idling")
    return f"{used:.2f}% of a core over 4 s"


@scenario(tcp_only=True)
def blocked_cpu(lab: Lab) -> str:
    """Waiting for a frozen peer uses under 10% of a core."""
    a, b = lab.pair()
    b.freeze()
    a.post("api", WRITE, *a.to(b))
    time.sleep(0.2)
    used = cpu_percent([a], 1.5)
    b.thaw()
    need(a.result() == 0, "a pause shorter than the deadline failed the write")
    need(used < 10, f"{used:.0f}% of a core while blocked")
    return f"{used:.0f}% of a core while blocked"


@scenario()
def ipv6(lab: Lab) -> str:
    """Engines given ::1 talk to each other with no further setting."""
    a, b = lab.pair(host="::1")
    b.check(a, "in reverse")
    return f"verified writes both ways with {b.name}"


@scenario()
def bind_address(lab: Lab) -> str:
    """The engine listens only on the address it was given."""
    _, b = lab.pair(host="127.0.0.2")
    found = b.listeners()
    evidence = f"given {b.host}, listening on {', '.join(f'{h}:{p}' for h, p in found)}"
    need(all(host in (b.host, f"[::ffff:{b.host}]") for host, _ in found), evidence)
    return evidence


@scenario()
def device_list(lab: Lab) -> str:
    """With protocol tcp, a sloppily typed device list does no harm."""
    b, lists = Node(lab, "target").start(), ("mlx5_0, mlx5_1", "mlx5_0,", " ", ",")
    for devices in lists:
        Node(lab, "initiator").start(devices=devices).check(b, f"with devices {devices!r}")
    return f"all of {lists} work"


@scenario()
def low_nofile(lab: Lab) -> str:
    """Starting with few free descriptors gives an error or a working engine."""
    b, outcomes = Node(lab, "target").start(), []
    for spare in (0, 1, 2, 3, 4, 5, 6, 8, 32):
        a = Node(lab, f"engine-with-{spare}-free-fds")
        a.addr = a.call("alloc", PAGE)
        a.call("limit_fds", spare)
        works = (
            a.api("initialize", HOST, P2P, "tcp", "", timeout=DEADLINE) == 0
            and a.api("register_memory", a.addr, PAGE) == 0
            and a.reaches(b, timeout=DEADLINE + QUICK)
        )
        outcomes.append(f"{spare}:{'ok' if works else 'error'}")
        a.kill()
    need(works, "does not work even with 32 free descriptors")
    return f"by free fds: {' '.join(outcomes)}"


@scenario()
def target_out_of_fds(lab: Lab) -> str:
    """A target that runs out of descriptors does not spin, and serves again later."""
    a, b = Node(lab, "initiator").start(), Node(lab, "target").start()
    b.call("limit_fds", 0)
    a.post("api", WRITE, *a.to(b))
    time.sleep(0.2)
    used = cpu_percent([b], 1)
    b.call("free_fds", 64)
    a.result(DEADLINE + QUICK)
    evidence = f"{used:.0f}% of a core while out of fds; {a.recovers(b, 'once freed')}"
    need(used < 10, evidence)
    return evidence

"""Scenarios: many threads, peers, pieces and regions."""

from __future__ import annotations

import time

from faults.common import (
    BATCH_READ,
    BATCH_WRITE,
    GIB,
    KIB,
    LOAD_DEADLINE,
    PAGE,
    QUICK,
    STRIPE,
    WRITE,
    need,
    now,
)
from faults.lab import (
    Lab,
    Node,
    connections_opened,
    scenario,
)


@scenario(deadline=LOAD_DEADLINE)
def threads_16(lab: Lab) -> str:
    """16 threads share one engine and every byte checks out."""
    slot = 128 * KIB
    a, b = lab.pair(16 * slot)
    wants = a.call("churn_threads", 16, b.name, a.addr, b.addr, slot)
    for i, want in enumerate(wants):
        need(b.call("crc", b.addr + i * slot, slot) == want, f"slot {i} is wrong at the target")
    return "16 threads x 25 write/read rounds verified"


@scenario(deadline=LOAD_DEADLINE)
def fan_in_32(lab: Lab) -> str:
    """32 engines, in 4 processes, make first contact with one target at once."""
    slot = 256 * KIB
    b = Node(lab, "target").start(32 * slot)
    hosts = [Node(lab, f"peers{i}") for i in range(4)]
    for host in hosts:
        host.call("recruit", 8, slot)
    start = now()
    for i, host in enumerate(hosts):
        host.post("churn_crew", b.name, b.addr + 8 * i * slot, slot, 8 * i)
    for i, want in enumerate([want for host in hosts for want in host.result()]):
        need(b.call("crc", b.addr + i * slot, slot) == want, f"slot {i} is wrong at the target")
    return f"32 peers x 5 write/read rounds verified in {now() - start:.1f} s"


@scenario(deadline=LOAD_DEADLINE)
def small_20k(lab: Lab) -> str:
    """20,000 small writes grow no fds, threads or RSS and do not burn ports."""
    a, b = lab.pair()
    a.call("pump", 1, 500, WRITE, *a.to(b, 256))
    time.sleep(0.1)
    before, opened, start = (a.usage(), b.usage()), connections_opened(), now()
    done, code, ended = a.call("pump", 14, 20_000, WRITE, *a.to(b, 256))
    time.sleep(0.1)
    grown = a.usage().since(before[0]), b.usage().since(before[1])
    opened = connections_opened() - opened
    evidence = (
        f"{done} writes in {ended - start:.1f} s (last code {code}), {opened} connections "
        f"opened; initiator {grown[0]}; target {grown[1]}"
    )
    steady = all(g.fds <= 8 and g.threads <= 2 and g.rss_mib < 4 for g in grown)
    need(done == 20_000 and opened <= 100 and steady, evidence)
    a.check(b, "afterwards")
    return evidence


@scenario(deadline=LOAD_DEADLINE)
def batch_100k(lab: Lab) -> str:
    """One batch of 100,000 scattered descriptors works, both ways."""
    n, piece = 100_000, 64
    a, b = lab.pair(n * piece)
    order = list(range(n))
    lab.rng.shuffle(order)
    local, remote = ([node.addr + i * piece for i in order] for node in (a, b))
    start = now()
    for method, src, dst in ((BATCH_WRITE, a, b), (BATCH_READ, b, a)):
        want = src.call("fill", src.addr, n * piece, lab.seed())
        a.must(method, b.name, local, remote, [piece] * n)
        need(dst.call("crc", dst.addr, n * piece) == want, f"{method} gave 0 with wrong bytes")
    return f"write and read verified in {now() - start:.1f} s"


@scenario(deadline=LOAD_DEADLINE)
def over_4gib(lab: Lab) -> str:
    """A single write longer than 2**32 bytes arrives whole."""
    stripes = 4 * GIB // STRIPE + 1
    size, a, b = stripes * STRIPE, Node(lab, "initiator").start(), Node(lab, "target").start()
    for node in (a, b):
        node.addr = node.call("alloc_striped", stripes)
        node.must("register_memory", node.addr, size)
    filler = a.call("fill", a.addr + PAGE, STRIPE - 2 * PAGE, lab.seed())
    marks = [at + edge for at in range(0, size, STRIPE) for edge in (0, STRIPE - PAGE)]
    wants = a.call("pages", [a.addr + m for m in marks], lab.seed())
    start = now()
    a.must(WRITE, *a.to(b, size))
    took = now() - start
    gots = b.call("pages", [b.addr + m for m in marks])
    wrong = [m for m, want, got in zip(marks, wants, gots, strict=True) if want != got]
    need(not wrong, f"{len(wrong)} of {len(marks)} marks wrong, from offset {wrong[:1]}")
    need(b.call("crc", b.addr + PAGE, STRIPE - 2 * PAGE) == filler, "wrong bytes between marks")
    return f"{size} B in {took:.1f} s, {len(marks)} marked pages verified"


def many_regions(lab: Lab, batch: bool) -> str:
    n = 10_000
    a, b = Node(lab, "initiator").start(), Node(lab, "target").start()
    base = b.call("alloc", 2 * n * PAGE)
    addrs = [base + 2 * i * PAGE for i in range(n)]  # a gap follows each region
    start = b.cpu_seconds()
    if batch:
        b.must("batch_register_memory", addrs, [PAGE] * n)
    else:
        done = b.call("register_each", addrs, PAGE, 12)
        need(done == n, f"only {done} of {n} regions registered in 12 s")
    cpu = b.cpu_seconds() - start
    for i in (0, n // 2, n - 1):
        need(a.reaches(b, addrs[i]), f"write to region {i} failed")
    need(not a.reaches(b, addrs[n // 2] + PAGE), "a gap between regions was writable")
    evidence = f"first, middle and last usable, gap refused; registering took {cpu:.1f} s of CPU"
    need(cpu < QUICK, evidence)
    return evidence


@scenario(deadline=LOAD_DEADLINE)
def regions_10k(lab: Lab) -> str:
    """10,000 regions registered one at a time take under 2 s of CPU and are usable."""
    return many_regions(lab, batch=False)


@scenario(deadline=LOAD_DEADLINE)
def regions_10k_batch(lab: Lab) -> str:
    """10,000 regions registered in one batch take under 2 s of CPU and are usable."""
    return many_regions(lab, batch=True)

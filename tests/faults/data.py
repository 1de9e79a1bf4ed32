"""Scenarios: data integrity and bad input."""

from __future__ import annotations

import time
from typing import Any

from faults.common import (
    BATCH_READ,
    BATCH_WRITE,
    ETCD,
    GUARD,
    HOST,
    KIB,
    MIB,
    PAGE,
    QUICK,
    READ,
    WRITE,
    need,
    now,
    ticks,
)
from faults.lab import (
    Lab,
    Node,
    scenario,
)


@scenario()
def round_trip(lab: Lab) -> str:
    """Odd sizes at odd offsets move exactly the bytes asked for, both ways."""
    a, b = lab.pair(4 * MIB)
    sizes = (1, PAGE - 1, 64 * KIB + 1, 3 * MIB + 7)
    for size in sizes:
        for method, src, dst in ((WRITE, a, b), (READ, b, a)):
            want = src.call("fill", src.addr + 3, size, lab.seed())
            dst.call("paint", dst.addr, size + 6, 0xEE)
            a.must(method, b.name, a.addr + 3, b.addr + 3, size)
            need(dst.call("crc", dst.addr + 3, size) == want, f"{method} {size} B: wrong bytes")
            for edge in (dst.addr, dst.addr + 3 + size):
                need(dst.call("count", edge, 3, 0xEE) == 3, f"{method} {size} B spilled over")
    return f"sizes {sizes} exact in both directions"


def mirrored_region(lab: Lab, a: Node, b: Node, size: int) -> tuple[int, int]:
    """A region registered by `b` whose bytes `a` can see; call before first contact."""
    dst, mirror = (n.call("alloc", size, str(lab.scratch / "mirror")) for n in (b, a))
    b.must("register_memory", dst, size)
    return dst, mirror


@scenario()
def write_visible(lab: Lab) -> str:
    """The bytes are in the target's memory the moment a sync write returns."""
    a, b = Node(lab, "initiator").start(4 * MIB), Node(lab, "target").start()
    dst, mirror = mirrored_region(lab, a, b, 4 * MIB)
    for size in (64, 256 * KIB, 4 * MIB):
        a.call("write_and_look", b.name, a.addr, dst, mirror, size)
    return "64 B, 256 KiB and 4 MiB writes all in place on return"


@scenario()
def late_region(lab: Lab) -> str:
    """A region registered after first contact is usable on the first try."""
    return use_new_regions(*lab.pair())


@scenario()
def late_region_etcd(lab: Lab) -> str:
    """The same with etcd metadata."""
    lab.etcd()
    return use_new_regions(*lab.pair(meta=ETCD))


def use_new_regions(a: Node, b: Node) -> str:
    for i in range(5):
        addr = b.call("alloc", MIB)
        b.must("register_memory", addr, MIB)
        need(a.reaches(b, addr), f"first write to new region {i + 1} of 5 failed")
    return "5 new regions each usable at once"


def refused(a: Node, b: Node, spans: list[tuple[int, int]]) -> str:
    """Each (remote address, length) must fail quickly and harm nothing."""
    for addr, size in spans:
        for method in (WRITE, READ):
            what = f"{method} of {size} B at region{addr - b.addr:+#x}"
            before = a.scramble(), b.scramble()
            code = a.api(method, b.name, a.addr, addr, size, timeout=QUICK)
            time.sleep(0.02)  # time for any late bytes to be written
            need(b.snapshot() == before[1], f"{what} returned {code} and changed the target")
            need(a.snapshot() == before[0], f"{what} returned {code} and changed the initiator")
            need(code != 0, f"{what} returned 0")
    a.recovers(b, "after the refusals")
    return f"{2 * len(spans)} calls refused, memory and guards intact, target alive"


@scenario()
def outside_range(lab: Lab) -> str:
    """Access outside every registered range is an error and changes nothing."""
    a, b = lab.pair()
    return refused(a, b, [(b.addr - GUARD, PAGE), (b.addr + b.size, 1), (0, PAGE)])


@scenario()
def straddle(lab: Lab) -> str:
    """Access that crosses either end of a region is refused whole."""
    a, b = lab.pair()
    end = b.addr + b.size
    return refused(a, b, [(end - PAGE, PAGE + 1), (b.addr - 1, PAGE), (b.addr + PAGE, b.size)])


@scenario()
def address_overflow(lab: Lab) -> str:
    """An address plus length that wraps around 2**64 is refused."""
    a, b = lab.pair()
    return refused(a, b, [(2**64 - PAGE, 2 * PAGE), (b.addr, 2**64 - 1)])


@scenario()
def after_unregister(lab: Lab) -> str:
    """A region the initiator has used is off limits once unregistered."""
    a, b = Node(lab, "initiator").start(), Node(lab, "target").start()
    extra = b.addr - GUARD  # inside the span that refused() watches
    b.must("register_memory", extra, PAGE)
    need(a.reaches(b, extra), "write failed while the region was registered")
    b.must("unregister_memory", extra)
    return refused(a, b, [(extra, PAGE)])


@scenario()
def valid_after_refusal(lab: Lab) -> str:
    """A refused request does not take the next, valid one down with it."""
    a, b = lab.pair()
    for i in range(1, 13):
        need(not a.reaches(b, b.addr + b.size), "a write past the region returned 0")
        time.sleep(0.05)
        a.check(b, f"after refusal {i} of 12")
    return "12 refusals, each followed by a good write"


@scenario()
def unregister_in_flight(lab: Lab) -> str:
    """Once unregister_memory returns 0, a write under way stops changing the region."""
    size = 256 * MIB
    a, b = lab.pair(size)
    a.call("paint", a.addr, size, 0xAA)
    a.post("pump", 3, 1000, WRITE, *a.to(b, size))
    started = any(b.call("count", b.addr + MIB, 1, 0xAA) for _ in ticks(3, 3000, 0.001))
    need(started, "the write never reached the target")
    if b.api("unregister_memory", b.addr):  # refusing while busy is safe too
        a.result()
        b.must("unregister_memory", b.addr)
        return "unregister refused while busy and accepted afterwards"
    b.call("paint", b.addr + size - MIB, MIB, 0x55)  # the owner reuses the memory
    code = a.result()[1]
    lost = MIB - b.call("count", b.addr + size - MIB, MIB, 0x55)
    need(not lost, f"{lost} B of the watched last MiB overwritten after unregister returned 0")
    need(code != 0, "writes to the unregistered region went on returning 0")
    return "region untouched after unregister; the writer got an error"


@scenario()
def bad_batch_entry(lab: Lab) -> str:
    """One bad entry among good ones fails the batch and spares the guard."""
    a, b = lab.pair()
    a.scramble()
    guard = b.addr + b.size
    remote = [guard if i == 7 else b.addr + i * PAGE for i in range(16)]
    args = b.name, [a.addr] * 16, remote, [PAGE] * 16
    sync = a.api(BATCH_WRITE, *args, timeout=QUICK)
    later = a.call("run_async", "batch_transfer_async_write", *args, timeout=QUICK)
    need(sync and later, f"sync batch returned {sync}, async batch {later}")
    need(b.call("count", guard, GUARD, 0) == GUARD, "guard bytes changed")
    a.check(b, "after the bad batch")
    return "sync and async batches failed, guard intact"


@scenario()
def mismatched_lists(lab: Lab) -> str:
    """Transfer lists of different lengths are an error and move nothing."""
    a, b = lab.pair()
    before = a.scramble(), b.scramble()
    for x, y, z in ((2, 1, 2), (2, 2, 1), (1, 2, 2), (0, 1, 1)):
        args = b.name, [a.addr] * x, [b.addr] * y, [PAGE] * z
        codes = [a.api(method, *args, timeout=QUICK) for method in (BATCH_WRITE, BATCH_READ)]
        codes.append(a.call("run_async", "batch_transfer_async_write", *args, timeout=QUICK))
        need(all(codes), f"list lengths {x, y, z} returned {codes}")
    need((a.snapshot(), b.snapshot()) == before, "memory changed")
    a.check(b, "afterwards")
    return "12 calls refused, memory intact"


@scenario()
def mismatched_register(lab: Lab) -> str:
    """batch_register_memory with lists of different lengths is an error."""
    a = Node(lab, "engine").start()
    for addrs, sizes in ((1, 2), (2, 1), (1, 0)):
        regions = [a.call("alloc", PAGE) for _ in range(addrs)]
        code = a.api("batch_register_memory", regions, [PAGE] * sizes)
        need(code != 0, f"{addrs} address(es) with {sizes} size(s) returned 0")
    return "3 calls refused"


def does_nothing(a: Node, b: Node, calls: list[tuple[Any, ...]]) -> str:
    before = a.scramble(), b.scramble()
    codes = [a.api(*call, timeout=QUICK) for call in calls]
    need((a.snapshot(), b.snapshot()) == before, "memory changed")
    need(not any(codes), f"returned {codes}, memory intact; a no-op should return 0")
    a.check(b, "afterwards")
    return f"{len(calls)} calls returned 0 and changed nothing"


@scenario()
def empty_batch(lab: Lab) -> str:
    """An empty batch is a successful no-op."""
    a, b = lab.pair()
    return does_nothing(a, b, [(m, b.name, [], [], []) for m in (BATCH_WRITE, BATCH_READ)])


@scenario()
def zero_length(lab: Lab) -> str:
    """A zero-length transfer inside a region is a successful no-op."""
    a, b = lab.pair()
    one, batch = a.to(b, 0), a.batch_to(b, 0)
    return does_nothing(a, b, [(WRITE, *one), (READ, *one), (BATCH_WRITE, *batch)])


@scenario()
def null_local_buffer(lab: Lab) -> str:
    """A null local pointer (an empty tensor's) is an error, not a crash."""
    a, b = lab.pair()
    before = b.scramble()
    for method in (WRITE, READ):
        need(a.api(method, b.name, 0, b.addr, PAGE, timeout=QUICK), f"{method} returned 0")
    need(b.snapshot() == before, "target memory changed")
    a.check(b, "afterwards")
    return "write and read refused, next write fine"


@scenario()
def before_initialize(lab: Lab) -> str:
    """Using an engine that was never initialized is an error, not a crash."""
    a, b = Node(lab, "engine"), Node(lab, "target").start()
    addr = a.call("alloc", PAGE)
    need(a.api("register_memory", addr, PAGE), "register_memory returned 0")
    need(a.api(WRITE, b.name, addr, b.addr, PAGE), "write returned 0")
    a.start().check(b, "after a late initialize")
    return "register and write refused; initialize still works"


@scenario()
def unknown_peer(lab: Lab) -> str:
    """A peer nobody listens for is a quick error, in every calling style."""
    a, b = lab.pair()
    start = now()
    for peer in (f"{HOST}:9", "127.0.0.77:9"):
        need(a.api(WRITE, peer, a.addr, b.addr, PAGE, timeout=QUICK), f"write to {peer} gave 0")
        args = "batch_transfer_async_read", peer, [a.addr], [b.addr], [PAGE]
        need(a.call("run_async", *args, timeout=QUICK), f"async read from {peer} gave 0")
    took = now() - start
    a.check(b, "afterwards")
    return f"4 errors in {took * 1e3:.0f} ms"

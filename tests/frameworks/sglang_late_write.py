"""No late write reaches pages that SGLang's decoder has released. No server and no model.

    sglang_late_write.py [SCENARIO...]

It drives SGLang's own manager, sender, receiver and deferred release. Start it through run.sh.
"""

import ast
import contextlib
import logging
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace as NS
from unittest.mock import MagicMock, patch

import numpy as np
import processes
import sglang_pd as pd
import torch
from processes import SETTLE, Process, eventually
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import KVPoll

SHAPE = {"buffers": 64, "page": 16, "pages": 128, "mla": False}
EQUAL = NS(**SHAPE, token_bytes=(256, 256), tp=(1, 1))
SPLIT = NS(**SHAPE, token_bytes=(512, 256), tp=(1, 2))
JOINED = NS(**SHAPE, token_bytes=(128, 256), tp=(2, 1))
ROOM, HOLD, DEADLINE = 100, 2.0, 5
SOURCE = np.arange(0, 128, 2, dtype=np.int32)
PLACES = [(np.arange(64, dtype=np.int32) + 64 * slot, slot) for slot in range(2)]  # pages, and row


def prefill_memory(s):
    kv, aux = pd.prefill_memory(s)
    return kv, aux, aux.flip(1).contiguous() if s is EQUAL else None


class Prefill(processes.Part):
    def __init__(self, s, rank, port, deadline=None, lacks=None):
        super().__init__()
        if deadline:
            os.environ["MC_TRANSFER_TIMEOUT"] = str(deadline)
        if lacks:
            hide(lacks)
        self.memory, self.address = prefill_memory(s), f"127.0.0.1:{port}"
        self.manager = pd.manager(s, pd.PREFILL, rank, port, *self.memory)

    def open(self):
        self.sender = pd.kv_class("SENDER")(self.manager, self.address, ROOM)

    def send(self):
        pd.reach(self.sender, KVPoll.WaitingForInput)
        self.sender.init(len(SOURCE), aux_index=0)
        self.sender.send(SOURCE, None if self.memory[2] is None else [[0]])

    def end(self):
        """Return the request's status, once the worker has let go of it."""
        eventually(lambda: self.sender.poll() in (KVPoll.Success, KVPoll.Failed), "the sender")
        eventually(lambda: not self.manager.awaits_dequeued_chunk(ROOM), "the worker")
        status = self.sender.poll()
        self.sender.clear()
        assert all(thread.is_alive() for thread in self.manager._worker_threads)
        return status

    def stall_before(self, method):
        """Wait there once, which is past all of SGLang's checks that the request still lives."""

        def stall(*arguments, **keywords):
            delattr(self.manager, method)
            self.is_stalled = True
            resume.wait()
            return getattr(self.manager, method)(*arguments, **keywords)

        self.is_stalled, self.resume = False, (resume := threading.Event())
        setattr(self.manager, method, stall)

    def wait_until_stalled(self):
        eventually(lambda: self.is_stalled, "the worker to stall")

    def go_on(self):
        self.resume.set()

    def fail_writes(self):
        self.manager._transfer_copies = lambda *_: -1

    def blacklist(self):
        return {*map(str, self.manager.failed_sessions)}


def hide(name):
    """Make this SGLang look like a version whose method takes other arguments."""
    from sglang.srt.disaggregation.mooncake import MooncakeKVManager

    method = getattr(MooncakeKVManager, name)
    setattr(MooncakeKVManager, name, lambda self, *renamed: method(self, *renamed))


def release_step():
    """Load one method of the installed decode.py, whose imports need a whole server's packages."""
    tree = ast.parse(Path(utils.__file__).with_name("decode.py").read_text())
    found = [n for n in ast.walk(tree) if getattr(n, "name", "") == "resolve_deferred_releases"]
    scope = {"time": time, "torch": torch, "logger": logging.getLogger()}
    scope["all_reduce_flags"] = lambda flags, **_: flags
    exec(compile(ast.Module(found, []), "decode.py", "exec"), scope)
    return scope["resolve_deferred_releases"]


class Decode(processes.Part):
    def __init__(self, s, rank, port, lacks=None):
        super().__init__()
        if lacks:
            hide(lacks)
        self.s, self.rank, self.address = s, rank, f"127.0.0.1:{port}"
        self.kv = torch.zeros(s.buffers, s.pages, s.page, 256, dtype=torch.uint8)
        self.aux, self.state = torch.zeros(2, pd.AUX_ROWS, pd.AUX_BYTES, dtype=torch.uint8)
        state = self.state if s is EQUAL else None
        self.manager = pd.manager(s, pd.DECODE, rank, port, list(self.kv), self.aux, state)

    def receive(self, place):
        assert self.manager.try_ensure_parallel_info(self.address)
        self.receiver = pd.kv_class("RECEIVER")(self.manager, self.address, ROOM)
        self.receiver.init(0)
        pd.reach(self.receiver, KVPoll.WaitingForInput)
        pages, row = PLACES[place]
        self.receiver.send_metadata(pages, row, [[row]] if self.s is EQUAL else None)

    def freeze_at_first_byte(self, pid):
        first, end = self.kv.numpy()[0, 0, 0], time.monotonic() + processes.PATIENCE
        while not first[0] and time.monotonic() < end:
            time.sleep(0.0001)
        os.kill(pid, signal.SIGSTOP)

    def abort(self):
        self.receiver.abort()

    def status(self):
        eventually(lambda: self.receiver.poll() in (KVPoll.Success, KVPoll.Failed), "the receiver")
        return self.receiver.poll()

    def is_waiting(self):
        return self.receiver.poll() == KVPoll.WaitingForInput

    def may_move_pages(self):
        """SGLang asks this with the receiver still open. Then it counts the pages as unused."""
        safe = self.manager.is_abort_release_safe(ROOM, len(self.receiver.bootstrap_infos))
        self.wipe()
        return safe

    def release(self):
        """Run SGLang's own hold on a failed request, and return how that ended."""
        assert self.status() == KVPoll.Failed
        with contextlib.suppress(Exception):
            self.receiver.failure_exception()
        self.receiver.ensure_abort_notified(force_arm=True)
        queue = MagicMock(_deferred_releases=MagicMock(), deferred_kv_release_timeout=HOLD)
        queue._is_host_destination.return_value = False
        request, now = NS(kv_receiver=self.receiver, req=NS(bootstrap_room=ROOM)), time.monotonic()
        entry = request, now, now + HOLD, 0, len(self.receiver.bootstrap_infos)
        queue._deferred_releases.items.return_value = [entry]
        step = release_step()
        eventually(lambda: step(queue) or queue._do_release.called, "the release")
        self.manager.clear_deferred_abort_state(ROOM)
        self.wipe()
        return queue._observe_deferred_kv_release.call_args.kwargs["outcome"]

    def clear(self):
        self.receiver.clear()
        self.wipe()

    def wipe(self):
        for memory in self.kv, self.aux, self.state:
            memory.numpy()[:] = 0

    def written(self):
        return sum(np.count_nonzero(memory.numpy()) for memory in (self.kv, self.aux, self.state))

    def check(self, place):
        """The request succeeds, and nothing but its bytes has been written."""
        assert self.status() == KVPoll.Success
        (pages, row), (kv, aux, state) = PLACES[place], prefill_memory(self.s)
        sent = np.stack([layer.numpy()[SOURCE] for layer in kv])
        sent = np.tile(sent, 2) if self.s is JOINED else sent[..., self.rank * 256 :][..., :256]
        assert np.array_equal(self.kv.numpy()[:, pages], sent)
        assert np.array_equal(self.aux[row], aux[0])
        assert state is None or np.array_equal(self.state[row], state[0])
        assert self.written() == sent.size + pd.AUX_BYTES * (1 if state is None else 2)
        self.clear()


def start(stack, port, s, prefill=(), decode=(), released=""):
    def ranks(kind, count, more):
        old = released == kind.__name__
        return [Process(stack, kind, s, n, port, *more, released=old) for n in range(count)]

    sides = ranks(Prefill, s.tp[0], prefill), ranks(Decode, s.tp[1], decode)
    for process in (*sides[0], *sides[1]):
        process.unfenced_warnings()  # it is up
    return sides


def begin(prefills, decodes, place):
    for prefill in prefills:
        prefill.open()
    for decode in decodes:
        decode.receive(place)


def check_request(prefills, decodes, place):
    begin(prefills, decodes, place)
    for prefill in prefills:
        prefill.send()
    for decode in decodes:
        decode.check(place)
    assert all(prefill.end() == KVPoll.Success for prefill in prefills)


def stall(prefill, method):
    prefill.stall_before(method)
    prefill.send()
    prefill.wait_until_stalled()
    prefill.freeze()


def resume(prefill):
    prefill.thaw()
    prefill.go_on()


def check_aftermath(prefills, decodes):
    """Nothing lands, nobody is shut out, and the room works again, after a success too."""
    assert all(prefill.end() == KVPoll.Failed for prefill in prefills)
    time.sleep(SETTLE)
    assert [decode.written() for decode in decodes] == [0] * len(decodes)
    assert not any(prefill.blacklist() for prefill in prefills)
    for place in 1, 0:
        check_request(prefills, decodes, place)
    assert not any(process.unfenced_warnings() for process in (*prefills, *decodes))


def frozen_before(s, method, stack, port):
    (prefill,), decodes = start(stack, port, s)
    begin([prefill], decodes, 0)
    stall(prefill, method)
    for decode in decodes:
        decode.abort()
        assert decode.release() == "drained"
    resume(prefill)
    check_aftermath([prefill], decodes)


def frozen_in_mid_write(seconds, stack, port):
    (prefill,), (decode,) = start(stack, port, EQUAL, prefill=[DEADLINE])
    begin([prefill], [decode], 0)
    prefill.stall_before("send_aux")  # in case the write is over before the signal comes
    prefill.send()
    decode.freeze_at_first_byte(prefill.pid)
    prefill.wait_until_frozen()
    decode.abort()
    assert decode.release() == "drained"
    time.sleep(seconds)
    resume(prefill)
    check_aftermath([prefill], [decode])


def page_move(stack, port):
    (prefill,), (decode,) = start(stack, port, EQUAL)
    begin([prefill], [decode], 0)
    stall(prefill, "send_kvcache")
    assert not decode.may_move_pages()
    decode.abort()
    assert decode.may_move_pages()
    resume(prefill)
    assert prefill.end() == KVPoll.Failed and not decode.written()


def no_hold(stack, port):
    """With its deferred release turned off, SGLang frees the pages right after `clear`."""
    (prefill,), (decode,) = start(stack, port, EQUAL)
    begin([prefill], [decode], 0)
    stall(prefill, "send_kvcache")
    decode.clear()
    resume(prefill)
    check_aftermath([prefill], [decode])


def room_reused_meanwhile(method, stack, port):
    """The stalled write belongs to the first request, though its room has a grant again."""
    (prefill,), (decode,) = start(stack, port, EQUAL)
    begin([prefill], [decode], 0)
    stall(prefill, method)
    decode.abort()
    assert decode.release() == "drained"
    decode.receive(1)
    resume(prefill)
    assert prefill.end() == KVPoll.Failed
    time.sleep(SETTLE)
    assert not decode.written() and decode.is_waiting()


def aux_by_zeromq(scenario, stack, port):
    stack.enter_context(patch.dict(os.environ, SGLANG_MOONCAKE_SEND_AUX_TCP="1"))
    scenario("send_aux", stack, port)


def sibling_fails(stack, port):
    (failing, frozen), (decode,) = start(stack, port, JOINED)
    begin([failing, frozen], [decode], 0)
    stall(frozen, "send_kvcache_slice")
    failing.fail_writes()
    failing.send()
    assert decode.release() == "drained"
    resume(frozen)
    assert frozen.end() == KVPoll.Failed and not decode.written() and not frozen.blacklist()


def dead_decoder(stack, port):
    """A decoder that is gone is still shut out."""
    (prefill,), (decode,) = start(stack, port, EQUAL)
    check_request([prefill], [decode], 0)
    begin([prefill], [decode], 0)
    stall(prefill, "send_kvcache")
    decode.kill()
    resume(prefill)
    assert prefill.end() == KVPoll.Failed and prefill.blacklist()


def unfenced(warnings, stack, port, **how):
    """Requests work, the hold lasts as long as SGLang's own, and each side warns at most once."""
    (prefill,), (decode,) = start(stack, port, EQUAL, **how)
    for place in 0, 1:
        check_request([prefill], [decode], place)
    begin([prefill], [decode], 0)
    stall(prefill, "send_kvcache")
    decode.abort()
    assert decode.release() == "timeout"
    resume(prefill)
    assert prefill.end() == KVPoll.Failed and decode.written()
    assert (prefill.unfenced_warnings(), decode.unfenced_warnings()) == warnings


SCENARIOS = {
    "frozen-before-pages": partial(frozen_before, EQUAL, "send_kvcache"),
    "frozen-before-state": partial(frozen_before, EQUAL, "_send_mamba_state"),
    "frozen-before-aux": partial(frozen_before, EQUAL, "send_aux"),
    "frozen-before-head-slices": partial(frozen_before, SPLIT, "send_kvcache_slice"),
    "frozen-in-mid-write": partial(frozen_in_mid_write, 0),
    "frozen-past-the-deadline": partial(frozen_in_mid_write, DEADLINE + 1),
    "page-move": page_move,
    "no-hold": no_hold,
    "room-reused-meanwhile": partial(room_reused_meanwhile, "send_kvcache"),
    "zeromq-aux-frozen": partial(aux_by_zeromq, partial(frozen_before, EQUAL)),
    "zeromq-aux-room-reused": partial(aux_by_zeromq, room_reused_meanwhile),
    "sibling-fails": sibling_fails,
    "dead-decoder": dead_decoder,
    "released-prefill": partial(unfenced, (0, 1), released="Prefill"),
    "released-decode": partial(unfenced, (1, 0), released="Decode"),
    "prefill-lacks-a-hook": partial(unfenced, (1, 1), prefill=[None, "_transfer_copies"]),
    "decode-lacks-a-hook": partial(unfenced, (1, 1), decode=["_transfer_copies"]),
}

if __name__ == "__main__":
    processes.main(SCENARIOS)

"""How long SGLang's prefill worker takes over one chunk, by how the pieces are described.

Each figure is the median of interleaved calls, on Llama-3-8B pages that are scattered at both ends.
"""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as NS
from unittest import mock

import numpy as np
import processes
import sglang_pd as pd
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.mooncake import MooncakeKVManager

TOKENS, ROUNDS, ROOM = 2048, 15, 100
SHAPES = {
    "TP8 to TP8, 1-token pages": NS(page=1, token_bytes=(256, 256), tp=(1, 1)),
    "TP8 to TP8, 16-token pages": NS(page=16, token_bytes=(256, 256), tp=(1, 1)),
    "TP4 to TP8, 16-token pages": NS(page=16, token_bytes=(512, 256), tp=(1, 2)),
}


def scattered(s, side):
    """No two pages are neighbours, so SGLang merges none."""
    return 2 * np.random.default_rng(side).permutation(TOKENS // s.page).astype(np.int32)


class Side(processes.Part):
    def __init__(self, s, side, port):
        vars(s).update(buffers=64, pages=2 * TOKENS // s.page, mla=False)
        self.s, self.address = s, f"127.0.0.1:{port}"
        self.kv = torch.ones(s.buffers, s.pages, s.page, s.token_bytes[side], dtype=torch.uint8)
        self.aux = torch.ones(pd.AUX_ROWS, pd.AUX_BYTES, dtype=torch.uint8)
        self.manager = pd.manager(s, side, 0, port, list(self.kv), self.aux)

    def receive(self):
        pd.until(lambda: self.manager.try_ensure_parallel_info(self.address), "bootstrap")
        self.receiver = pd.kv_class("RECEIVER")(self.manager, self.address, ROOM)
        self.receiver.init(0)
        pd.reach(self.receiver, KVPoll.WaitingForInput)
        self.receiver.send_metadata(scattered(self.s, pd.DECODE), 0)

    def measure(self):
        manager, pages = self.manager, scattered(self.s, pd.PREFILL)
        pd.until(lambda: manager.transfer_infos.get(ROOM), "the decoder's pages")
        (info,) = manager.transfer_infos[ROOM].values()
        peer, pool = manager.decode_kv_args_table[info.mooncake_session_id], ThreadPoolExecutor(1)
        manager.engine.engine._open.granting.clear()  # SGLang's own calls have no grant

        def send():
            where = info.mooncake_session_id, pages, peer.dst_kv_ptrs, info.dst_kv_indices
            if self.s.tp[0] == self.s.tp[1]:
                return manager.send_kvcache(*where, pool)
            return manager.send_kvcache_slice(*where, 0, 2, peer.dst_kv_item_len, pool)

        theirs = {
            name: getattr(MooncakeKVManager, name)
            for name in ("_transfer_copies", "send_kvcache_slice")
        }
        ways = {
            "SGLang's lists": mock.patch.multiple(type(manager), **theirs),
            "arrays": mock.patch("pyxfer.compat.mooncake._batches._is_grid", return_value=False),
            "grid": contextlib.nullcontext(),
        }
        seconds = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, way in ways.items():
                with way:
                    start = time.perf_counter()
                    assert send() == 0
                    seconds[name].append(time.perf_counter() - start)
        return {name: statistics.median(times) for name, times in seconds.items()}


if __name__ == "__main__":
    for port, (title, shape) in enumerate(SHAPES.items(), 18998):
        with contextlib.ExitStack() as stack:
            prefill, decode = (processes.Process(stack, Side, shape, side, port) for side in (0, 1))
            decode.receive()
            times = ", ".join(f"{way} {t * 1e3:.1f} ms" for way, t in prefill.measure().items())
            print(f"{title}: {times}", flush=True)

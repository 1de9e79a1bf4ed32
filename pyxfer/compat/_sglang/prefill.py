"""The prefill side: every write goes under the grant that came with its pages."""

from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.mooncake.peer_info import TransferInfo

from pyxfer._submit import WRITE
from pyxfer.compat._grants import Granted, Revoked, warn_unfenced
from pyxfer.compat._hooks import Overrides
from pyxfer.compat._sglang.marks import FENCING_VERSION, stand_in, take_grant
from pyxfer.compat.mooncake._batches import from_ranges


class _Collector(str):
    """A decoder's name. Copies for it are kept, to be sent together."""

    copies: list[Any]


class _Watched:
    """A worker's queue, and the chunk that the worker has."""

    def __init__(self, queue: Any) -> None:
        self._queue, self.put = queue, queue.put
        self.chunk: Any = None

    def get(self) -> Any:
        self.chunk = self._queue.get()
        return self.chunk


class Manager(Overrides):
    USES = """_mark_aborted_by_decode _maybe_ack_drained_abort _peers _pop_staging_outstanding
        _send_records decode_kv_args_table dst_aux_item_lens engine init_engine note_abort_ack
        request_status send_record supported_versions transport"""

    def register_to_bootstrap(self) -> None:
        self.init_engine()  # SGLang gets to it only afterwards
        spoken: dict[int, tuple[int, int]] = self.supported_versions
        if stand_in(self):
            vars(self)["supported_versions"] = {**spoken, FENCING_VERSION: (0, 0)}
        try:
            self.theirs.register_to_bootstrap()
        finally:
            vars(self)["supported_versions"] = spoken

    def _parse_prefill_inbound(self, msg: list[bytes]) -> Any:
        frames, grant = take_grant(msg)
        body = self.theirs._parse_prefill_inbound(frames)
        if isinstance(body, TransferInfo) and (engine := stand_in(self)):
            decoder = body.mooncake_session_id
            if grant:
                engine._open.granting.add(decoder)
                body.mooncake_session_id = Granted(decoder, grant)
            else:
                engine._open.granting.discard(decoder)
                warn_unfenced("a decode server runs an older pyxfer, or lacks its plugin")
        return body

    def transfer_worker(self, queue: Any, *arguments: Any, **keywords: Any) -> None:
        """Drop a chunk whose request is over, as SGLang drops one that has not started.

        Its way with a failed write would shut the decoder out for 30 s, and send it a status that
        the room's next request could take for its own.
        """
        queue = _Watched(queue)
        while True:
            try:
                self.theirs.transfer_worker(queue, *arguments, **keywords)
                return
            except Revoked:
                room = queue.chunk.room
            # The record tells this request from a later one in the same room.
            if queue.chunk.send_record is (self._send_records or {}).get(room):
                self._mark_aborted_by_decode(room)
            if self.request_status.get(room, KVPoll.Failed) == KVPoll.Failed:
                self._pop_staging_outstanding(room)
                self._maybe_ack_drained_abort(room)

    def send_kvcache_slice(self, mooncake_session_id: str, *arguments: Any, **keywords: Any) -> Any:
        """SGLang makes a transfer of each layer, and so waits for a round trip each time."""
        if not stand_in(self):
            return self.theirs.send_kvcache_slice(mooncake_session_id, *arguments, **keywords)
        collector = _Collector(mooncake_session_id)
        collector.copies = []
        failed = self.theirs.send_kvcache_slice(collector, *arguments, **keywords)
        return failed or self._transfer_copies(mooncake_session_id, collector.copies)

    def send_aux_tcp(self, req: Any, prefill_aux_index: int, dst_aux_ptrs: list[int]) -> Any:
        """SGLang can send these rows over ZeroMQ, to avoid a fault of Mooncake's. No grant would
        cover them there."""
        decoder, engine = req.mooncake_session_id, stand_in(self)
        if not (engine and isinstance(decoder, Granted)):
            return self.theirs.send_aux_tcp(req, prefill_aux_index, dst_aux_ptrs)
        lengths = self.kv_args.aux_item_lens[: len(dst_aux_ptrs)]
        strides = self.decode_kv_args_table[decoder].dst_aux_item_lens or lengths
        rows = list(zip(self.kv_args.aux_data_ptrs, lengths, dst_aux_ptrs, strides, strict=False))
        here = [base + length * prefill_aux_index for base, length, _, _ in rows]
        there = [base + stride * req.dst_aux_index for _, _, base, stride in rows]
        return engine.batch_transfer_sync_write(decoder, here, there, lengths)

    def _transfer_copies(self, mooncake_session_id: str, copies: list[Any]) -> Any:
        """SGLang's own would lose the grant, and make a Python number of every address."""
        if isinstance(mooncake_session_id, _Collector):
            mooncake_session_id.copies.extend(copies)
            return 0
        if not (engine := stand_in(self)):
            return self.theirs._transfer_copies(mooncake_session_id, copies)
        if not (copies := [copy for copy in copies if len(copy.ranges)]):
            return 0
        here, there = self.transport._registrations, self._peers[mooncake_session_id].remote.bases
        bases = [(here[copy.src][0], there[copy.dst]) for copy in copies]
        ranges = [copy.ranges for copy in copies]
        return engine._run(mooncake_session_id, WRITE, from_ranges, (bases, ranges))

"""The prefill side: each request is a transfer of its own, under the grant that came with it."""

import asyncio
from typing import Any

from pyxfer.compat._grants import Granted, Revoked, warn_unfenced
from pyxfer.compat._hooks import Overrides
from pyxfer.compat._vllm.marks import fencing_port, grant_of, stand_in


class Sender(Overrides):
    USES = """_send_blocks _sender_executor finished_sending_reqs need_send p_req_id remote_hostname
        remote_port req_blocks reqs_need_send sender_loop sent side_channel_port transfer_id"""

    async def register_worker_with_bootstrap(self) -> None:
        port = self.side_channel_port
        if stand_in(self):
            vars(self)["side_channel_port"] = fencing_port(port)
        try:
            await self.theirs.register_worker_with_bootstrap()
        finally:
            vars(self)["side_channel_port"] = port

    async def _build_transfer_params(
        self, ready_reqs: list[tuple[str, Any]], agent_meta: Any, *regions: Any
    ) -> Any:
        """vLLM would write all that this returns in one call. So granted ones go from here."""
        granted, plain = [], []
        for key, meta in ready_reqs:
            if (grant := grant_of(key)) and stand_in(self):
                granted.append((key, meta, grant))
                continue
            plain.append((key, meta))
            if stand_in(self) and any(agent_meta.req_blocks[key][1]):
                warn_unfenced("a decode server runs an older pyxfer, or lacks its plugin")
        *pieces, failed, why = await self.theirs._build_transfer_params(plain, agent_meta, *regions)
        errors = await asyncio.gather(
            *(_send(self, *request, agent_meta, regions) for request in granted),
            return_exceptions=True,  # all must end before vLLM frees the blocks of any
        )
        failed = [*failed, *(one[0] for one, error in zip(granted, errors, strict=True) if error)]
        reasons = dict.fromkeys(str(error) for error in (why, *errors) if error)
        return *pieces, failed, "; ".join(reasons) or None


async def _send(
    worker: Any, key: str, meta: Any, grant: str, decoder: Any, regions: tuple[Any, ...]
) -> str | None:
    """Return why it failed, if it did."""
    *pieces, failed, why = await worker.theirs._build_transfer_params(
        [(key, meta)], decoder, *regions
    )
    if failed:
        return why or "its blocks do not fit the decoder's"
    if not len(pieces[0]):
        return None
    peer = Granted(f"{decoder.remote_hostname}:{decoder.remote_port}", grant)
    try:
        error = await worker.sender_loop.run_in_executor(
            worker._sender_executor, worker._send_blocks, peer, *pieces
        )
    except Revoked as revoked:
        _count_as_sent(worker, meta)
        return str(revoked)
    return f"the write failed: {error}" if error else None


def _count_as_sent(worker: Any, meta: Any) -> None:
    """The decoder will not ask again. vLLM would keep the blocks of a failed write for 480 s."""
    meta.sent += 1
    if meta.sent == meta.need_send and worker.reqs_need_send.pop(meta.transfer_id, None):
        worker.finished_sending_reqs.add(meta.p_req_id)

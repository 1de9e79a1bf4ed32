"""The decoder's side: a grant goes out with the blocks, and is revoked before they are freed.

The scheduler frees a request's blocks only after every worker has reported it as received.
"""

import asyncio
import functools
from dataclasses import dataclass
from typing import Any

from pyxfer.compat._grants import Grant, warn_unfenced
from pyxfer.compat._hooks import Overrides
from pyxfer.compat._vllm.marks import add_grant, grant_of, is_fencing, stand_in


@dataclass
class _Pull:
    meta: Any  # vLLM's own record
    grant: Grant
    is_fenced: bool = True  # until a worker that ignores grants is told of the blocks
    is_aborted: bool = False


class Connector(Overrides):
    """vLLM does not tell its worker which requests have ended."""

    USES = "connector_worker"

    def get_finished(self, finished_req_ids: set[str]) -> Any:
        self.connector_worker.pyxfer_pulls.note_ended(finished_req_ids)
        return self.theirs.get_finished(finished_req_ids)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        self.connector_worker.pyxfer_pulls.note_ended(finished_req_ids)
        return self.theirs.get_transfer_results(finished_req_ids)


class Pulls:
    """The requests that wait for their blocks, by id. The worker's main thread adds and removes."""

    def __init__(self) -> None:
        self.waiting: dict[str, _Pull] = {}
        self.new: set[str] = set()  # in this step

    def note_ended(self, requests: set[str]) -> None:
        # An id that ends in the step that starts it belonged to an earlier request.
        for request in (requests & self.waiting.keys()) - self.new:
            self.waiting[request].is_aborted = True


class Receiver(Overrides):
    USES = "_handle_failed_recv finished_recving_reqs is_kv_producer receiver_loop"

    @functools.cached_property
    def pyxfer_pulls(self) -> Pulls:
        return Pulls()

    def start_load_kv(self, metadata: Any) -> None:
        pulls = self.pyxfer_pulls
        pulls.new = set()
        if (engine := stand_in(self)) and not self.is_kv_producer:
            for metas in metadata.reqs_to_recv.values():
                for request, meta in list(metas.items()):
                    if any(meta.local_block_ids):
                        pulls.waiting[request] = pull = _Pull(meta, Grant(engine._open.engine))
                        pulls.new.add(request)
                        metas[add_grant(request, pull.grant.id)] = metas.pop(request)
        self.theirs.start_load_kv(metadata)

    async def receive_kv_from_single_worker(
        self, worker_addr: str, pull_metas: dict[str, Any]
    ) -> None:
        if not is_fencing(worker_addr):
            for key, meta in pull_metas.items():
                if grant_of(key) and (pull := self.pyxfer_pulls.waiting.get(meta.d_req_id)):
                    pull.is_fenced = False
                    warn_unfenced("a prefill server runs an older pyxfer, or lacks its plugin")
        await self.theirs.receive_kv_from_single_worker(worker_addr, pull_metas)

    def get_finished(self) -> Any:
        waiting = self.pyxfer_pulls.waiting
        if over := [pull for pull in waiting.values() if _is_over(pull)]:
            asyncio.run_coroutine_threadsafe(_give_up(self, over), self.receiver_loop).result()
        sent, received = self.theirs.get_finished()
        for request in received or ():
            if pull := waiting.pop(request, None):
                pull.grant.revoke()
                _forget_blocks(pull)
        return sent, received


def _is_over(pull: _Pull) -> bool:
    return pull.is_fenced and bool(pull.is_aborted or pull.meta.failed or pull.grant.failure())


def _forget_blocks(pull: _Pull) -> None:
    """vLLM then only asks the prefill workers to free theirs, and reports nothing more."""
    pull.meta.local_block_ids = []


async def _give_up(worker: Any, pulls: list[_Pull]) -> None:
    """Stop waiting for the prefill workers. This runs on the thread that talks to them."""
    for pull in filter(_is_over, pulls):
        request = pull.meta.d_req_id
        if not (pull.is_aborted or pull.meta.failed):
            worker._handle_failed_recv({request: pull.meta}, [request], str(pull.grant.failure()))
        _forget_blocks(pull)
        pull.meta.failed = True  # so that vLLM logs no error when a refused write is reported
        worker.finished_recving_reqs.add(request)

"""The decoder's side: a grant goes out with the pages, and is revoked before they are freed."""

from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll

from pyxfer.compat._grants import Grant, warn_unfenced
from pyxfer.compat._hooks import Overrides
from pyxfer.compat._sglang.marks import FENCING_VERSION, add_grant, stand_in

_FENCES = "pyxfer_fences"  # a key in the information about a prefill rank


class Receiver(Overrides):
    USES = """_abort_generation _lifecycle_lock abort_notified bootstrap_infos bootstrap_room kv_mgr
        record_failure update_status"""

    _grant: Grant | None = None

    def _get_bootstrap_info_from_server(self, *rank: Any, **keywords: Any) -> Any:
        """Ask each time: SGLang's copy of the server's own information can outlive the server."""
        ask = self.theirs._get_bootstrap_info_from_server
        if (info := ask(*rank, **keywords)) is None or not stand_in(self.kv_mgr):
            return info
        if (server := ask(-1, -1, -1, -1)) is None:
            return None
        info[_FENCES] = FENCING_VERSION in (server.get("header_vers") or ())
        if not info[_FENCES]:
            warn_unfenced("a prefill server runs an older pyxfer, or lacks its plugin")
        return info

    def _send_bootstrap_message(
        self, *, bootstrap_info: dict[str, Any], message: list[bytes], operation: str
    ) -> Any:
        engine = stand_in(self.kv_mgr)
        if engine and operation == "send_metadata" and bootstrap_info.get(_FENCES):
            self._grant = self._grant or Grant(engine._open.engine)
            if self.abort_notified:  # the pages may count as free already
                self._grant.revoke()
            message = add_grant(message, self._grant.id)
        return self.theirs._send_bootstrap_message(
            bootstrap_info=bootstrap_info, message=message, operation=operation
        )

    def poll(self) -> Any:
        """A prefill rank does not report a write that was refused because the grant had ended."""
        with self._lifecycle_lock:
            if self._grant and (failure := self._grant.failure()):
                self._grant.revoke()
                self.kv_mgr.record_failure(self.bootstrap_room, str(failure))
                self.kv_mgr.update_status(self.bootstrap_room, KVPoll.Failed)
        return self.theirs.poll()

    def _send_abort_notification(self, *arguments: Any, **keywords: Any) -> None:
        """SGLang holds the pages until each rank confirms that it has stopped. A fence does too."""
        self.theirs._send_abort_notification(*arguments, **keywords)
        if self._grant:
            self._grant.revoke()
        if all(info.get(_FENCES) for info in self.bootstrap_infos):
            for rank in range(len(self.bootstrap_infos)):
                self.kv_mgr.note_abort_ack(self.bootstrap_room, rank, self._abort_generation)

    def clear(self) -> None:
        if self._grant:
            self._grant.revoke()
        self.theirs.clear()

"""`nixl_agent`'s calls for transfers.

A small transfer takes five microseconds, of which each line on its path is a measurable part.
"""

from collections.abc import Sequence
from operator import index
from time import monotonic
from typing import Any

import pyxfer
from pyxfer._submit import READ, WRITE
from pyxfer.compat.nixl import _errors as errors
from pyxfer.compat.nixl._handles import (
    DIRECTIONS,
    nixl_prepped_dlist_handle,
    nixl_xfer_handle,
    pick,
)
from pyxfer.compat.nixl._registry import Registry
from pyxfer.compat.nixl._remotes import Itself, Remote
from pyxfer.compat.nixl._types import nixlXferTelemetry


class Transfers:
    _registry: Registry | bool = False  # no handle's, until the engine is open
    _has_telemetry: bool

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        """Pair the pieces at these indices. Nothing moves until `transfer`."""
        remote = remote_xfer_side._remote
        if (
            len(local_indices) == 1 == len(remote_indices)
            and remote is not None
            and remote.registry is self._registry is local_xfer_side._registry
        ):
            # One piece is found here, as a call into C would double its time.
            try:
                here, there = index(local_indices[0]), index(remote_indices[0])
                first, end, key, origin, stride, length = local_xfer_side._run
                if not first <= here < end:
                    first, end, key, origin, stride, length = local_xfer_side._seek(here)
                first, end, far_key, far_origin, far_stride, far_length = remote_xfer_side._run
                if not first <= there < end:
                    _, _, far_key, far_origin, far_stride, far_length = remote_xfer_side._seek(
                        there
                    )
            except (LookupError, TypeError):
                length, far_length = 0, 1  # `_pick` names what is wrong
            if length == far_length:
                handle = nixl_xfer_handle()
                offset, far_offset = origin + here * stride, far_origin + there * far_stride
                handle._batch = key, offset, far_key, far_offset, length
                handle._origin = local_xfer_side._prepared, here, remote_xfer_side._prepared, there
                handle._remote, handle._direction = remote, DIRECTIONS[operation]
                handle._notification, handle._transfer = notif_msg, None
                return handle
        sides = local_xfer_side, local_indices, remote_xfer_side, remote_indices
        return self._pick(DIRECTIONS[operation], *sides, notif_msg)

    def _pick(
        self,
        direction: int,
        local: nixl_prepped_dlist_handle,
        local_indices: Any,
        peers: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notification: bytes | str,
    ) -> nixl_xfer_handle:
        here, there = (local._prepared, local_indices), (peers._prepared, remote_indices)
        remote = self._remote_of(local, peers)
        if peers._is_file and isinstance(remote, Itself):  # files are closed to peers, this one too
            here, there, direction = there, here, READ if direction == WRITE else WRITE
        handle = nixl_xfer_handle()
        handle._batch, handle._transfer = pick(*here, *there), None
        handle._remote, handle._direction, handle._notification = remote, direction, notification
        handle._is_on_file = local._is_file or peers._is_file
        return handle

    def _remote_of(
        self, local: nixl_prepped_dlist_handle, peers: nixl_prepped_dlist_handle
    ) -> Remote:
        remote = peers._remote
        if local._prepared is None or peers._prepared is None:
            raise errors.nixlInvalidParamError("a list has been released")
        if remote and remote.registry is None:
            raise errors.nixlNotFoundError(f"{remote.contact} has been removed")
        if remote is None or not remote.registry is self._registry is local._registry:
            raise errors.nixlInvalidParamError(
                'this agent must have prepared the local side for "", and the remote for a name'
            )
        if peers._is_file and not isinstance(remote, Itself):
            raise errors.nixlNotFoundError(f"the files of {remote.contact} are its own")
        return remote

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        """Post the handle, also again once it has ended. Returns "DONE" or "PROC"."""
        remote, transfer = handle._remote, handle._transfer
        if remote is None or remote.registry is not self._registry:
            raise handle._refuse()
        if transfer is not None and not transfer.done():
            raise errors.nixlRepostActiveError("the handle's transfer is still under way")
        if notif_msg:
            handle._notification = notif_msg
        began = monotonic() if self._has_telemetry else 0.0
        try:
            try:
                options = handle._options() if handle._notification else None
                transfer = remote.submitter.submit(handle._direction, handle._batch, options)
            except pyxfer.StaleError:
                transfer = handle._start(remote)
        except pyxfer.Error as error:
            handle._transfer = None
            raise errors.of_call(error) from None
        if began:
            handle._posted = began, monotonic()
        handle._transfer = transfer
        if not transfer._status:
            return "DONE"
        handle._polled, handle._spun, handle._repeats = monotonic(), 0.0, 0
        transfer._cancel_when_dropped()
        return "PROC"

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        """Returns "DONE" or "PROC". A failure raises, now and at each later call."""
        remote, transfer = handle._remote, handle._transfer
        if remote is None or remote.registry is not self._registry:
            raise handle._refuse()
        if transfer is None:
            raise errors.nixlNotPostedError("the handle has not been posted")
        return handle._poll(remote, transfer) if transfer._status else "DONE"

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        if not self._has_telemetry:
            raise errors.nixlNoTelemetryError("the agent was made without capture_telemetry")
        if (transfer := handle._transfer) is None:
            raise errors.nixlNotPostedError("the handle has not been posted, or is released")
        return handle._telemetry(transfer)

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        """On return nothing more is sent from the local memory, or written to it."""
        handle.release()

"""`TransferEngine`'s calls that move bytes."""

import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import pyxfer
from pyxfer._submit import READ, WRITE
from pyxfer.compat._config import log
from pyxfer.compat.mooncake import _batches, _types
from pyxfer.compat.mooncake._base import FAILURES, Base
from pyxfer.compat.mooncake._batches import MalformedError, Numbers, words
from pyxfer.compat.mooncake._session import SMALL, failed
from pyxfer.compat.mooncake._types import ScatterTransferTicket, TransferNotify, TransferOpcode


def _direction(opcode: TransferOpcode) -> int:
    if not isinstance(opcode, TransferOpcode):
        raise TypeError(f"opcode must be a TransferOpcode, not {type(opcode).__name__}")
    return WRITE if opcode is TransferOpcode.Write else READ


# Most calls come as a write and a read. Each factory below makes one for a direction. The hints are
# accepted and not used: pyxfer chooses by the memory and the peer.


def _one(direction: int) -> Callable[..., int]:
    def transfer_sync(
        self: "Transfers",
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Move one piece. 0 means that it can be read at the destination; else -1."""
        try:  # the path of small transfers: keep it short
            session = self._session or self._open
            piece = 0, buffer, 0, peer_buffer_address, length
            if length > SMALL or session.granting or type(target_hostname) is not str:
                session.run(target_hostname, direction, (piece, length))
            else:
                target = session.targets.get(target_hostname) or session.target(target_hostname)
                target.blocking.submit(direction, piece)
        except struct.error:
            raise TypeError("addresses and lengths must be from 0 to 2**64 - 1") from None
        except FAILURES as error:
            return failed(target_hostname, direction, error)
        return 0

    return transfer_sync


def _many(direction: int, convert: Any, *, wait: bool) -> Callable[..., int]:
    def batch_transfer(
        self: "Transfers",
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Move a batch. A `sync` call gives 0 or -1, and an `async` one a batch id or 0."""
        go = self._run if wait else self._start
        return go(target_hostname, direction, convert, (buffers, peer_buffer_addresses, lengths))

    return batch_transfer


def _pages(direction: int) -> Callable[..., int]:
    def batch_transfer_sync_pages(
        self: "Transfers",
        target_hostname: str,
        src_pages: Any,
        dst_pages: Any,
        fields: Any,
        max_batch_size: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Move a piece for each field and pair of pages. `src` is the local side, in reads too."""
        grid = src_pages, dst_pages, fields
        return self._run(target_hostname, direction, _batches.from_pages, grid)

    return batch_transfer_sync_pages


def _scatter(direction: int, *, wait: bool) -> Callable[..., ScatterTransferTicket]:
    def scatter_transfer(
        self: "Transfers",
        endpoint: str,
        local_base_addresses: Numbers,
        local_capacities: Numbers,
        remote_base_addresses: Numbers,
        remote_capacities: Numbers,
        local_offsets: Sequence[Numbers],
        remote_offsets: Sequence[Numbers],
        lengths: Sequence[Numbers],
    ) -> ScatterTransferTicket:
        """Move pieces of pairs of buffers."""
        local = local_base_addresses, local_capacities
        remote = remote_base_addresses, remote_capacities
        try:
            batch = _batches.from_scatter(*local, *remote, local_offsets, remote_offsets, lengths)
            transfer = self._open.start(endpoint, direction, batch)
        except FAILURES as error:
            failed(endpoint, direction, error)
            return ScatterTransferTicket(None)
        try:
            ticket = ScatterTransferTicket(transfer)
            if wait:
                ticket.drain(math.inf)
        except BaseException:
            transfer.cancel()  # after Ctrl-C, the caller has its buffers back
            raise
        return ticket

    return scatter_transfer


def _many_on_cuda(direction: int) -> Callable[..., None]:
    def batch_transfer_on_cuda(
        self: "Transfers",
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        """Move a batch after the stream's queued work, and block until it ends, or raise."""
        try:
            batch = _batches.from_lists(buffers, peer_buffer_addresses, lengths)
            self._open.run(target_hostname, direction, batch, stream=stream_ptr)
        except FAILURES as error:
            raise RuntimeError(f"the transfer with {target_hostname!r} failed: {error}") from error

    return batch_transfer_on_cuda


def _one_on_cuda(direction: int) -> Callable[..., None]:
    many = _many_on_cuda(direction)

    def transfer_on_cuda(
        self: "Transfers",
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> None:
        """Move one piece after the stream's queued work, and block until it ends, or raise."""
        many(self, target_hostname, [buffer], [peer_buffer_address], [length], stream_ptr)

    return transfer_on_cuda


class Transfers(Base):
    def __init__(self) -> None:
        super().__init__()
        self._batches: dict[int, pyxfer.Transfer] = {}
        self._ids = itertools.count(1)

    def _run(
        self, target: str, direction: int, convert: Any, columns: Any, notify: bytes | None = None
    ) -> int:
        try:
            self._open.run(target, direction, convert(*columns), notify)
        except FAILURES as error:
            return failed(target, direction, error)
        return 0

    def _start(self, target: str, direction: int, convert: Any, columns: Any) -> int:
        batch_id = next(self._ids)
        try:
            self._batches[batch_id] = self._open.start(target, direction, convert(*columns))
        except FAILURES as error:
            failed(target, direction, error)
            return 0
        return batch_id

    transfer_sync_write, transfer_sync_read = _one(WRITE), _one(READ)
    batch_transfer_sync_write = _many(WRITE, _batches.from_lists, wait=True)
    batch_transfer_sync_read = _many(READ, _batches.from_lists, wait=True)
    batch_transfer_async_write = _many(WRITE, _batches.from_lists, wait=False)
    batch_transfer_async_read = _many(READ, _batches.from_lists, wait=False)
    batch_transfer_sync_write_arrays = _many(WRITE, _batches.from_arrays, wait=True)
    batch_transfer_sync_read_arrays = _many(READ, _batches.from_arrays, wait=True)
    batch_transfer_async_write_arrays = _many(WRITE, _batches.from_arrays, wait=False)
    batch_transfer_async_read_arrays = _many(READ, _batches.from_arrays, wait=False)
    batch_transfer_sync_write_pages = _pages(WRITE)
    batch_transfer_sync_read_pages = _pages(READ)
    submit_scatter_write = _scatter(WRITE, wait=False)
    submit_scatter_read = _scatter(READ, wait=False)
    scatter_transfer_sync_write_with_ticket = _scatter(WRITE, wait=True)
    scatter_transfer_sync_read_with_ticket = _scatter(READ, wait=True)
    transfer_write_on_cuda, transfer_read_on_cuda = _one_on_cuda(WRITE), _one_on_cuda(READ)
    batch_transfer_write_on_cuda = _many_on_cuda(WRITE)
    batch_transfer_read_on_cuda = _many_on_cuda(READ)

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        piece = [buffer], [peer_buffer_address], [length]
        return self.batch_transfer_sync(target_hostname, *piece, opcode, notify)

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        opcode: TransferOpcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Move a batch. The peer gets `notify` only once every byte has arrived."""
        direction, columns = _direction(opcode), (buffers, peer_buffer_addresses, lengths)
        if notify is not None and not len(buffers):
            reason = "a notification needs a batch; the native Peer.notify sends one alone"
            return failed(target_hostname, direction, MalformedError(reason))
        packed = None if notify is None else _types.pack(notify)
        return self._run(target_hostname, direction, _batches.from_lists, columns, notify=packed)

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        piece = [buffer], [peer_buffer_address], [length]
        return self._start(target_hostname, WRITE, _batches.from_lists, piece)

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        opcode: TransferOpcode,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        columns = buffers, peer_buffer_addresses, lengths
        return self._start(target_hostname, _direction(opcode), _batches.from_lists, columns)

    def _status(self, batch_id: int, timeout: float | None) -> int:
        try:
            if (transfer := self._batches.get(batch_id)) is None:
                raise pyxfer.NotFoundError("it is unknown, or its end was reported before")
            status = int(transfer.wait(timeout))
        except pyxfer.Error as error:
            log.error("batch %s failed: %s", batch_id, error)
            status = -2 if isinstance(error, pyxfer.TimedOutError) else -1
        if status:
            self._batches.pop(batch_id, None)
        return status

    def transfer_check_status(self, batch_id: int, /) -> int:
        """Return 1 if the whole batch is done, 0 if pending, -1 if failed, -2 if timed out."""
        return self._status(batch_id, 0)

    def batch_transfer_check_status(self, batch_ids: Numbers, /) -> list[int]:
        """Return what `transfer_check_status` does for each, without waiting."""
        ids = list(words(batch_ids))
        statuses = {one: self._status(one, 0) for one in dict.fromkeys(ids)}
        return [statuses[one] for one in ids]

    def get_batch_transfer_status(self, batch_ids: Numbers, /) -> int:
        """Wait until every one has ended. Return 0 if all succeeded, or else -1."""
        statuses = {self._status(one, None) for one in dict.fromkeys(words(batch_ids))}
        return 0 if statuses <= {1} else -1

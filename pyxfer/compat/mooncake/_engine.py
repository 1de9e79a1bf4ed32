"""`TransferEngine`: Mooncake's calls and return codes."""

import ctypes
import functools
import itertools
import json
import math
import mmap
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec

import pyxfer
from pyxfer._native import ffi, lib
from pyxfer.compat import _config
from pyxfer.compat._config import log
from pyxfer.compat.mooncake import _batches, _types
from pyxfer.compat.mooncake._batches import MalformedError, Numbers, words
from pyxfer.compat.mooncake._session import Session, failed, nic_matrix
from pyxfer.compat.mooncake._types import ScatterTransferTicket, TransferNotify, TransferOpcode

_P = ParamSpec("_P")
_Opcode = TransferOpcode  # inside the class, that name is an attribute
_READ, _WRITE = lib.PYXFER_READ, lib.PYXFER_WRITE
_FAILURES = (pyxfer.Error, MalformedError)

_REGISTRATION_CODES = {
    pyxfer.LimitError: -2,
    pyxfer.NotFoundError: -3,
    pyxfer.StillMappedError: -4,
    pyxfer.OverlapError: -7,
    pyxfer.DeviceError: -202,
    pyxfer.NoMemoryError: -302,
}
_PROBE_CODES = {
    pyxfer.RefusedError: -102,
    pyxfer.PeerLostError: -102,
    pyxfer.TimedOutError: -102,
    pyxfer.UnauthenticatedError: -104,
    pyxfer.NotFoundError: -200,
    pyxfer.NoPathError: -201,
}


def _coded(
    default: int, codes: dict[Any, int] | None = None
) -> Callable[[Callable[_P, int]], Callable[_P, int]]:
    """Make a method log a failure, and return its code in `codes`, or else `default`."""

    def decorate(method: Callable[_P, int]) -> Callable[_P, int]:
        @functools.wraps(method)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> int:
            try:
                return method(*args, **kwargs)
            except _FAILURES as error:
                code = (codes or {}).get(type(error), default)
                log.error("%s gives %d: %s", method.__name__, code, error)
                return code

        return call

    return decorate


def _direction(opcode: TransferOpcode) -> int:
    if not isinstance(opcode, TransferOpcode):
        raise TypeError(f"opcode must be a TransferOpcode, not {type(opcode).__name__}")
    return int(_WRITE if opcode is TransferOpcode.Write else _READ)


# Most calls come as a write and a read. Each factory below makes one for a direction. The hints are
# accepted and not used: pyxfer chooses by the memory and the peer.


def _one(direction: int) -> Callable[..., int]:
    def transfer_sync(
        self: "TransferEngine",
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Move one piece. 0 means that it can be read at the destination; else -1."""
        if session := self._session:
            return session.move(target_hostname, direction, buffer, peer_buffer_address, length)
        return self._run(target_hostname, direction, _batches.from_lists, [], [], [])

    return transfer_sync


def _many(direction: int, convert: Any, *, wait: bool) -> Callable[..., int]:
    def batch_transfer(
        self: "TransferEngine",
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        """Move a batch. A `sync` call gives 0 or -1, and an `async` one a batch id or 0."""
        go = self._run if wait else self._start
        return go(target_hostname, direction, convert, buffers, peer_buffer_addresses, lengths)

    return batch_transfer


def _pages(direction: int) -> Callable[..., int]:
    def batch_transfer_sync_pages(
        self: "TransferEngine",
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
        return self._run(target_hostname, direction, _batches.from_pages, *grid)

    return batch_transfer_sync_pages


def _scatter(direction: int, *, wait: bool) -> Callable[..., ScatterTransferTicket]:
    def scatter_transfer(
        self: "TransferEngine",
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
        except _FAILURES as error:
            failed(endpoint, direction, error)
            return ScatterTransferTicket(None)
        ticket = ScatterTransferTicket(transfer)
        if wait:
            try:
                ticket.drain(math.inf)
            finally:
                transfer.cancel()  # after Ctrl-C, the caller has its buffers back
        return ticket

    return scatter_transfer


def _many_on_cuda(direction: int) -> Callable[..., None]:
    def batch_transfer_on_cuda(
        self: "TransferEngine",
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
        except _FAILURES as error:
            raise RuntimeError(f"the transfer with {target_hostname!r} failed: {error}") from error

    return batch_transfer_on_cuda


def _one_on_cuda(direction: int) -> Callable[..., None]:
    many = _many_on_cuda(direction)

    def transfer_on_cuda(
        self: "TransferEngine",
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


class TransferEngine:
    """Mooncake's transfer engine, on pyxfer. Thread-safe; dropping it closes it."""

    TransferOpcode = _Opcode

    def __init__(self) -> None:
        self._session: Session | None = None
        self._lock = threading.RLock()  # for registration; no transfer takes it
        self._regions: dict[int, pyxfer.Region] = {}
        self._managed: dict[int, mmap.mmap] = {}
        self._batches: dict[int, pyxfer.Transfer] = {}
        self._ids = itertools.count(1)

    @property
    def _open(self) -> Session:
        if session := self._session:
            return session
        raise pyxfer.ClosedError("the engine is not initialized")

    # Start-up

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str | None, /
    ) -> int:
        """Start to listen on `local_hostname`. A second call restarts with the same regions."""
        return self.initialize_ext(local_hostname, metadata_server, protocol, device_name, "")

    def initialize_ext(
        self,
        local_hostname: str,
        metadata_server: str,
        protocol: str,
        device_name: str | None,
        metadata_type: str,
        /,
    ) -> int:
        """As `initialize`; `metadata_type` is the scheme of a `metadata_server` that has none."""
        metadata = _config.with_scheme(metadata_server, metadata_type)
        with self._lock:
            if old := self._session:
                self._session = None
                old.engine.close()
            try:
                self._session = Session(local_hostname, metadata, protocol, device_name)
                for address, region in self._regions.items():
                    self._regions[address] = self._register(address, region.nbytes, region.access)
            except (pyxfer.Error, ValueError, OSError, ModuleNotFoundError) as error:
                log.error("initialize(%r) gives -1: %s", local_hostname, _config.blame(error))
                self._session = None
                return -1
        return 0

    @_coded(-1)
    def get_rpc_port(self) -> int:
        return int(self._open.engine.address.rpartition(":")[2])

    def get_local_topology(self, device_name: str | None = None) -> str:
        """Return JSON with the preferred and the fallback NICs of each memory location."""
        return json.dumps(nic_matrix(_config.settings("rdma", device_name)))

    # Memory

    def _register(self, address: int, length: int, access: Any) -> pyxfer.Region:
        owner = self._managed.get(address)  # the engine keeps it mapped for as long as it runs
        return self._open.engine.register_address(address, length, access=access, owner=owner)

    def _register_all(self, addresses: Numbers, lengths: Numbers, access: str) -> int:
        if len(addresses) != len(lengths):
            raise MalformedError(f"there are {len(addresses)} addresses and {len(lengths)} lengths")
        ranges = zip(words(addresses).tolist(), words(lengths).tolist(), strict=True)
        added: dict[int, pyxfer.Region] = {}
        with self._lock:
            try:
                for address, length in ranges:
                    added[address] = self._register(address, length, access)
            except BaseException:
                for region in added.values():
                    region.unregister()
                raise
            self._regions |= added
        return 0

    def _unregister_all(self, addresses: Numbers) -> int:
        starts = dict.fromkeys(words(addresses).tolist())
        still_mapped = None
        with self._lock:
            for address in starts:
                if address not in self._regions:
                    raise pyxfer.NotFoundError(f"no registered region starts at {address:#x}")
            for address in starts:
                try:
                    self._regions.pop(address).unregister()
                except pyxfer.StillMappedError as error:  # it is unregistered all the same
                    still_mapped = error
        if still_mapped:
            raise still_mapped
        return 0

    @_coded(-1, _REGISTRATION_CODES)
    def register_memory(
        self, buffer_addr: int, capacity: int, location: str = "*", remote_accessible: bool = True
    ) -> int:
        """Register host or GPU memory. The pointer tells which, so `location` is not used."""
        access = "read-write" if remote_accessible else "local"
        return self._register_all([buffer_addr], [capacity], access)

    @_coded(-1, _REGISTRATION_CODES)
    def batch_register_memory(
        self, buffer_addresses: Numbers, capacities: Numbers, location: str = "*"
    ) -> int:
        """Register all of these ranges, or none."""
        return self._register_all(buffer_addresses, capacities, "read-write")

    @_coded(-1, _REGISTRATION_CODES)
    def unregister_memory(self, buffer_addr: int, /) -> int:
        """Withdraw a region. On return no byte lands in it."""
        return self._unregister_all([buffer_addr])

    @_coded(-1, _REGISTRATION_CODES)
    def batch_unregister_memory(self, buffer_addresses: Numbers, /) -> int:
        """Withdraw all of these regions, or, if one is unknown, none."""
        return self._unregister_all(buffer_addresses)

    @_coded(0)
    def allocate_managed_buffer(self, length: int, /) -> int:
        """Return the address of new, registered host memory, or 0."""
        try:
            memory = mmap.mmap(-1, max(words([length])[0], 1), mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise pyxfer.NoMemoryError(f"cannot allocate {length} bytes: {error}") from None
        address = int(ffi.cast("uintptr_t", ffi.from_buffer(memory)))
        self._managed[address] = memory
        try:
            self._register_all([address], [len(memory)], "read-write")
        except BaseException:
            del self._managed[address]
            raise
        return address

    @_coded(0)
    def free_managed_buffer(self, address: int, length: int, /) -> int:
        if self._managed.pop(address, None) is None:
            raise pyxfer.NotFoundError(f"no managed buffer starts at {address:#x}")
        return self._unregister_all([address])

    @_coded(-1)
    def write_bytes_to_buffer(self, address: int, data: bytes | str, length: int, /) -> int:
        """Copy to host memory of this process."""
        data = _types.as_bytes(data)
        address, length = words([address, length]).tolist()
        if length > len(data) or (length and not address):
            raise MalformedError(f"cannot copy {length} of {len(data)} bytes to {address:#x}")
        ctypes.memmove(address, data, length)
        return 0

    def read_bytes_from_buffer(self, address: int, length: int, /) -> bytes:
        """Copy from host memory of this process."""
        address, length = words([address, length]).tolist()
        return bytes(ffi.unpack(ffi.cast("char *", address), length)) if length else b""

    # Transfers

    def _run(
        self, target: str, direction: int, convert: Any, *columns: Any, notify: bytes | None = None
    ) -> int:
        try:
            self._open.run(target, direction, convert(*columns), notify)
        except _FAILURES as error:
            return failed(target, direction, error)
        return 0

    def _start(self, target: str, direction: int, convert: Any, *columns: Any) -> int:
        try:
            transfer = self._open.start(target, direction, convert(*columns))
        except _FAILURES as error:
            failed(target, direction, error)
            return 0
        self._batches[batch_id := next(self._ids)] = transfer
        return batch_id

    transfer_sync_write, transfer_sync_read = _one(_WRITE), _one(_READ)
    batch_transfer_sync_write = _many(_WRITE, _batches.from_lists, wait=True)
    batch_transfer_sync_read = _many(_READ, _batches.from_lists, wait=True)
    batch_transfer_async_write = _many(_WRITE, _batches.from_lists, wait=False)
    batch_transfer_async_read = _many(_READ, _batches.from_lists, wait=False)
    batch_transfer_sync_write_arrays = _many(_WRITE, _batches.from_arrays, wait=True)
    batch_transfer_sync_read_arrays = _many(_READ, _batches.from_arrays, wait=True)
    batch_transfer_async_write_arrays = _many(_WRITE, _batches.from_arrays, wait=False)
    batch_transfer_async_read_arrays = _many(_READ, _batches.from_arrays, wait=False)
    batch_transfer_sync_write_pages = _pages(_WRITE)
    batch_transfer_sync_read_pages = _pages(_READ)
    submit_scatter_write = _scatter(_WRITE, wait=False)
    submit_scatter_read = _scatter(_READ, wait=False)
    scatter_transfer_sync_write_with_ticket = _scatter(_WRITE, wait=True)
    scatter_transfer_sync_read_with_ticket = _scatter(_READ, wait=True)
    transfer_write_on_cuda, transfer_read_on_cuda = _one_on_cuda(_WRITE), _one_on_cuda(_READ)
    batch_transfer_write_on_cuda = _many_on_cuda(_WRITE)
    batch_transfer_read_on_cuda = _many_on_cuda(_READ)

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: _Opcode,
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
        opcode: _Opcode,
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
        return self._run(target_hostname, direction, _batches.from_lists, *columns, notify=packed)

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
        return self._start(target_hostname, _WRITE, _batches.from_lists, *piece)

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Numbers,
        peer_buffer_addresses: Numbers,
        lengths: Numbers,
        opcode: _Opcode,
        transport_hint: str = "",
        nic_hint: str = "",
    ) -> int:
        columns = buffers, peer_buffer_addresses, lengths
        return self._start(target_hostname, _direction(opcode), _batches.from_lists, *columns)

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

    def get_batch_transfer_status(self, batch_ids: Numbers, /) -> int:
        """Wait until every one has ended. Return 0 if all succeeded, or else -1."""
        statuses = {self._status(one, None) for one in dict.fromkeys(words(batch_ids).tolist())}
        return 0 if statuses <= {1} else -1

    # Peers

    def get_notifies(self) -> list[TransferNotify]:
        """Return the notifications that have come, oldest first, without waiting."""
        found, session = [], self._session
        while session and (notification := session.engine.next_notification(0)):
            found.append(_types.unpack(*notification))
        return found

    @_coded(-1, _PROBE_CODES)
    def send_probe(self, peer_server_name: str) -> int:
        """Return 0 if the peer answers."""
        self._open.peer(peer_server_name).ping(timeout=self._open.connect_timeout).wait()
        return 0

    @_coded(0)
    def get_first_buffer_address(self, segment_name: str, /) -> int:
        """Return the start of the oldest region that the peer offers, or 0."""
        regions = self._open.peer(segment_name).regions(timeout=self._open.connect_timeout)
        if not regions:
            raise pyxfer.NotFoundError(f"{segment_name!r} has registered no memory")
        return min(regions, key=lambda region: region._key).address

    def warmup_efa_segment(self, segment_name: str) -> int:
        return 0

    def get_engine(self) -> NoReturn:
        raise NotImplementedError(
            "pyxfer has no Mooncake engine object to share. Let Mooncake's store open its own: "
            "in SGLang set SGLANG_HICACHE_MOONCAKE_REUSE_TE=0, and in vLLM set "
            "reuse_pd_transfer_engine to false"
        )

    get_engine_ptr = get_engine

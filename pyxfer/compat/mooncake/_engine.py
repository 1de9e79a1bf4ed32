"""`TransferEngine`: its start, and its calls about peers."""

import functools
import json
from typing import NoReturn

import pyxfer
from pyxfer.compat import _config
from pyxfer.compat._config import log
from pyxfer.compat.mooncake import _sleep, _types
from pyxfer.compat.mooncake._base import coded
from pyxfer.compat.mooncake._regions import Regions
from pyxfer.compat.mooncake._session import Session, nic_matrix
from pyxfer.compat.mooncake._transfers import Transfers
from pyxfer.compat.mooncake._types import TransferNotify

_PROBE_CODES = {
    pyxfer.RefusedError: -102,
    pyxfer.PeerLostError: -102,
    pyxfer.TimedOutError: -102,
    pyxfer.UnauthenticatedError: -104,
    pyxfer.NotFoundError: -200,
    pyxfer.NoPathError: -201,
}


class TransferEngine(Regions, Transfers):
    """Mooncake's transfer engine, on pyxfer. Thread-safe; dropping it closes it."""

    TransferOpcode = _types.TransferOpcode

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
                _sleep.guard_local_memory(self)
                for address, region in self._regions.items():
                    if region not in self._asleep:
                        fresh = self._register(address, region.nbytes, region.access)
                        self._regions[address] = fresh
            except (pyxfer.Error, ValueError, OSError, ModuleNotFoundError) as error:
                log.error("initialize(%r) gives -1: %s", local_hostname, _config.blame(error))
                self._session = None
                return -1
        return 0

    @coded(-1)
    def get_rpc_port(self) -> int:
        return int(self._open.engine.address.rpartition(":")[2])

    def get_local_topology(self, device_name: str | None = None) -> str:
        """Return JSON with the preferred and the fallback NICs of each memory location."""
        return json.dumps(nic_matrix(_config.settings("rdma", device_name)))

    def get_notifies(self) -> list[TransferNotify]:
        """Return the notifications that have come, oldest first, without waiting."""
        if not (session := self._session):
            return []
        inbox, taken = session.engine._core.inbox, list[pyxfer.Notification]()
        try:
            taken.extend(iter(functools.partial(inbox.take, 0), None))  # no gap for Ctrl-C
            return [_types.unpack(sender, data) for sender, data in taken]
        except BaseException:
            inbox.put_back(taken)
            raise

    @coded(-1, _PROBE_CODES)
    def send_probe(self, peer_server_name: str) -> int:
        """Return 0 if the peer answers."""
        self._open.peer(peer_server_name).ping(timeout=self._open.connect_timeout).wait()
        return 0

    @coded(0)
    def get_first_buffer_address(self, segment_name: str, /) -> int:
        """Return the start of the oldest region that the peer has opened to us, or 0."""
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

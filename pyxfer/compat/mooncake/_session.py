"""An open engine, its peers by session id, and transfers between absolute addresses."""

import os
import random
import socket
import struct
from typing import Any

import pyxfer
from pyxfer import _native
from pyxfer._frame import HANDLE, Frame, PieceFrame, pack_piece
from pyxfer._native import PENDING, SLICE, ffi, lib
from pyxfer.compat import _config
from pyxfer.compat._config import log, number, variable
from pyxfer.compat.mooncake._batches import Batch

_submit_grid = lib.pyxfer_submit_grid

_SMALL = 1 << 24  # up to here, the nanosecond that each byte adds to the deadline is not worth it
_SWEEP_AT = 64  # peers
_PORT_TRIES = 500


class Session:
    def __init__(self, host: str, metadata: str, protocol: str, devices: str | None) -> None:
        self._named = not _config.is_peer_to_peer(metadata)
        self._default_port = number("MC_HANDSHAKE_PORT", 12001)
        self.connect_timeout = max(number("MC_HANDSHAKE_CONNECT_TIMEOUT", 5), 1)
        self.engine = _open(host, metadata, protocol, devices)
        self.engine._directory.names_only = True  # with a store, host:port is only a label
        report = self.engine.stats()
        _explain_protocol(protocol, report)
        self._timeout = next(s["value"] for s in report["settings"] if s["name"] == "timeout")
        self._peers: dict[str, pyxfer.Peer] = {}
        self._sweep_at = _SWEEP_AT
        self._spare_frames: list[PieceFrame] = []  # one for each thread that ever overlapped

    def peer(self, target: str) -> pyxfer.Peer:
        """Return the peer, without waiting for a connection, so that a frozen one holds no lock."""
        peer = self._peers.get(target)
        if peer is None:
            if not isinstance(target, str):
                raise TypeError(f"a peer's name must be a str, not {type(target).__name__}")
            if len(self._peers) >= self._sweep_at:
                self._sweep()
            name = target
            if not self._named:
                host, port = _config.split_address(target, needs_port=True)
                name = _config.join_address(host, self._default_port if port is None else port)
            peer = self.engine.connect(name, timeout=self.connect_timeout, wait=False)
            return self._peers.setdefault(target, peer)
        if peer._refresh:
            peer._refresh(peer, None)
        return peer

    def _sweep(self) -> None:
        """Forget the peers that are gone. A transfer under way keeps its own alive."""
        for target, peer in self._peers.copy().items():
            if not peer.connected:
                self._peers.pop(target, None)
        self._sweep_at = max(2 * len(self._peers), _SWEEP_AT)

    def move(self, target: str, direction: int, local: int, remote: int, length: int) -> int:
        """Move one piece and return 0 or -1. This is the path of small transfers: keep it short."""
        try:
            frame = self._spare_frames.pop()
        except IndexError:
            frame = PieceFrame(lib.PYXFER_ALLOW_UNREGISTERED, self._timeout, SLICE)
        words, options = frame.words, frame.options
        try:
            peer = self._peers.get(target)
            if peer is None or self._named:
                peer = self.peer(target)
            pack_piece(words, 0, 0, local, 0, remote, length)
            if length > _SMALL:
                options = (_longer := self._new_frame(length, SLICE)).options
            status = _submit_grid(peer._handle, direction, frame.grid, options, frame.out)
            if status or words[HANDLE]:
                _finish(status, frame.out[0])
            return 0
        except struct.error:
            raise TypeError("addresses and lengths must be from 0 to 2**64 - 1") from None
        except pyxfer.Error as error:
            return failed(target, direction, error)
        finally:
            if words[HANDLE]:
                lib.pyxfer_transfer_free(frame.out[0])  # after Ctrl-C this cancels
            else:
                self._spare_frames.append(frame)

    def run(
        self,
        target: str,
        direction: int,
        batch: Batch,
        notification: bytes | None = None,
        stream: int | None = None,
    ) -> None:
        """Move a batch, or raise. As a rule that is one C call, as each must retake the GIL."""
        peer, frame = self.peer(target), self._new_frame(batch.nbytes, SLICE)
        options, out = frame.options, frame.out
        if notification is not None:
            options.notification = _kept = ffi.from_buffer(notification)
            options.notification_length = len(notification)
        if stream is not None:
            options.flags |= lib.PYXFER_AFTER_STREAM
            options.after = _native.unsigned(stream, "stream_ptr")
        try:
            _finish(batch.submit(peer._handle, direction, batch.description, options, out), out[0])
        finally:
            if out[0]:
                lib.pyxfer_transfer_free(out[0])

    def start(self, target: str, direction: int, batch: Batch) -> pyxfer.Transfer:
        peer, frame = self.peer(target), self._new_frame(batch.nbytes, 0)
        if not peer.connected:
            # Mooncake refuses a submission to a closed port. A silent peer is left to the deadline.
            probe = peer.ping()
            try:
                probe.wait(SLICE)
            finally:
                probe.cancel()
        _native.check(
            batch.submit(peer._handle, direction, batch.description, frame.options, frame.out)
        )
        return pyxfer.Transfer(frame.out[0], self.engine, peer._handle)

    def _new_frame(self, nbytes: int, wait: float) -> Frame:
        return Frame(lib.PYXFER_ALLOW_UNREGISTERED, min(self._timeout + nbytes * 1e-9, 1e9), wait)


def _finish(status: int, transfer: Any) -> None:
    """Raise if a submission failed. If it gave a handle, wait for that, in slices for Ctrl-C."""
    if transfer:
        while (status := lib.pyxfer_wait(transfer, SLICE)) == PENDING:
            pass
    _native.check(status)


def failed(target: str, direction: int, error: Exception) -> int:
    verb = "write to" if direction == lib.PYXFER_WRITE else "read from"
    log.error("a %s %r failed: %s", verb, target, error)
    return -1


def nic_matrix(settings: dict[str, Any]) -> dict[str, list[list[str]]]:
    places = _native.survey(**settings).get("rdma", {}).get("locations", [])
    matrix = {place["name"]: [place["preferred"], place["fallback"]] for place in places}
    return matrix or {"cpu:0": [[], []]}


def _open(name: str, metadata: str, protocol: str, devices: str | None) -> pyxfer.Engine:
    if protocol.strip().lower() == "xgmi":
        raise pyxfer.InvalidError("pyxfer has no `xgmi` protocol: use `rdma` or `tcp`")
    _config.name_ignored_variables()
    settings = _config.settings(protocol, devices)
    transports = settings.get("transports") or variable("PYXFER_TRANSPORTS")
    if "devices" in settings and not transports and not any(map(any, nic_matrix({}).values())):
        del settings["devices"]  # a name can be mistyped only where there are NICs to choose from
    host, port = _config.split_address(name)
    ports = _config.port_range()
    named = not _config.is_peer_to_peer(metadata)
    settings["metadata"] = metadata if named else "P2PHANDSHAKE"
    if named:
        settings["name"] = name.strip()
        if port and "MC_LEGACY_RPC_PORT_BINDING" in os.environ:
            ports = range(port, port + 1)
    if variable("PYXFER_LISTEN"):
        return pyxfer.Engine(**settings)
    if named:
        host = variable("MC_TCP_BIND_ADDRESS") or _host_in_name(host)
    choices = random.SystemRandom().sample(ports, min(len(ports), _PORT_TRIES)) if ports else [0]
    while True:
        try:
            listen = _config.join_address(host or "127.0.0.1", choices.pop())
            return pyxfer.Engine(listen=listen, **settings)
        except pyxfer.SystemCallError:
            if not choices:
                raise


def _host_in_name(host: str) -> str:
    """With a store a name is only a label, though as a rule it starts with the host."""
    try:
        socket.getaddrinfo(host, None)
    except (OSError, ValueError):
        log.warning(
            "%r is no host, so this engine listens on loopback: for peers on other hosts, set "
            "MC_TCP_BIND_ADDRESS",
            host,
        )
        return ""
    return host


def _explain_protocol(protocol: str, report: dict[str, Any]) -> None:
    protocol = protocol.strip().lower()
    if protocol not in ("", "rdma", "tcp"):
        log.warning("pyxfer has no protocol %r, so it takes the best transport it has", protocol)
    elif protocol == "rdma" and not (variable("PYXFER_TRANSPORTS") or "MC_FORCE_TCP" in os.environ):
        rdma = {entry["name"]: entry for entry in report["transports"]}.get("rdma", {})
        if not rdma.get("available"):
            log.warning(
                "the protocol is `rdma`, but this host has none (%s): other hosts are reached "
                "over TCP; `pyxfer doctor` says more",
                rdma.get("reason"),
            )

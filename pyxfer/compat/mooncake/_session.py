"""An open engine, its peers by session id, and transfers between absolute addresses."""

import os
from typing import Any

import pyxfer
from pyxfer import _native
from pyxfer._native import SIGNAL_INTERVAL, lib
from pyxfer._options import Options
from pyxfer._submit import EMPTY, WRITE, Submitter
from pyxfer.compat import _config, _listening
from pyxfer.compat._config import log, number, variable
from pyxfer.compat._grants import Granted, Revoked
from pyxfer.compat.mooncake._batches import SizedBatch

SMALL = 1 << 24  # up to here, the nanosecond that each byte adds to the deadline is not worth it
_SWEEP_AT = 64  # peers


class Target:
    """A peer, with a submitter for each of Mooncake's two kinds of call."""

    __slots__ = ("asynchronous", "blocking", "peer")

    def __init__(self, peer: pyxfer.Peer, flags: int) -> None:
        engine, connection = peer._engine, peer._connection
        self.peer = peer
        self.blocking = Submitter(engine, connection, flags, blocks=True)
        self.asynchronous = Submitter(engine, connection, flags)


class Session:
    def __init__(self, host: str, metadata: str, protocol: str, devices: str | None) -> None:
        self._named = not _config.is_peer_to_peer(metadata)
        self._default_port = _listening.default_port()
        self.connect_timeout = max(number("MC_HANDSHAKE_CONNECT_TIMEOUT", 5), 1)
        self.engine = _open(host, metadata, protocol, devices)
        self.engine._directory.names_only = True  # with a store, host:port is only a label
        report = self.engine.stats()
        _explain_protocol(protocol, report)
        self._timeout = next(s["value"] for s in report["settings"] if s["name"] == "timeout")
        self.targets: dict[str, Target] = {}
        # These peers free pages as soon as they have revoked, so every write must have a grant.
        self.granting: set[str] = set()
        self._sweep_at = _SWEEP_AT
        self._flags: int = lib.PYXFER_ALLOW_UNREGISTERED

    def target(self, session_id: str) -> Target:
        """This waits for no connection, so a frozen peer holds no lock."""
        if target := self.targets.get(session_id):
            return target
        if not isinstance(session_id, str):
            raise TypeError(f"a peer's name must be a str, not {type(session_id).__name__}")
        if len(self.targets) >= self._sweep_at:
            self._sweep()
        name = session_id
        if not self._named:
            host, port = _config.split_address(session_id, needs_port=True)
            name = _config.join_address(host, self._default_port if port is None else port)
        peer = self.engine.connect(name, timeout=self.connect_timeout, wait=False)
        return self.targets.setdefault(str(session_id), Target(peer, self._flags))

    def allow_unregistered(self, allowed: bool) -> None:
        """Say whether transfers may use local memory that is in no region, as Mooncake's may."""
        flags = lib.PYXFER_ALLOW_UNREGISTERED if allowed else 0
        if flags != self._flags:
            self._flags = flags
            for session_id, target in self.targets.copy().items():
                self.targets[session_id] = Target(target.peer, flags)

    def peer(self, session_id: str) -> pyxfer.Peer:
        return self.target(session_id).peer

    def _sweep(self) -> None:
        """Forget the peers that are gone. A transfer under way keeps its own alive."""
        for session_id, target in self.targets.copy().items():
            if not target.peer.connected:
                self.targets.pop(session_id, None)
        self._sweep_at = max(2 * len(self.targets), _SWEEP_AT)

    def options(self, session_id: str, direction: int, nbytes: int) -> Options:
        options: Options = {}
        if nbytes > SMALL:
            options["timeout"] = min(self._timeout + nbytes * 1e-9, 1e9)
        if isinstance(session_id, Granted):
            options["request"] = session_id.grant
        elif direction == WRITE and session_id in self.granting:
            raise pyxfer.DeniedError("the peer fences its requests, and this write has no grant")
        return options

    def run(
        self,
        session_id: str,
        direction: int,
        sized: SizedBatch,
        notification: bytes | None = None,
        stream: int | None = None,
    ) -> None:
        """Move a batch, or raise."""
        batch, nbytes = sized
        options = self.options(session_id, direction, nbytes)
        if notification is not None:
            options["notify"] = notification
        if stream is not None:
            options["after"] = _native.unsigned(stream, "stream_ptr")
        try:
            self.target(session_id).blocking.submit(direction, batch, options)
        except pyxfer.Error as error:
            if isinstance(session_id, Granted) and self._was_revoked(session_id, error):
                raise Revoked(str(error)) from None
            raise

    def _was_revoked(self, peer: Granted, error: pyxfer.Error) -> bool:
        """A process that was frozen may see its deadline or a closed connection first. So ask."""
        if not isinstance(error, pyxfer.TimedOutError | pyxfer.PeerLostError):
            return isinstance(error, pyxfer.RevokedError)
        options: Options = {"request": peer.grant, "timeout": self.connect_timeout}
        try:
            self.target(peer).blocking.submit(WRITE, EMPTY, options)
        except pyxfer.Error as answer:
            # If our failure is what ended the request, the answer quotes it, perhaps cut short.
            return isinstance(answer, pyxfer.RevokedError) and str(error)[:40] not in str(answer)
        return False

    def start(self, session_id: str, direction: int, sized: SizedBatch) -> pyxfer.Transfer:
        (batch, nbytes), target = sized, self.target(session_id)
        if not target.peer.connected:
            # Mooncake refuses a submission to a closed port. A silent peer is left to the deadline.
            probe = target.peer.ping()
            try:
                probe.wait(SIGNAL_INTERVAL)
            finally:
                probe.cancel()
        options = self.options(session_id, direction, nbytes)
        return target.asynchronous.submit(direction, batch, options)


def failed(target: str, direction: int, error: Exception) -> int:
    verb = "write to" if direction == WRITE else "read from"
    log.error("a %s %r failed: %s", verb, target, error)
    if isinstance(error, pyxfer.RefusedError) and "Connection refused" in str(error):
        _listening.say_once(
            "if that peer is running: unlike Mooncake, it listens only on the host given to its "
            "initialize. Call it by that host, or set PYXFER_LISTEN=0.0.0.0 there"
        )
    return -1


def nic_matrix(settings: dict[str, Any]) -> dict[str, list[list[str]]]:
    locations = _native.survey(**settings).get("rdma", {}).get("locations", [])
    matrix = {one["name"]: [one["preferred"], one["fallback"]] for one in locations}
    return matrix or {"cpu:0": [[], []]}


def _open(name: str, metadata: str, protocol: str, devices: str | None) -> pyxfer.Engine:
    if protocol.strip().lower() == "xgmi":
        raise pyxfer.InvalidError("pyxfer has no `xgmi` protocol: use `rdma` or `tcp`")
    _config.name_ignored_variables()
    settings = _config.settings(protocol, devices)
    transports = settings.get("transports") or variable("PYXFER_TRANSPORTS")
    if "devices" in settings and not transports and not any(map(any, nic_matrix({}).values())):
        del settings["devices"]  # a name can be mistyped only where there are NICs to choose from
    settings |= _listening.for_initialize(name, metadata)
    if _config.is_peer_to_peer(metadata):
        return pyxfer.Engine(metadata="P2PHANDSHAKE", **settings)
    return pyxfer.Engine(name.strip(), metadata=metadata, **settings)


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

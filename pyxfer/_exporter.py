"""Serves Prometheus at PYXFER_PROMETHEUS.

All ranks of a server inherit that variable, but only one can hold the port. So whichever binds it
exports the engines of all, and the rest stand by to take over.
"""

import contextlib
import errno
import logging
import socket
from typing import Any
from urllib.parse import urlsplit
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, start_http_server

from pyxfer import _monitor
from pyxfer._errors import InvalidError
from pyxfer.metrics import _Collector

_log = logging.getLogger("pyxfer")
_RETRY = 2.0
_MOST_CLIENTS = 16


class Exporter:
    def __init__(self, setting: str) -> None:
        try:
            parts = urlsplit(f"//{setting}" if ":" in setting else f"//:{setting}")
            self._host, self._port = parts.hostname or "127.0.0.1", parts.port or 0
        except ValueError:
            self._port = 0
        if self._port < 2:  # 1 is somebody taking it for a switch
            raise InvalidError(
                f"PYXFER_PROMETHEUS is {setting!r}, but must be a port or host:port, "
                "such as 0.0.0.0:9464"
            )
        self.address = f"{self._host}:{self._port}"
        self._server: WSGIServer | None = None
        self._clients: list[socket.socket] = []
        self._explained = False

    def start(self) -> float | None:
        """Serve if the port is free. Otherwise return when to try again."""
        if self._server:
            return None
        registry = CollectorRegistry()
        registry.register(_Collector(self._reports))
        try:
            self._server, _ = start_http_server(self._port, self._host, registry)
        except OSError as error:
            self._explain(error)
            return _RETRY
        self._server.verify_request = self._make_room  # type: ignore[method-assign]
        return None

    def _make_room(self, request: Any, client_address: object) -> bool:
        """Drop the oldest client, so that silent ones cannot use up the process's descriptors."""
        self._clients = [client for client in self._clients if client.fileno() >= 0] + [request]
        if len(self._clients) > _MOST_CLIENTS:
            with contextlib.suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        return True

    def stop(self) -> None:
        if self._server:
            self._server.shutdown()
        self.abandon()

    def abandon(self) -> None:
        if self._server:
            self._server.socket.close()

    def _reports(self) -> list[dict[str, Any]]:
        ranks = [process for process in _monitor.read_host() if process["exporter"] == self.address]
        return [report for process in ranks for report in process["engines"]]

    def _explain(self, error: OSError) -> None:
        """Another rank holding the port is routine; anything else deserves a warning."""
        if not self._explained:
            self._explained = True
            routine = error.errno == errno.EADDRINUSE and len(_monitor.listeners()) > 1
            level = logging.INFO if routine else logging.WARNING
            _log.log(level, "Prometheus: standing by for %s: %s", self.address, error.strerror)

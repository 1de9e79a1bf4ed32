"""Serves Prometheus at PYXFER_PROMETHEUS.

All ranks of a server inherit that variable. They share the port, and whichever accepts a scrape
answers it with the engines of all.
"""

import contextlib
import errno
import logging
import selectors
import socket
import threading
import time
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler

from pyxfer import _monitor
from pyxfer._errors import InvalidError
from pyxfer._exporter_port import SharedPort
from pyxfer._threads import Daemon
from pyxfer.metrics import _Collector

_log = logging.getLogger("pyxfer")
_FIRST_RETRY, _LAST_RETRY = 0.02, 2.0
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
        self._shared = SharedPort(self._host, self._port)
        registry = CollectorRegistry()
        registry.register(_Collector(self._reports))
        self._handler = MetricsHandler.factory(registry)
        self._clients: list[socket.socket] = []
        self._thread = Daemon("pyxfer-exporter")
        self._stopped = threading.Event()
        self._explained = False

    def start(self) -> None:
        try:
            self._thread.start(self._run)
        except RuntimeError as error:  # out of threads
            self._explain(error)

    def stop(self) -> None:
        self._stopped.set()
        self._shared.shut()  # which wakes the thread
        self._thread.join(_monitor.REPLY_TIMEOUT)

    def abandon(self) -> None:
        self._shared.close()

    def _run(self) -> None:
        pause = _FIRST_RETRY
        while not self._stopped.is_set():
            try:
                self._shared.open()
                pause = _FIRST_RETRY
                self._serve()
            except (OSError, RuntimeError) as error:
                pause = min(2 * pause, _LAST_RETRY)
                if pause == _LAST_RETRY or getattr(error, "errno", 0) != errno.EADDRINUSE:
                    self._explain(error)
            self._shared.close()
            self._stopped.wait(pause)

    def _serve(self) -> None:
        """Until a rank shuts the port."""
        listener, askers = self._shared.listener, self._shared.askers
        assert listener and askers
        with selectors.PollSelector() as selector:
            selector.register(listener, selectors.EVENT_READ, self._accept)
            selector.register(askers, selectors.EVENT_READ, lambda _: self._shared.lend())
            while not self._stopped.is_set() and _is_listening(listener):
                for key, _ in selector.select():
                    try:
                        key.data(key.fileobj)
                    except OSError:  # shut, or out of descriptors
                        time.sleep(_FIRST_RETRY)

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, address = listener.accept()
        except BlockingIOError:  # another rank has it
            return
        # Drop the oldest client, so that silent ones cannot use up the process's descriptors.
        self._clients = [one for one in self._clients if one.fileno() >= 0] + [client]
        if len(self._clients) > _MOST_CLIENTS:
            with contextlib.suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        threading.Thread(target=self._answer, args=(client, address), daemon=True).start()

    def _answer(self, client: socket.socket, address: object) -> None:
        with client, contextlib.suppress(OSError):
            self._handler(client, address, None)

    def _reports(self) -> list[dict[str, Any]]:
        reports = []
        for process in _monitor.read_host():
            if process["exporter"] == self.address:
                reports += process["engines"]
                reports += [one | {"frozen": True} for one in process.get("silent_engines", ())]
        return reports

    def _explain(self, error: Exception) -> None:
        if not self._explained:
            self._explained = True
            _log.warning("Prometheus: standing by for %s: %s", self.address, error)


def _is_listening(listener: socket.socket) -> bool:
    return bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))

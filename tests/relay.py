"""A network on loopback that holds bytes back, delivers them late, and breaks connections.

An initiator that connects to a relay's address makes all its TCP connections through it. Tests
pick a connection by what it carries, so they need not know how many there are.
"""

import collections
import contextlib
import re
import socket
import threading
from concurrent.futures import Future

from harness import MIB, PATIENCE


def message(kind):
    """Matches a control message of this kind: see docs/wire.md."""
    return rb"\x08\0\0\0..\0\0.{8}" + re.escape(bytes([kind]))


class Stream:
    """One direction of a connection. `held` has the bytes that are being held back, and `position`
    counts those that have come."""

    def __init__(self, relay, source, sink):
        self._relay, self._source, self._sink = relay, source, sink
        self._lock = threading.Lock()
        self._holding = False
        self._ended = threading.Event()
        self.held = bytearray()
        self.position = 0

    def _forward(self):
        with contextlib.suppress(OSError):
            while data := self._source.recv(MIB):
                with self._lock:
                    self.held += self._relay.edit(self, data)
                    self.position += len(data)
                    if catcher := self._relay._take_catcher(data):
                        self._holding = True
                        catcher.set_result(self)
                    if not self._holding:
                        self._send(len(self.held))
        with self._lock:
            self._ended.set()
            if not self._holding:
                self._send_end()

    def _send(self, nbytes):
        with contextlib.suppress(OSError):
            self._sink.sendall(self.held[:nbytes])
        del self.held[:nbytes]

    def _send_end(self):
        with contextlib.suppress(OSError):
            self._sink.shutdown(socket.SHUT_WR)

    def hold(self):
        with self._lock:
            self._holding = True

    def release(self, keep=0):
        """Deliver what was held, and all that follows. With `keep`, only up to its last bytes."""
        with self._lock:
            self._send(len(self.held) - keep)
            self._holding = bool(keep)
            if self._ended.is_set() and not keep:
                self._send_end()

    def cut_off_sender(self):
        """The sender sees the connection close. The receiver sees only silence."""
        self.hold()
        self.reverse._send_end()

    def cut(self):
        """Both ends see the connection close, and what was held is lost."""
        self._send_end()
        self.reverse._send_end()

    def deliver_and_close(self):
        """Return once the receiver has dealt with all that was held, or has closed its end."""
        self.release()
        self._send_end()
        assert self.reverse._ended.wait(PATIENCE)


class Relay:
    """Forwards connections to `onward`. `streams` has the direction of each that goes there.
    A stream's `place` is the number of its connection, and "there" or "back".

    If it is not `started`, connections wait in its backlog until `start()`.
    `edit(stream, data)` sees each read, and gives what is forwarded in its place.
    """

    def __init__(self, onward, started=True, edit=lambda stream, data: data):
        self.edit = edit
        host, _, port = onward.rpartition(":")
        self._onward = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._catchers, self._lock = [], [], threading.Lock()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.streams = []
        self._threads = []
        if started:
            self.start()

    def start(self):
        self._start(self._accept)

    def _start(self, function):
        self._threads.append(threading.Thread(target=function, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(caller := self._listener.accept()[0])
                self._sockets.append(callee := socket.create_connection(self._onward))
                for end in caller, callee:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                there, back = Stream(self, caller, callee), Stream(self, callee, caller)
                there.reverse, back.reverse = back, there
                there.place, back.place = (len(self.streams), "there"), (len(self.streams), "back")
                self.streams.append(there)
                self._start(there._forward)
                self._start(back._forward)

    def catch(self, expression):
        """Hold the next stream, in either direction, from the read that matches this regular
        expression. Gives a function that waits for that stream."""
        caught = Future()
        with self._lock:
            self._catchers.append((re.compile(expression, re.DOTALL), caught))
        return lambda: caught.result(PATIENCE)

    def _take_catcher(self, data):
        with self._lock:
            for entry in self._catchers:
                if entry[0].search(data):
                    self._catchers.remove(entry)
                    return entry[1]

    def release_all(self):
        with self._lock:
            self._catchers.clear()
        for stream in list(self.streams):
            stream.release()
            stream.reverse.release()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for end in self._listener, *self._sockets:
            end.close()


class Capture(Relay):
    """Keeps all that passes in `heard`, by each stream's place."""

    def __init__(self, onward, edit=lambda stream, data: data):
        def keep(stream, data):
            self.heard[stream.place] += data
            return edit(stream, data)

        self.heard = collections.defaultdict(bytearray)
        super().__init__(onward, edit=keep)

    def holds(self, data):
        return any(data in bytes(heard) for heard in list(self.heard.values()))

"""Mooncake's HTTP store: GET, PUT and DELETE on ?key=KEY.

It has no leases and cannot list keys. So engines keep a roster under one more key, and each mends
it on every renewal, in case another's update overwrote its own.
"""

import ssl
from base64 import b64encode
from urllib.error import HTTPError
from urllib.parse import quote, unquote
from urllib.request import HTTPSHandler, Request, build_opener

from pyxfer.metadata._backend import REQUEST_TIMEOUT, StoreSettings

MAX_VALUE = 1 << 20  # what either server takes in one request


class Client:
    def __init__(self, location: StoreSettings) -> None:
        self._location = location
        self._roster_key = location.root + "roster"
        context = ssl.create_default_context(cafile=location.ca_file) if location.tls else None
        if context and location.cert_file:
            context.load_cert_chain(location.cert_file, location.key_file)
        self._opener = build_opener(HTTPSHandler(context=context))

    def get(self, name: str) -> bytes | None:
        return self._call("GET", self._location.key(name))

    def swap(self, name: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        key = self._location.key(name)
        if old is not None and (self.get(name) != old or self._call("DELETE", key) is None):
            return False
        if new is not None and self._call("PUT", key, new) is None:
            return False
        self._enrol(name, listed=new is not None)
        return True

    def renew(self, name: str, record: bytes, ttl: float) -> bool:
        held = self.get(name) == record
        if held:
            self._enrol(name, listed=True)
        return held

    def names(self) -> list[str]:
        return [name for name in self._roster() if self.get(name) is not None]

    def close(self) -> None:
        """Each request has its own connection."""

    def _roster(self) -> set[str]:
        return set(map(unquote, (self._call("GET", self._roster_key) or b"").split()))

    def _enrol(self, name: str, listed: bool) -> None:
        roster = self._roster()
        if (name in roster) != listed:
            lines = sorted(quote(member, safe="") for member in roster ^ {name})
            self._call("PUT", self._roster_key, "\n".join(lines).encode())

    def _call(self, method: str, key: str, body: bytes | None = None) -> bytes | None:
        """Return None if the key is missing or, for PUT, taken."""
        request = Request(f"{self._location}?key={quote(key, safe='')}", body, method=method)
        request.add_header("Content-Type", "application/octet-stream")
        if self._location.user:
            login = b64encode(f"{self._location.user}:{self._location.password}".encode())
            request.add_unredirected_header("Authorization", f"Basic {login.decode()}")
        try:
            with self._opener.open(request, timeout=REQUEST_TIMEOUT) as response:
                return bytes(response.read(MAX_VALUE))
        except HTTPError as error:
            error.close()
            if error.code == (400 if method == "PUT" else 404):
                return None
            if error.code in (401, 403):
                raise PermissionError(str(error)) from None
            raise

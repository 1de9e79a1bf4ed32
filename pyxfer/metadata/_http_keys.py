"""The routes of Mooncake's HTTP store: GET, PUT and DELETE on ?key=KEY."""

import ssl
from base64 import b64encode
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import HTTPSHandler, OpenerDirector, ProxyHandler, Request, build_opener

from pyxfer.metadata._backend import REQUEST_TIMEOUT, StoreSettings, UnusableError
from pyxfer.metadata._proxy import proxy_for

MAX_VALUE = 1 << 20  # what either server takes in one request


class Keys:
    def __init__(self, location: StoreSettings) -> None:
        self._location = location
        context = ssl.create_default_context(cafile=location.ca_file) if location.tls else None
        if context and location.cert_file:
            context.load_cert_chain(location.cert_file, location.key_file)
        # The ways to the store, by the proxy on them. The first that works is kept.
        self._ways = {"": build_opener(HTTPSHandler(context=context), ProxyHandler({}))}
        if proxy := proxy_for(location, location.endpoints[0][0]):
            self._ways[proxy] = build_opener(HTTPSHandler(context=context))
        self.has_answered = False
        self.outages = 0

    def get(self, key: str) -> bytes | None:
        return self._call("GET", key)

    def put(self, key: str, value: bytes) -> bool:
        """False if the key contains "rpc_meta", and exists."""
        return self._call("PUT", key, value) is not None

    def delete(self, key: str) -> bool:
        return self._call("DELETE", key) is not None

    def _call(self, method: str, key: str, body: bytes | None = None) -> bytes | None:
        failures = []
        for proxy, opener in self._ways.items():
            try:
                reply = self._request(opener, method, key, body)
            except (OSError, HTTPException) as error:
                # A proxy that does not reach the store refuses in the same words as the store.
                is_the_stores = not proxy or self.has_answered or " 401" in str(error)
                if isinstance(error, PermissionError | UnusableError) and is_the_stores:
                    raise
                failures.append(f"through {proxy}: {error}" if proxy else str(error))
                continue
            if reply is not None or not proxy:
                self._ways, self.has_answered = {proxy: opener}, True
            elif not self.has_answered:  # it may be the proxy's own 404, so the ways take turns
                self._ways = dict(reversed(self._ways.items()))
            return reply
        self.outages += 1
        raise ConnectionError("; ".join(sorted(failures, key=lambda text: "proxy" in text)))

    def _request(
        self, opener: OpenerDirector, method: str, key: str, body: bytes | None
    ) -> bytes | None:
        request = Request(f"{self._location}?key={quote(key, safe='')}", body, method=method)
        request.add_header("Content-Type", "application/octet-stream")
        if self._location.user:
            login = b64encode(f"{self._location.user}:{self._location.password}".encode())
            request.add_unredirected_header("Authorization", f"Basic {login.decode()}")
        try:
            with opener.open(request, timeout=REQUEST_TIMEOUT) as response:
                return bytes(response.read(MAX_VALUE))
        except HTTPError as error:
            error.close()
            if error.code == (400 if method == "PUT" else 404):
                return None
            if error.code in (401, 403):
                raise PermissionError(str(error)) from None
            if error.code in (301, 302, 307, 308, 400, 404, 405, 501):
                raise UnusableError(
                    f"no metadata server is at that port and path, as a rule /metadata ({error})"
                ) from None
            raise

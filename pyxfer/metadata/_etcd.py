"""etcd's v3 API, through its JSON gateway."""

import math
from base64 import b64decode, b64encode
from collections import deque
from typing import Any

from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from pyxfer.metadata._backend import REQUEST_TIMEOUT, StoreSettings

_EXPIRED = ("invalid auth token", "revision of auth store is old")
_DENIED = ("user name is empty", "authentication failed", "permission denied")


def _base64(data: str | bytes) -> str:
    return b64encode(data.encode() if isinstance(data, str) else data).decode()


class Client:
    def __init__(self, location: StoreSettings) -> None:
        self._location = location
        self._lease: str | None = None
        protocol = "https" if location.tls else "http"
        self._members = deque(
            Etcd3Client(host, port, protocol, timeout=REQUEST_TIMEOUT, api_path="/v3/")
            for host, port in location.endpoints
        )
        # Given with each request, or REQUESTS_CA_BUNDLE and ~/.netrc would outrank the session's.
        self._options = {
            "auth": lambda request: request,
            "verify": location.ca_file or True,
            "cert": location.cert_file and (location.cert_file, location.key_file),
        }

    def get(self, name: str) -> bytes | None:
        found = self._call("kv/range", key=_base64(self._location.key(name))).get("kvs")
        return b64decode(found[0].get("value", "")) if found else None

    def swap(self, name: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        key = _base64(self._location.key(name))
        if old is None:
            test = {"key": key, "target": "CREATE", "create_revision": "0"}
        else:
            test = {"key": key, "target": "VALUE", "value": _base64(old)}
        if new is None:
            change: dict[str, Any] = {"request_delete_range": {"key": key}}
        else:
            self._lease = self._call("lease/grant", TTL=math.ceil(ttl))["ID"]
            change = {"request_put": {"key": key, "value": _base64(new), "lease": self._lease}}
        return bool(self._call("kv/txn", compare=[test], success=[change]).get("succeeded"))

    def renew(self, name: str, record: bytes, ttl: float) -> bool:
        lease = self._call("lease/keepalive", ID=self._lease)["result"]
        return "TTL" in lease and self.get(name) == record  # no TTL: it has expired

    def names(self) -> list[str]:
        start = self._location.key("")
        end = start[:-1] + chr(ord(start[-1]) + 1)
        reply = self._call("kv/range", key=_base64(start), range_end=_base64(end), keys_only=True)
        return [self._location.name(b64decode(entry["key"])) for entry in reply.get("kvs", [])]

    def close(self) -> None:
        for member in self._members:
            member.session.close()

    def _call(self, method: str, **request: Any) -> Any:
        """Ask each member in turn, starting with the one that answered last."""
        for _ in range(len(self._members)):
            try:
                return self._call_member(self._members[0], method, request)
            except ConnectionError as error:
                failure = str(error)
            if any(words in failure for words in _DENIED):
                raise PermissionError(failure)
            self._members.rotate(-1)
        raise ConnectionError(failure)

    def _call_member(self, member: Etcd3Client, method: str, request: dict[str, Any]) -> Any:
        headers = member.session.headers
        if "Authorization" in headers:
            try:
                return self._post(member, method, request)
            except ConnectionError as error:
                # Whatever the failure: to a token from before it was restored, etcd says nothing.
                del headers["Authorization"]
                if not any(words in str(error) for words in _EXPIRED):
                    raise
        if self._location.user:
            login = {"name": self._location.user, "password": self._location.password}
            try:
                headers["Authorization"] = self._post(member, "auth/authenticate", login)["token"]
            except ConnectionError as error:
                if "authentication is not enabled" not in str(error):
                    raise
        return self._post(member, method, request)

    def _post(self, member: Etcd3Client, method: str, request: dict[str, Any]) -> Any:
        try:
            reply = member.post(member.get_url(method), json=request, **self._options)
        except Etcd3Exception as error:
            raise ConnectionError(error.detail_text or str(error)) from None
        except OSError as error:  # a reply that is cut short or is no JSON, which etcd3gw passes on
            raise ConnectionError(f"{member.host} gave a bad reply: {error}") from None
        if "error" in reply:  # a stream, such as a renewal, reports its failure under status 200
            raise ConnectionError(str(reply["error"]))
        return reply

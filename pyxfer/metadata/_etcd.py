"""etcd's v3 API, through its JSON gateway."""

import math
import re
import time
from base64 import b64decode, b64encode
from collections import deque
from typing import Any

from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import ConnectionTimeoutError, Etcd3Exception

from pyxfer.metadata._backend import REQUEST_TIMEOUT, StoreSettings, UnusableError
from pyxfer.metadata._proxy import proxy_for

_EXPIRED = ("invalid auth token", "revision of auth store is old")
_DENIED = ("user name is empty", "authentication failed", "permission denied")
_API_PATHS = {"3.2": "/v3alpha/", "3.3": "/v3beta/"}
# etcd hashes a password for about 0.1 s of a core, and goes on when the caller has given up. So
# ranks that start together and repeat their logins would keep it from finishing any in time.
_LOGIN_TIMEOUT = 60.0
_MOST_PATIENCE = 4 * REQUEST_TIMEOUT
_GATEWAY_PATIENCE = 1.0  # for it to connect to its own etcd


def _base64(data: str | bytes) -> str:
    return b64encode(data.encode() if isinstance(data, str) else data).decode()


class _SilentError(ConnectionError):
    """No answer came in time."""


class _Member(Etcd3Client):
    """One way to one of etcd's servers."""

    def __init__(self, location: StoreSettings, host: str, port: int, proxy: str | None) -> None:
        super().__init__(host, port, "https" if location.tls else "http", api_path="/v3/")
        self.proxy = proxy
        self.version: str | None = None  # empty if it does not say; None until it is asked
        self.silences = 0  # in a row
        self.gateway_failed = math.inf  # since when
        self._location = location

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" + (f" through {self.proxy}" if self.proxy else "")

    def get_url(self, path: str) -> str:
        release = ".".join((self.version or "").split(".")[:2])
        return f"{self.base_url}{_API_PATHS.get(release, '/v3/')}{path}"

    def options(self) -> dict[str, Any]:
        """Given with each request, or the environment and ~/.netrc would outrank the session's."""
        location, token = self._location, self.session.headers.get("Authorization")
        return {
            "auth": lambda request: request,
            "verify": location.ca_file or True,
            "cert": location.cert_file and (location.cert_file, location.key_file),
            "proxies": {} if self.proxy else dict.fromkeys(("http", "https", "all")),
            "headers": {"Grpc-Metadata-Token": token},  # where etcd 3.2 looks
        }

    def ask_version(self) -> None:
        try:
            url = f"{self.base_url}/version"
            reply = self.session.get(url, timeout=self.timeout, **self.options())
        except OSError as error:
            is_silent = "timed out" in str(error)
            raise (_SilentError if is_silent else ConnectionError)(_gist(error)) from None
        if reply.status_code >= 500:
            raise ConnectionError(f"status {reply.status_code}: {reply.text[:200].strip()}")
        found = re.search(r'"etcdserver"\s*:\s*"([\w.-]+)"', reply.text)
        self.version = found[1] if found else ""


def _gist(error: object) -> str:
    """Without what `requests` wraps around it."""
    return re.sub(r"<[\w.]+ object at \w+>[:,] ", "", str(error).rpartition("(Caused by ")[2])


class Client:
    def __init__(self, location: StoreSettings) -> None:
        self._location = location
        self._lease: str | None = None
        self._patience = REQUEST_TIMEOUT
        self._members = deque[_Member]()
        for host, port in location.endpoints:
            self._members.append(_Member(location, host, port, None))
            if proxy := proxy_for(location, host):
                self._members.append(_Member(location, host, port, proxy))
        self._listed: tuple[str, dict[str, bytes]] | None = None  # with etcd's revision then
        self.has_answered = False

    def get(self, name: str) -> bytes | None:
        found = self._call("kv/range", key=_base64(self._location.key(name))).get("kvs")
        return b64decode(found[0].get("value", "")) if found else None

    def swap(self, name: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        self._listed = None  # an etcd that has lost our record counts its revisions anew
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
        return list(self.records())

    def records(self) -> dict[str, bytes]:
        """Renewals leave the revision alone, so as a rule a watcher costs etcd no listing."""
        start = self._location.key("")
        if self._listed:
            (revision, records), self._listed = self._listed, None
            if self._call("kv/range", key=_base64(start))["header"]["revision"] == revision:
                self._listed = revision, records
                return records
        end = start[:-1] + chr(ord(start[-1]) + 1)
        reply = self._call("kv/range", key=_base64(start), range_end=_base64(end))
        records = {
            self._location.name(b64decode(entry["key"])): b64decode(entry.get("value", ""))
            for entry in reply.get("kvs", [])
        }
        self._listed = reply["header"]["revision"], records
        return records

    def close(self) -> None:
        for member in self._members:
            member.session.close()

    def _call(self, method: str, **request: Any) -> Any:
        """Ask each member in turn, starting with the one that answered last."""
        failures: dict[_Member, ConnectionError] = {}
        for member in list(self._members):
            if member.proxy and any(not one.proxy and one.version for one in self._members):
                self._members.rotate(-1)  # etcd is within reach, so no login goes to the proxy
                continue
            began = time.monotonic()
            try:
                reply = self._call_member(member, method, request)
            except ConnectionError as error:
                if any(words in str(error) for words in _DENIED):
                    raise PermissionError(str(error)) from None
                failures[member] = error.with_traceback(None)
                self._members.rotate(-1)
                continue
            if time.monotonic() - began < REQUEST_TIMEOUT / 4:
                self._patience = REQUEST_TIMEOUT
            return reply
        if any(isinstance(error, _SilentError) for error in failures.values()):
            self._patience = min(2 * self._patience, _MOST_PATIENCE)  # it may only be busy
        causes = [error for member, error in failures.items() if member.version or not member.proxy]
        kind = UnusableError if all(type(e) is UnusableError for e in causes) else ConnectionError
        raise kind("; ".join(f"{member}: {error}" for member, error in failures.items()))

    def _call_member(self, member: _Member, method: str, request: dict[str, Any]) -> Any:
        headers, member.timeout = member.session.headers, self._patience
        if "Authorization" in headers:
            try:
                return self._post(member, method, request)
            except ConnectionError as error:
                # To a token from before it was restored, etcd says nothing. But one silence may
                # be due to others' logins, which another would add to.
                if member.silences != 1:
                    del headers["Authorization"]
                if not any(words in str(error) for words in _EXPIRED):
                    raise
        if member.version is None or self._location.user:
            member.ask_version()  # a login is waited for only if the member is alive
            self.has_answered |= bool(member.version)
        if self._location.user:
            self._log_in(member)
        return self._post(member, method, request)

    def _log_in(self, member: _Member) -> None:
        login = {"name": self._location.user, "password": self._location.password}
        member.timeout = _LOGIN_TIMEOUT
        try:
            token = self._post(member, "auth/authenticate", login)["token"]
            member.session.headers["Authorization"] = token
        except ConnectionError as error:
            if "authentication is not enabled" not in str(error):
                raise
        finally:
            member.timeout = self._patience

    def _post(self, member: _Member, method: str, request: dict[str, Any]) -> Any:
        silences, member.silences = member.silences, 0
        try:
            reply = member.post(member.get_url(method), json=request, **member.options())
        except ConnectionTimeoutError as error:
            member.silences = silences + 1
            raise _SilentError(_gist(error.detail_text)) from None
        except Etcd3Exception as error:
            raise self._explain(member, _gist(error.detail_text or error).strip()) from None
        except OSError as error:  # a reply that is cut short or is no JSON, which etcd3gw passes on
            raise ConnectionError(f"a bad reply: {error}") from None
        member.gateway_failed = math.inf
        if "error" in reply:  # a stream, such as a renewal, reports its failure under status 200
            raise ConnectionError(str(reply["error"]))
        return reply

    def _explain(self, member: _Member, failure: str) -> ConnectionError:
        """gRPC clients work with all of these, so their operator has had no reason to notice."""
        if "not found" in failure.lower() and "etcdserver" not in failure:
            version, member.version = member.version, None  # it may just have been upgraded
            return UnusableError(
                f"etcd {version} serves no JSON gateway there. pyxfer needs etcd 3.2 or later, its "
                "client port, and --enable-grpc-gateway=true, which is off with a --config-file"
                if version
                else "that is no etcd. For an HTTP metadata server, write http://HOST:PORT/metadata"
            )
        if "CommonName" in failure:
            return UnusableError(
                "with authentication on, etcd's JSON gateway refuses a client certificate that has "
                "a common name: use one without, and give USER:PASSWORD@ in the string"
            )
        if "database space exceeded" in failure:
            return UnusableError("etcd is full: compact and defragment it, then disarm its alarm")
        if re.search(r'"code":\s*14\b', failure) and "etcdserver" not in failure:
            member.gateway_failed = min(member.gateway_failed, time.monotonic())
            if self._location.tls and time.monotonic() > member.gateway_failed + _GATEWAY_PATIENCE:
                return UnusableError(
                    "etcd's JSON gateway cannot connect to etcd itself. It shows the server's "
                    "certificate as a client's, so that needs the extended key usage clientAuth "
                    f"too, and an authority in --trusted-ca-file ({failure})"
                )
        return ConnectionError(failure[:500])

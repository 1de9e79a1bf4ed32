"""Connection strings: where a store is, how to log in, and which keys are this cluster's."""

import os
import re
from importlib import import_module
from urllib.parse import unquote, urlsplit

from pyxfer._extras import require
from pyxfer.metadata._backend import Backend, StoreSettings

# Scheme: the kind of store, whether it uses TLS, and the default port.
_SCHEMES = {
    "etcd": ("etcd", False, 2379),
    "etcds": ("etcd", True, 2379),
    "redis": ("redis", False, 6379),
    "rediss": ("redis", True, 6379),
    "http": ("http", False, 80),
    "https": ("http", True, 443),
}
_FILES = ("ca_file", "cert_file", "key_file")


class Location(StoreSettings):
    def open(self) -> Backend:
        """Make the store's client, which connects when it is first used."""
        if self.kind != "http":
            require("etcd3gw" if self.kind == "etcd" else "redis", self.kind, str(self))
        backend: Backend = import_module(f"pyxfer.metadata._{self.kind}").Client(self)
        return backend


def parse(text: str) -> Location:
    """No message repeats the text, which may hold a password."""
    text = text.strip()
    scheme, rest = text.split("://", 1) if re.match(r"[\w+.-]+://", text) else ("etcd", text)
    scheme = scheme.lower()
    if scheme not in _SCHEMES:
        raise ValueError(f"the scheme is {scheme!r}, but must be one of {', '.join(_SCHEMES)}")
    kind, tls, port = _SCHEMES[scheme]
    login, _, rest = rest.rpartition("@")
    if re.search(r"(?i)[?&](namespace|\w+_file)=|@.*[,;]", login):
        raise ValueError("give one login, before the first host, and write any other @ as %40")
    user, _, password = map(unquote, login.partition(":"))
    rest, _, query = rest.partition("?")
    web = "https" if tls else "http"  # as in etcdctl's list of endpoints
    hosts, _, path = re.sub(f"(?i)({scheme}|{web})://", "", rest).partition("/")
    if path.startswith("/") and hosts.endswith(":"):
        raise ValueError("an endpoint has another scheme; for TLS, use etcds, rediss or https")
    endpoints = [_endpoint(h.strip(), port) for h in re.split("[,;]", hosts) if h.strip()]
    path = path.strip().strip("/")
    if not endpoints:
        raise ValueError("it names no host")
    if kind != "etcd" and len(endpoints) > 1:
        raise ValueError(f"{scheme}:// takes one host; only etcd takes several")
    if kind == "etcd" and path:
        raise ValueError("etcd takes hosts and no path; a namespace is given as ?namespace=NAME")
    if kind == "redis":
        user = user or os.environ.get("MC_REDIS_USERNAME", "")
        password = password or os.environ.get("MC_REDIS_PASSWORD", "")
        path = path or os.environ.get("MC_REDIS_DB_INDEX", "").strip() or "0"
        if not path.isdecimal():
            raise ValueError("Redis's database, in the path or MC_REDIS_DB_INDEX, must be a number")
    if kind == "http":
        path = path or "metadata"
    options = _options(query)
    namespace = options.pop("namespace", os.environ.get("MC_METADATA_CLUSTER_ID", ""))
    for option, file in options.items():
        if not tls:
            raise ValueError(f"{option} is for TLS, which is {scheme}s://")
        if not os.access(file, os.R_OK):
            raise ValueError(f"{option} {file!r} cannot be read")
    if "key_file" in options and "cert_file" not in options:
        raise ValueError("key_file needs cert_file")
    namespace = namespace.strip().strip("/") or "default"
    return Location(kind, tls, endpoints, path and f"/{path}", user, password, namespace, **options)


def _endpoint(text: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port != 0 and not re.search(r"[\s#]", text):
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise ValueError("an endpoint must be host, host:port or [IPv6 address]:port")


def _options(query: str) -> dict[str, str]:
    options = {}
    for pair in filter(str.strip, query.split("&")):
        option, _, value = (unquote(part).strip() for part in pair.partition("="))
        if option.lower() not in ("namespace", *_FILES):
            raise ValueError(f"there is no option {option!r}, only namespace, {', '.join(_FILES)}")
        options[option.lower()] = value
    return options

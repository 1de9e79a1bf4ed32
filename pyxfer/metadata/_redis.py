"""Redis, where a key's expiry is its lease."""

import math
import re
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from pyxfer.metadata._backend import REQUEST_TIMEOUT, NotReadyError, StoreSettings, UnusableError

# The arguments are the old and the new record, each after a "+" or else empty, and milliseconds.
_SWAP = """
local held = redis.call('GET', KEYS[1])
if (held and '+' .. held or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then redis.call('DEL', KEYS[1])
else redis.call('SET', KEYS[1], ARGV[2]:sub(2), 'PX', ARGV[3]) end
return 1
"""
_DENIED = (redis.exceptions.AuthenticationError, redis.exceptions.NoPermissionError)
_REMEDIES = {
    "MOVED|CLUSTERDOWN|cluster mode": "pyxfer takes one Redis server, not a Cluster",
    "unknown command": "pyxfer takes a Redis server that allows EVAL, and no Sentinel",
    "DB index": "that database does not exist: correct the path, or MC_REDIS_DB_INDEX",
    "Protocol Error": "that is no Redis server",
    "protected mode": "Redis is in protected mode: give it a password",
}


class _UnusableError(UnusableError, redis.RedisError):
    pass


class _ReplicaError(NotReadyError, redis.RedisError):
    pass


class Client:
    has_answered = False  # Redis is never busy for long

    def __init__(self, location: StoreSettings) -> None:
        self._location = location
        ((host, port),) = location.endpoints
        self._client = redis.Redis(
            host,
            port,
            int(location.path[1:]),
            username=location.user or None,
            password=location.password or None,
            socket_timeout=REQUEST_TIMEOUT,
            socket_connect_timeout=REQUEST_TIMEOUT,
            retry=Retry(NoBackoff(), 0),
            ssl=location.tls,
            ssl_check_hostname=True,
            ssl_ca_certs=location.ca_file,
            ssl_certfile=location.cert_file,
            ssl_keyfile=location.key_file,
        )

    def get(self, name: str) -> bytes | None:
        record: bytes | None = self._call("GET", self._location.key(name))
        return record

    def swap(self, name: str, old: bytes | None, new: bytes | None, ttl: float) -> bool:
        records = [b"" if record is None else b"+" + record for record in (old, new)]
        key = self._location.key(name)
        return bool(self._call("EVAL", _SWAP, 1, key, *records, math.ceil(ttl * 1000)))

    def renew(self, name: str, record: bytes, ttl: float) -> bool:
        return self.swap(name, record, record, ttl)

    def names(self) -> list[str]:
        return list(self.records())

    def records(self) -> dict[str, bytes]:
        cursor, records = 0, {}
        while True:
            pattern = self._location.key("") + "*"
            cursor, keys = self._call("SCAN", cursor, "MATCH", pattern, "COUNT", 1000)
            for key, held in zip(keys, self._call("MGET", *keys) if keys else [], strict=True):
                if held is not None:
                    records[self._location.name(key)] = held
            if not cursor:
                return records

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _call(self, *command: str | bytes | int) -> Any:
        try:
            return self._client.execute_command(*command)  # type: ignore[no-untyped-call]
        except _DENIED as error:
            raise PermissionError(str(error)) from None
        except redis.RedisError as error:
            self.close()  # after a failover it is a replica, and the host name leads elsewhere
            if isinstance(error, redis.ReadOnlyError) or "READONLY" in str(error):
                raise _ReplicaError(f"that is a replica: name the primary ({error})") from None
            for words, remedy in _REMEDIES.items():
                if re.search(words, f"{type(error).__name__} {error}", re.IGNORECASE):
                    raise _UnusableError(f"{remedy} ({error})") from None
            raise

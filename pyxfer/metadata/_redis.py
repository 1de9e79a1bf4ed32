"""Redis, where a key's expiry is its lease."""

import math
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from pyxfer.metadata._backend import REQUEST_TIMEOUT, StoreSettings

# The arguments are the old and the new record, each after a "+" or else empty, and milliseconds.
_SWAP = """
local held = redis.call('GET', KEYS[1])
if (held and '+' .. held or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then redis.call('DEL', KEYS[1])
else redis.call('SET', KEYS[1], ARGV[2]:sub(2), 'PX', ARGV[3]) end
return 1
"""
_DENIED = (redis.exceptions.AuthenticationError, redis.exceptions.NoPermissionError)


class Client:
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
        cursor, keys = 0, set()
        while True:
            pattern = self._location.key("") + "*"
            cursor, found = self._call("SCAN", cursor, "MATCH", pattern, "COUNT", 1000)
            keys.update(found)
            if not cursor:
                return [self._location.name(key) for key in keys]

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _call(self, *command: str | bytes | int) -> Any:
        try:
            return self._client.execute_command(*command)  # type: ignore[no-untyped-call]
        except _DENIED as error:
            raise PermissionError(str(error)) from None
        except redis.ResponseError:
            self.close()  # after a failover it is a replica, and the host name leads elsewhere
            raise

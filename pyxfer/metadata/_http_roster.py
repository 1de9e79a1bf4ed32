"""The list of names in an HTTP store, which is one value that every engine rewrites.

The store's only atomic step is to create a key that contains "rpc_meta", so that makes a lock. The
first release writes without it, and a holder may be taken for dead. So each engine also mends the
roster whenever it renews its record.
"""

import os
import random
import time
from urllib.parse import quote, unquote

from pyxfer.metadata._backend import REQUEST_TIMEOUT, StoreSettings
from pyxfer.metadata._http_keys import Keys

_ABANDONED = 1.5 * REQUEST_TIMEOUT  # a lock that one engine has held for this long
_BRIEFLY = 0.3  # a name that stays behind does no harm, so nobody waits long to drop one
_MOST_DROPPED = 16  # in one hold of the lock

_jitter = random.SystemRandom()


class Roster:
    def __init__(self, keys: Keys, location: StoreSettings) -> None:
        self._keys, self._location = keys, location
        self._key, self._lock_key = location.root + "roster", location.root + "rpc_meta.lock"
        self._holder: tuple[bytes | None, float] = None, 0  # with when it was first seen
        self.gone: set[str] = set()  # names in it that were last seen without a record

    def read(self) -> set[str]:
        return set(map(unquote, (self._keys.get(self._key) or b"").split()))

    def add(self, name: str) -> None:
        """Under the lock even if it is there, as another engine may be about to drop it."""
        if not self._update({name}, 2 * _ABANDONED):
            raise ConnectionError("other engines keep the roster locked")

    def drop(self, name: str) -> None:
        self.gone = {name}
        self._update(set(), _BRIEFLY)

    def mend(self, name: str) -> None:
        if name not in self.read():
            self.add(name)
        elif self.gone:
            self._update(set(), 0)

    def _update(self, present: set[str], patience: float) -> bool:
        token = os.urandom(8).hex().encode()
        if not self._lock(token, time.monotonic() + patience):
            return False
        try:
            suspects = [self.gone.pop() for _ in range(min(len(self.gone), _MOST_DROPPED))]
            absent = {name for name in suspects if not self._keys.get(self._location.key(name))}
            old = self.read()
            if (new := old - absent | present) != old:
                lines = sorted(quote(name, safe="") for name in new)
                self._keys.put(self._key, "\n".join(lines).encode())
        finally:
            if self._keys.get(self._lock_key) == token:
                self._keys.delete(self._lock_key)
        return True

    def _lock(self, token: bytes, deadline: float) -> bool:
        pause = 0.01
        while not self._keys.put(self._lock_key, token):
            holder, now = self._keys.get(self._lock_key), time.monotonic()
            if holder is None or holder != self._holder[0]:
                self._holder = holder, now
            elif now > self._holder[1] + _ABANDONED:
                self._break_lock(holder, token)
            if now >= deadline:
                return False
            # Each waiter's polls slow the holder down, so the more there are, the rarer.
            time.sleep(min(_jitter.uniform(0, pause), deadline - now))
            pause = min(2 * pause, 1)
        return True

    def _break_lock(self, holder: bytes, token: bytes) -> None:
        """One waiter at a time, or a second would delete the lock of the next holder."""
        turn = f"{self._lock_key}.{holder[:16].hex()}"
        is_our_turn = self._keys.put(turn, token)
        if is_our_turn or time.monotonic() > self._holder[1] + 2 * _ABANDONED:
            if self._keys.get(self._lock_key) == holder:
                self._keys.delete(self._lock_key)
            self._keys.delete(turn)

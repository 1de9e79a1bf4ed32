"""Requests under Mooncake's calls, which have no argument for a request id.

The decoder opens a `Grant`, and sends its id along with the pages. The prefill worker puts the id
on the decoder's name, as a `Granted`, which the frameworks hand down to those pages' writes.
"""

import functools
import re
import uuid

import pyxfer
from pyxfer.compat._config import log

_PREFIX = "pyxfer-grant-"
_ID = re.compile(_PREFIX + "[0-9a-f]{32}")
# A write does not know whether it is the last, so none ends the arrival. Nor does a timer: the
# frameworks have their own.
_ANY_NUMBER, _FOREVER = 2**32 - 1, 1e9


class Grant:
    """Lets one attempt at a request write here, until it is revoked or a write fails."""

    def __init__(self, engine: pyxfer.Engine) -> None:
        self.id = _PREFIX + uuid.uuid4().hex
        self._arrival = engine.expect(self.id, senders=_ANY_NUMBER, timeout=_FOREVER)
        self.is_revoked = False

    def revoke(self) -> None:
        """On return nothing more is written under it, whatever state the writers are in."""
        self._arrival.revoke()
        self.is_revoked = True

    def failure(self) -> pyxfer.Error | None:
        """Why it has ended by itself, if it has: a write failed, or its sender was lost."""
        return None if self.is_revoked else self._arrival.exception()


def is_grant_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


class Granted(str):
    """A peer's name. Transfers to it are under the grant with the id `grant`."""

    grant: str

    def __new__(cls, name: str, grant: str) -> "Granted":
        self = super().__new__(cls, name)
        self.grant = grant
        return self


class Revoked(BaseException):
    """What a transfer to a `Granted` raises in place of returning -1, if its request is over.

    It is no `Exception`, so that it passes the frameworks' handlers, which would blame the peer.
    """


@functools.cache
def warn_unfenced(why: str) -> None:
    log.warning(
        "requests are not fenced, so pages are held as with Mooncake, and a stalled prefill worker "
        "can write to them after they are freed: %s",
        why,
    )

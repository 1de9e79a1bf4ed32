"""What all of `TransferEngine`'s calls share: the session, and codes in place of exceptions."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import pyxfer
from pyxfer.compat._config import log
from pyxfer.compat.mooncake._batches import MalformedError
from pyxfer.compat.mooncake._session import Session

_P = ParamSpec("_P")

FAILURES = (pyxfer.Error, MalformedError)


class Base:
    def __init__(self) -> None:
        self._session: Session | None = None

    @property
    def _open(self) -> Session:
        if session := self._session:
            return session
        raise pyxfer.ClosedError("the engine is not initialized")


def coded(
    default: int, codes: dict[Any, int] | None = None
) -> Callable[[Callable[_P, int]], Callable[_P, int]]:
    """Make a method log a failure, and return its code in `codes`, or else `default`."""

    def decorate(method: Callable[_P, int]) -> Callable[_P, int]:
        @functools.wraps(method)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> int:
            try:
                return method(*args, **kwargs)
            except FAILURES as error:
                code = (codes or {}).get(type(error), default)
                log.error("%s gives %d: %s", method.__name__, code, error)
                return code

        return call

    return decorate

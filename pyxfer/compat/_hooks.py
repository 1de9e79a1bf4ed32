"""Subclasses of a framework's classes, made only if the installed version has what they rely on."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class MissingHookError(Exception):
    """Its text names the method or the attribute."""


class Overrides:
    """Methods for `extend`. Each overrides one that has the same parameters.

    USES: the other methods and attributes that they need.
    """

    USES = ""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def theirs(self) -> Any:
        """`super()`, with the framework's methods."""
        return super()


def extend(base: type, *parts: type[Overrides]) -> type:
    """Return a subclass with the same name, or raise `MissingHookError`."""
    names = _names_in(base)
    for part in parts:
        methods = {name: ours for name, ours in vars(part).items() if inspect.isfunction(ours)}
        missing = [name for name in methods if not _fits(methods[name], getattr(base, name, None))]
        if missing := missing or sorted(set(part.USES.split()) - names):
            raise MissingHookError(f"{base.__name__}.{missing[0]}")
    return type(base.__name__, (*parts, base), {"__module__": parts[0].__module__})


def _fits(ours: Callable[..., Any], theirs: Any) -> bool:
    if not callable(theirs):
        return False
    mine, wanted = inspect.signature(ours).parameters, list(inspect.signature(theirs).parameters)
    named = [name for name, parameter in mine.items() if parameter.kind not in _VARIADIC]
    same_kind = inspect.iscoroutinefunction(ours) == inspect.iscoroutinefunction(theirs)
    return same_kind and named == (wanted if len(named) == len(mine) else wanted[: len(named)])


def _names_in(base: type) -> set[str]:
    """Those of the class, and those that its methods use: instances do not exist yet."""
    members = [member for kind in base.__mro__ for member in vars(kind).values()]
    methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return {*dir(base), *(name for method in methods for name in method.__code__.co_names)}

"""SGLang's Mooncake back end, with each request under a grant."""

import functools
import importlib
from typing import Any

from pyxfer.compat._grants import warn_unfenced
from pyxfer.compat._hooks import MissingHookError, extend

_PACKAGE = "sglang.srt.disaggregation"


@functools.cache
def install() -> None:
    try:
        from sglang.srt.disaggregation.utils import get_kv_class  # noqa: F401
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    except ImportError as error:
        warn_unfenced(f"this SGLang lacks a hook: {error}")
    else:
        HookRegistry.register(f"{_PACKAGE}.utils.get_kv_class", _substitute, HookType.AFTER)


def _substitute(found: Any, *arguments: Any, **keywords: Any) -> Any:
    """Other back ends, those that extend Mooncake's included, stay as they are."""
    is_mooncakes = getattr(found, "__module__", "").startswith(f"{_PACKAGE}.mooncake")
    return _subclasses().get(found, found) if is_mooncakes else found


@functools.cache
def _subclasses() -> dict[type, type]:
    """Both or none, as a server can switch roles."""
    try:
        from pyxfer.compat._sglang.decode import Receiver
        from pyxfer.compat._sglang.prefill import Manager

        theirs = importlib.import_module(f"{_PACKAGE}.mooncake")
        pairs = (theirs.MooncakeKVManager, Manager), (theirs.MooncakeKVReceiver, Receiver)
        return {base: extend(base, overrides) for base, overrides in pairs}
    except (ImportError, AttributeError, MissingHookError) as error:
        warn_unfenced(f"this SGLang lacks a hook: {error}")
        return {}

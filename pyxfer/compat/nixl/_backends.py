"""The back ends that pyxfer serves, and handing an agent to an installed NIXL for any other."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pyxfer.compat.nixl import _errors as errors
from pyxfer.compat.nixl._lists import nixlRegDList, nixlXferDList
from pyxfer.compat.nixl._types import nixl_agent_config, nixlAgentConfig

NETWORK = ("UCX", "LIBFABRIC")
#: The memory types of each.
SERVED = {
    **{name: ["DRAM_SEG", "VRAM_SEG"] for name in NETWORK},
    "POSIX": ["DRAM_SEG", "VRAM_SEG", "FILE_SEG"],
}


@functools.cache
def _installed() -> ModuleType | None:
    """NIXL's `_api`, from the package behind `nixl` that suits torch's CUDA."""
    cuda = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None) or ""
    for package in sorted(["nixl_cu13", "nixl_cu12"], key=lambda name: name[-2:] != cuda[:2]):
        if importlib.util.find_spec(package):
            return importlib.import_module(f"{package}._api")
    return None


@functools.cache
def foreign() -> list[str]:
    """The back ends that only an installed NIXL has."""
    if not (api := _installed()):
        return []
    plugins = api.nixl_agent("plugins", api.nixl_agent_config(backends=[])).get_plugin_list()
    return [name for name in plugins if name not in SERVED]


def lacking(backend: str) -> str:
    where = "neither has the installed NIXL" if _installed() else "NIXL is not installed"
    return f"pyxfer has no back end {backend!r}, only {', '.join(SERVED)}, and {where}"


class nixlAgent:
    """As much of NIXL's raw agent as SGLang's HiCache uses, which puts one into its agent."""

    def __init__(self, name: str, config: nixlAgentConfig) -> None:
        self._config = config

    def getAvailPlugins(self) -> list[str]:
        return [*SERVED, *foreign()]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"pyxfer has no nixlAgent.{name}: use the methods of nixl_agent")


def hand_over(agent: Any, config: nixl_agent_config) -> None:
    """Make `agent` pass every call on to a new agent of the installed NIXL."""
    api: Any = _installed()
    mode = config.sync_mode and api.nixl_thread_sync_t[config.sync_mode.name]
    flags = config.enable_pthread, config.enable_listen, config.port, config.capture_telemetry
    real = api.nixl_agent(
        agent.name, api.nixl_agent_config(*flags, config.num_threads, config.backends, mode)
    )
    for name in set(dir(real)) - {"get_serialized_descs", "deserialize_descs"}:  # those pickle
        if not name.startswith("_"):
            member = getattr(real, name)
            setattr(agent, name, _passing_on(member, api) if callable(member) else member)


def _tuples(descs: Any) -> list[tuple[Any, ...]]:
    return [descs[i] for i in range(descs.descCount())]


def _passing_on(method: Callable[..., Any], api: Any) -> Callable[..., Any]:
    """Callers know descriptor lists and exceptions by our classes, and NIXL by its own."""
    bindings = api.nixlBind

    def theirs(value: Any) -> Any:
        if not isinstance(value, nixlXferDList | nixlRegDList):
            return value
        kind = bindings.nixl_mem_t(int(value.getType()))
        return getattr(bindings, type(value).__name__)(kind, _tuples(value))

    def ours(value: Any) -> Any:
        for kind in nixlXferDList, nixlRegDList:
            if isinstance(value, getattr(bindings, kind.__name__)):
                return kind(int(value.getType()), _tuples(value))
        return value

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return ours(
                method(*map(theirs, arguments), **{k: theirs(v) for k, v in keywords.items()})
            )
        except Exception as error:
            if kind := getattr(errors, type(error).__name__, None):
                raise kind(*error.args) from None
            raise

    return call

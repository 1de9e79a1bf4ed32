"""Follows vLLM's sleep mode, which takes the pages from under registered addresses.

vLLM tells its connectors nothing. The engine notices by itself, but only afterwards: too late for a
copy that is under way, and NICs do not get the new pages. So this hooks vLLM's allocator, which is
already imported wherever a region lies in its pool. Regions are unregistered before their pages go,
and registered again once pages and contents are back.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, Protocol

import pyxfer
from pyxfer.compat._config import log
from pyxfer.compat.mooncake._session import Session

_MODULE = "vllm.device_allocator.cumem"
_NEEDED = attrgetter(
    "CuMemAllocator.sleep",
    "CuMemAllocator.wake_up",
    "create_and_map",
    "unmap_and_release",
    "libcudart.cudaDeviceSynchronize",
)

Handle = tuple[int, int, int, Any]  # vLLM's: an allocation's device, size, address and pages


class Registry(Protocol):
    """What this needs of a `TransferEngine`."""

    _lock: threading.RLock
    _session: Session | None
    _regions: dict[int, pyxfer.Region]
    _asleep: set[pyxfer.Region]

    def _register(self, address: int, length: int, access: Any) -> pyxfer.Region: ...


_lock = threading.Lock()
_registries: weakref.WeakSet[Registry] = weakref.WeakSet()
_hooked: set[object] = set()
_unmapped: dict[int, Handle] = {}  # by address


def follow(registry: Registry) -> None:
    """Call this when it has registered GPU memory."""
    with _lock:
        _registries.add(registry)
        if (module := sys.modules.get(_MODULE)) and module not in _hooked:
            _hooked.add(module)
            _hook(module)


def guard_local_memory(registry: Registry) -> None:
    """A region put aside would pass for unregistered memory, and lose its pages under a copy."""
    if registry._session:
        registry._session.allow_unregistered(not registry._asleep)


def _hook(module: Any) -> None:
    try:
        sleep, wake_up, create_and_map, unmap_and_release, synchronize = _NEEDED(module)
    except AttributeError as error:
        log.warning(
            "pyxfer cannot follow this vLLM's sleep mode (%s): let transfers end before a sleep, "
            "and expect slower RDMA after it",
            error,
        )
        return

    # Every tag, level and partial wake-up comes down to these two, and so does discard().
    def hooked_unmap(handle: Handle) -> None:
        _withdraw([handle])
        unmap_and_release(handle)
        _unmapped[handle[2]] = handle

    def hooked_map(handle: Handle) -> None:
        create_and_map(handle)
        _unmapped.pop(handle[2], None)

    # vLLM saves contents before it unmaps, and restores them after it maps. A peer must not get
    # in between. Either call may also fail halfway.
    @functools.wraps(sleep)
    def hooked_sleep(allocator: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            _withdraw([data.handle for data in allocator.pointer_to_data.values()])
            return sleep(allocator, *args, **kwargs)
        finally:
            _restore(synchronize)

    @functools.wraps(wake_up)
    def hooked_wake_up(allocator: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return wake_up(allocator, *args, **kwargs)
        finally:
            _restore(synchronize)

    module.unmap_and_release, module.create_and_map = hooked_unmap, hooked_map
    module.CuMemAllocator.sleep, module.CuMemAllocator.wake_up = hooked_sleep, hooked_wake_up


def _overlaps(region: pyxfer.Region, handles: Iterable[Handle]) -> bool:
    start, end = region.address, region.address + region.nbytes
    return any(address < end and start < address + size for _, size, address, *_ in handles)


def _each_registry() -> list[Registry]:
    with _lock:
        return list(_registries)


def _withdraw(handles: list[Handle]) -> None:
    for registry in _each_registry():
        with registry._lock:
            for region in registry._regions.values():
                if region in registry._asleep or not _overlaps(region, handles):
                    continue
                registry._asleep.add(region)
                guard_local_memory(registry)
                try:
                    region.unregister()
                except pyxfer.StillMappedError as error:  # safe: the peer holds the pages it maps
                    log.warning("vLLM's sleep frees %r only when a peer lets go: %s", region, error)


def _restore(synchronize: Callable[[], None]) -> None:
    for registry in _each_registry():
        with registry._lock:
            registry._asleep &= set(registry._regions.values())  # less those unregistered since
            for region in sorted(registry._asleep, key=attrgetter("address")):
                if _overlaps(region, _unmapped.values()):
                    continue
                synchronize()  # a copy from pageable memory returns before its bytes arrive
                try:
                    fresh = registry._register(region.address, region.nbytes, region.access)
                except pyxfer.Error as error:
                    log.error("%r stays unregistered until vLLM's next wake-up: %s", region, error)
                else:
                    registry._regions[region.address] = fresh
                    registry._asleep.remove(region)
            guard_local_memory(registry)

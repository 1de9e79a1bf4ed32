"""Notices when torch tensors get other memory, and finds where they are now.

A state_dict holds aliases, which stay behind after `param.data = ...`. Nothing leads from an alias
back to its parameter, so the parameters and buffers that share its memory are searched for once.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pyxfer._errors import StaleError
from pyxfer._memory import is_tensor
from pyxfer._weights._state_dict import is_dtensor

_FROZEN_BY_PYTHON = 1000  # some versions of it start with a few hundred frozen objects


class _Owner:
    """A tensor as it was, and how to see it as it is. `slot` is where a module keeps it."""

    __slots__ = ("address", "is_sharded", "slot", "storage", "tensor", "was")

    def __init__(self, tensor: Any, slot: tuple[Any, str, str] | None = None) -> None:
        self.tensor, self.slot, self.is_sharded = tensor, slot, is_dtensor(tensor)
        self.was = _local(tensor).detach()
        self.storage = self.was.untyped_storage()
        self.address = self.storage.data_ptr()

    def now(self) -> Any:
        tensor = self.tensor
        if self.slot and (module := self.slot[0]()) is not None:
            found = module.__dict__[self.slot[1]].get(self.slot[2])
            # For a while, FSDP puts an unsharded parameter in the place of the real one.
            if found is not None and not (self.is_sharded and _mesh(found) is not _mesh(tensor)):
                tensor = found
        return _local(tensor) if self.is_sharded else tensor

    def has_moved(self) -> bool:
        try:
            return not self.now().is_set_to(self.was) or self.storage.data_ptr() != self.address
        except RuntimeError:  # it is on the meta device now
            return True

    def follow(self, view: Any) -> Any:
        """Where a view of the old memory is in the new, or None if that cannot be said."""
        was, now = self.was, self.now().detach()
        if (now.shape, now.dtype) != (was.shape, was.dtype):
            return None
        if view.is_set_to(was) and view.dtype == was.dtype:
            return now
        ours, theirs = _bytes_in_storage(was), _bytes_in_storage(view)
        is_within = ours[0] <= theirs[0] and theirs[1] <= ours[1]
        if not (is_within and view.dtype == was.dtype and now.stride() == was.stride()):
            return None
        shift = now.storage_offset() - was.storage_offset()
        return now.as_strided(view.shape, view.stride(), view.storage_offset() + shift)


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _mesh(tensor: Any) -> Any:
    return getattr(tensor, "device_mesh", None)


def _bytes_in_storage(tensor: Any) -> tuple[int, int]:
    first, size = tensor.storage_offset(), tensor.element_size()
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * size, (first + reach + 1) * size


def _all_objects() -> list[Any]:
    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        return gc.get_objects()
    gc.collect()  # Servers freeze their heap, which hides it. Garbage must not join it.
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()


def _parameters_and_buffers() -> Iterator[tuple[Any, tuple[Any, str, str] | None]]:
    nn, objects, in_modules = sys.modules["torch"].nn, _all_objects(), set()
    kinds = set(map(type, objects))
    modules = {kind for kind in kinds if issubclass(kind, nn.Module)}
    parameters = {kind for kind in kinds if issubclass(kind, nn.Parameter)}
    for module in [one for one in objects if type(one) in modules]:
        for table in "_parameters", "_buffers":
            for key, tensor in list(module.__dict__.get(table, {}).items()):
                in_modules.add(id(tensor))
                yield tensor, (weakref.ref(module), table, key)
    yield from (
        (one, None) for one in objects if type(one) in parameters and id(one) not in in_modules
    )


class Owners:
    """`values` are a state_dict's."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._given = {
            name: _Owner(value)
            for name, value in values.items()
            if is_tensor(value) and _local(value).numel()
        }
        self._by_storage: dict[int, list[_Owner]] = {
            one.address: [] for one in self._given.values()
        }
        for tensor, slot in _parameters_and_buffers() if self._given else ():
            with contextlib.suppress(RuntimeError, ValueError):  # it is sparse, lazy or wrapped
                local = _local(tensor)
                if is_tensor(local) and local.numel():
                    owners = self._by_storage.get(local.untyped_storage().data_ptr())
                    if owners is not None:
                        owners.append(_Owner(tensor, slot))
        self._all = [*self._given.values()]
        self._all += [owner for owners in self._by_storage.values() for owner in owners]

    def have_moved(self) -> bool:
        return any(map(_Owner.has_moved, self._all))

    def followed(self) -> dict[str, Any]:
        """The state_dict as it is now, with local tensors in place of DTensors."""
        values = {name: _local(value) for name, value in self._values.items()}
        tables = {
            address: np.array([(*_bytes_in_storage(one.was), one.has_moved()) for one in owners]).T
            for address, owners in self._by_storage.items()
            if owners
        }
        for name, given in self._given.items():
            if given.address not in tables or given.has_moved():
                continue
            (starts, stops, moved), (start, stop) = (
                tables[given.address],
                _bytes_in_storage(given.was),
            )
            meets = np.flatnonzero((starts < stop) & (stops > start))
            if not moved[meets].any():
                continue
            owners = (self._by_storage[given.address][number] for number in meets)
            first, *others = (owner.follow(given.was) for owner in owners)
            if first is None or not all(x is not None and x.is_set_to(first) for x in others):
                raise StaleError(
                    f"the parameter behind {name!r} has other memory now, and of another shape, "
                    "type or layout: close these Weights, and make new ones"
                )
            values[name] = first
        return values

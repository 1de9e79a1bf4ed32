"""A rank's tensors in registered memory, and copies within this process."""

from __future__ import annotations

import contextlib
import importlib
import sys
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyxfer._errors import InvalidError
from pyxfer._memory import describe, hold_storage, is_tensor
from pyxfer._region import Region, register
from pyxfer._view import Memory, spans
from pyxfer._weights._boxes import Numbers, with_axes
from pyxfer._weights._grids import Side
from pyxfer._weights._layout import Layout, table

if TYPE_CHECKING:
    from pyxfer._engine import Engine


def unregister(regions: Sequence[Region]) -> None:
    with contextlib.ExitStack() as stack:  # all of them, even if one is still mapped
        for region in regions:
            stack.callback(region.unregister)


def gpu_of(view: Memory) -> Any:
    """torch's device, or None."""
    return view.owner.device if is_tensor(view.owner) and view.owner.is_cuda else None


class Placement:
    """`addresses` has a row for each tensor: its region's key, the offset that the first element of
    the full tensor would have, and its strides.

    Memory that is not `is_public` is hidden from peers, and torch may still resize it.
    """

    def __init__(
        self, engine: Engine, layout: Layout, views: list[Memory], is_public: bool
    ) -> None:
        self.views, self.is_public = views, is_public
        self.devices = [gpu_of(view) for view in views]
        self.gpus = set(self.devices) - {None}
        self.regions: list[Region] = []
        self.is_opaque = np.zeros(len(views), bool)  # on a GPU, and not torch's
        keys, offsets = [0] * len(views), [0] * len(views)
        self._starts = np.zeros(len(views), np.int64)
        try:
            for span, numbers in spans(views):
                region = self._register(engine, span, numbers)
                for number in numbers:
                    keys[number], offsets[number] = region._key, views[number].address - span.start
                    self._starts[number] = span.start
                    self.is_opaque[number] = region.memory == "cuda" and not self.devices[number]
        except BaseException:
            self.close()
            raise
        strides = table((view.strides for view in views), layout.axes, 0)
        origins = offsets - (layout.holding[0] * strides).sum(axis=1)
        self.addresses = np.column_stack(
            [np.array(keys, np.uint64).view(np.int64), origins, strides]
        )
        self.record: Region | None = None  # of `addresses`, for peers
        if is_public:
            self.record = engine.register(self.addresses.tobytes())
            self.regions.append(self.record)

    def _register(self, engine: Engine, span: range, numbers: list[int]) -> Region:
        owners = [self.views[number].owner for number in numbers]
        if self.is_public:
            owners += [hold_storage(owner) for owner in owners if is_tensor(owner)]
        read_only = any(self.views[number].read_only for number in numbers)
        access = None if self.is_public else "local"
        region = register(engine, span.start, len(span), None, access, read_only, owners, True)  # type: ignore[arg-type]
        self.regions.append(region)
        if self.devices[numbers[0]] and region.memory != "cuda":
            region._refuse_unknown_gpu()
        return region

    def absolute(self, tensors: Numbers, start: Numbers) -> Side:
        """As `locate`, with addresses for offsets."""
        side = locate(self.addresses, tensors, start)
        return side._replace(base=side.base + self._starts[tensors])

    def close(self) -> None:
        self.views = []  # an update's result may outlive this, and must not hold the memory
        unregister(self.regions)


def locate(addresses: Numbers, tensors: Numbers, start: Numbers) -> Side:
    """Where the boxes that have these first corners lie."""
    rows = addresses[tensors]
    strides = with_axes(rows[:, 2:], start.shape[1], 0)
    return Side(rows[:, 0], rows[:, 1] + (start * strides).sum(axis=1), strides)


def numpy_dtype(name: str) -> Any:
    if name.startswith(("bfloat", "float8")):
        try:
            return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
        except (ImportError, AttributeError):
            raise InvalidError(f"NumPy casts {name} only with the package ml_dtypes") from None
    return np.dtype(name)


def _raw(itemsize: int) -> str:
    return f"<u{itemsize}" if itemsize in (1, 2, 4, 8) else f"|V{itemsize}"


def as_array(view: Memory) -> Any:
    """Its torch tensor, or else its host memory as NumPy's raw elements."""
    if is_tensor(view.owner):
        return view.owner
    interface = {"shape": view.shape, "strides": view.strides, "typestr": _raw(view.itemsize)}
    holder = types.SimpleNamespace(owner=view.owner)
    holder.__array_interface__ = interface | {"data": (view.address, view.read_only), "version": 3}
    return np.asarray(holder)


def twin(view: Memory) -> Memory:
    """New memory for the same elements. It is on the same GPU if torch can put it there."""
    if is_tensor(view.owner):
        return describe(sys.modules["torch"].empty_like(view.owner, device=view.owner.device))
    return describe(np.empty_like(as_array(view)))._replace(dtype=view.dtype)


def copy(destination: Any, source: Any) -> None:
    """Between two results of `as_array`, or views of them. A GPU only queues it."""
    if is_tensor(source):
        with sys.modules["torch"].inference_mode():  # or else it refuses tensors made in that mode
            destination.copy_(source)
    else:
        with np.errstate(all="ignore"):
            np.copyto(destination, source, casting="unsafe")


def are_equal(first: Memory, second: Memory) -> bool:
    """Bit for bit, so that NaN equals NaN."""
    if not (is_tensor(first.owner) or is_tensor(second.owner)):
        return bool(np.array_equal(as_array(first), as_array(second)))
    if not (is_tensor(first.owner) and is_tensor(second.owner)):
        return False
    torch = sys.modules["torch"]
    raw = getattr(torch, f"int{8 * first.itemsize}", first.owner.dtype)
    ours, theirs = first.owner.view(raw), second.owner.view(raw)
    return ours.device == theirs.device and bool(torch.equal(ours, theirs))

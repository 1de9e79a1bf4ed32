"""From a state_dict as the user has it to local tensors, each with its place in the whole."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pyxfer._errors import InvalidError, InvalidTypeError
from pyxfer._memory import describe, is_instance, is_tensor
from pyxfer._native import unsigned
from pyxfer._view import Memory
from pyxfer._weights._layout import Layout, Shard, listing

Place = tuple[tuple[int, ...], tuple[int, ...]]  # the offset, and the full shape


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


class StateDict(NamedTuple):
    """Tied tensors count as one. The order is that of the names, so all ranks agree on it."""

    layout: Layout
    views: list[Memory]  # a torch tensor's `owner` is an alias that nobody else can move
    places: dict[str, Place]
    ranks: int  # the size of the largest device mesh, or 0


def read(values: Mapping[str, Any], shards: Mapping[str, Any], is_partial: bool) -> StateDict:
    if odd := [name for name in values if not isinstance(name, str)]:
        raise InvalidTypeError(f"the state_dict's names must be str, not {type(odd[0]).__name__}")
    if unknown := [repr(name) for name in shards if name not in values]:
        raise InvalidError(f"shards names what the state_dict lacks: {listing(unknown, ', ')}")
    if not values:
        raise InvalidError("the state_dict is empty")
    found: dict[object, tuple[Shard, list[str]]] = {}
    views, places, ranks = [], {}, 0
    for name in sorted(values):
        try:
            view, place = _read_one(value := values[name], shards.get(name))
        except InvalidError as error:
            raise type(error)(f"{name!r}: {error}") from None
        places[name] = place
        ranks = max(ranks, value.device_mesh.size()) if is_dtensor(value) else ranks
        key = name if 0 in view.shape else (view[:5], place)
        if key not in found:
            names: list[str] = []
            shard = Shard(names, view.dtype, view.itemsize, place[1], place[0], view.shape)
            found[key] = shard, names
            views.append(view)
        found[key][1].append(name)
    return StateDict(Layout([one[0] for one in found.values()], is_partial), views, places, ranks)


def _read_one(value: Any, entry: Any) -> tuple[Memory, Place]:
    if is_dtensor(value):
        if entry is not None:
            raise InvalidError("a DTensor knows its place, so it takes no entry in shards")
        offset, shape = _box(value)
        view = _view(value._local_tensor)
        if view.shape != shape:
            if view.nbytes or math.prod(shape):
                raise InvalidError(
                    f"its local shape is {view.shape}, but its placements give {shape}: pass its "
                    "to_local(), with an entry in shards"
                )
            view = _view(view.owner.reshape(shape))
        return view, (offset, tuple(value.shape))
    view = _view(value)
    if entry is None:
        return view, ((0,) * len(view.shape), view.shape)
    offset, full = _parse(entry)
    if not len(offset) == len(full) == len(view.shape) or any(
        start + size > end for start, size, end in zip(offset, view.shape, full, strict=True)
    ):
        raise InvalidError(f"a shard of shape {view.shape} at {offset} does not fit in {full}")
    return view, (offset, full)


def _view(value: Any) -> Memory:
    if isinstance(value, np.generic):  # it cannot change, and has no lasting address
        return describe(np.array(value))._replace(read_only=True)
    if not is_tensor(value):
        return describe(value)
    if value.is_quantized or hasattr(value, "__tensor_flatten__"):
        raise InvalidTypeError("it is made of several tensors: pass those, under their own names")
    view = describe(value.detach())
    reach = value.storage_offset() * view.itemsize + len(view.extent)
    if view.nbytes and value.untyped_storage().nbytes() < reach:
        raise InvalidError(
            "its storage has been freed, as FSDP does with an unsharded parameter: pass the "
            "model's state_dict(), which has the shards"
        )
    return view


def _parse(entry: Any) -> Place:
    try:
        offset, full = entry
        full = tuple(unsigned(size, "the full shape", 62) for size in np.atleast_1d(full))
    except (TypeError, ValueError):
        raise InvalidTypeError(
            f"its entry in shards is {entry!r:.80}, but must be (offset, full_shape)"
        ) from None
    if np.ndim(offset) == 0:  # along the first axis
        offset = (offset, *[0] * len(full))[: len(full)]
    return tuple(unsigned(start, "its offset", 62) for start in offset), full


def _box(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offset and the shape of a DTensor's shard."""
    mesh, placements = tensor.device_mesh, tensor.placements
    offset, shape = [0] * tensor.ndim, list(tensor.shape)
    if (coordinate := mesh.get_coordinate()) is None:  # this rank is not in the mesh
        if not shape:
            raise InvalidError("it is a scalar on a mesh that this rank is not in")
        return tuple(offset), (0,) * len(shape)
    if any(one.is_partial() for one in placements):
        raise InvalidError("its placement is Partial, so no rank has its values: redistribute it")
    cuts = [(level, one) for level, one in enumerate(placements) if not one.is_replicate()]
    # FSDP cuts what tensor parallelism has cut before it, though it comes first in the mesh.
    plain = [cut for cut in cuts if getattr(cut[1], "split_factor", 1) == 1]
    for level, one in plain + [cut for cut in reversed(cuts) if cut not in plain]:
        later = math.prod(mesh.size(n) for n, other in cuts if n > level and other.dim == one.dim)
        if getattr(one, "split_factor", 1) not in (1, later):
            raise InvalidError(f"with the placements {placements}, its shard is not one block")
        step = -(-shape[one.dim] // mesh.size(level))
        start = min(step * coordinate[level], shape[one.dim])
        offset[one.dim] += start
        shape[one.dim] = min(step, shape[one.dim] - start)
    return tuple(offset), tuple(shape)

"""Where each element of a cache lies, and the record of that which peers read."""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from pyxfer._errors import InvalidError, InvalidTypeError
from pyxfer._memory import describe
from pyxfer._view import Memory

_AXES = ("page", "token", "head", "dim", "kv")
MAX_RECORD = 4 << 20  # bytes; a tensor takes about 170
_VERSION = 1
# Release 1.0 would pair a stage's layers with the wrong ones, and cannot see regions that overlap.
# It refuses these, and quotes them.
_STAGE_VERSION, _OVERLAP_VERSION = "1+first_layer", "1+overlap"
_VERSIONS = _VERSION, _STAGE_VERSION, _OVERLAP_VERSION


class Part(NamedTuple):
    """One layer's K, V or latent cache."""

    region: int  # its key
    offset: int
    dtype: str
    itemsize: int
    width: int  # the size of `dim`
    page: int  # this and the rest are strides in bytes; 0 along an axis of size 1
    token: int
    head: int
    dim: int


class Layout(NamedTuple):
    pages: int
    page_size: int
    first_head: int
    heads: int
    layers: list[list[Part]]
    first_layer: int | None = None  # None unless it is a pipeline stage

    @property
    def layer_numbers(self) -> range:
        """In the whole model."""
        return range(self.first_layer or 0, (self.first_layer or 0) + len(self.layers))

    def encode(self, overlaps: bool) -> bytes:
        version = _STAGE_VERSION if self.first_layer else _OVERLAP_VERSION if overlaps else _VERSION
        layers = [[part._asdict() for part in parts] for parts in self.layers]
        return json.dumps({"version": version, **self._asdict(), "layers": layers}).encode()


def decode(record: bytes) -> Layout:
    """Read a peer's record. Later releases may add members to it."""
    try:
        found = json.loads(record)
        version = found["version"]
        if version in _VERSIONS:
            layers = [
                [Part(*(part[name] for name in Part._fields)) for part in parts]
                for parts in found["layers"]
            ]
            sizes = found["pages"], found["page_size"], found["first_head"], found["heads"]
            layout = Layout(*sizes, layers, found.get("first_layer"))
            if _is_sound(layout):
                return layout
    except (ValueError, LookupError, TypeError, RecursionError):
        version = _VERSION
    if version in _VERSIONS:
        raise InvalidError("its region holds no description of a KVCache")
    raise InvalidError(f"it is described in format {version!r:.20}: upgrade pyxfer here")


def _is_sound(layout: Layout) -> bool:
    parts = [part for layer in layout.layers for part in layer]
    sizes = [*layout[:4], *(number for part in parts for number in (part.offset, *part[3:]))]
    sizes += [] if layout.first_layer is None else [layout.first_layer]
    return (
        all(type(number) is int and 0 <= number < 1 << 56 for number in sizes)
        and all(type(part.region) is int and 0 < part.region < 1 << 64 for part in parts)
        and min(layout.pages, layout.page_size, layout.heads) > 0
        and len({_rhythm(part) for part in parts}) == 1
    )


def _rhythm(part: Part) -> tuple[int, int]:
    """The ratio of page stride to token stride. One array of indexes serves parts that share it."""
    step = math.gcd(part.page, part.token) or 1
    return part.page // step, part.token // step


def parse_axes(axes: str) -> list[str]:
    if not isinstance(axes, str):
        raise InvalidTypeError('axes must be text, such as "page token head dim"')
    names = axes.lower().replace(",", " ").split()
    if len(set(names)) < len(names) or not {"page", "dim"} <= set(names) <= set(_AXES):
        raise InvalidError(
            f"axes is {axes!r:.80}, but must name `page` and `dim`, and may name `token`, `head` "
            "and `kv`, each once"
        )
    return names


def _tensors(layer: Any) -> Iterable[Any]:
    return layer if isinstance(layer, tuple | list) and not isinstance(layer, Memory) else [layer]


def describe_layers(layers: Iterable[Any], axes: list[str]) -> list[list[Memory]]:
    """Return each layer's tensors: one, or K and V."""
    described = [
        [one if isinstance(one, Memory) else describe(one) for one in _tensors(layer)]
        for layer in layers
    ]
    if not described or not all(described):
        raise InvalidError("a cache needs at least one layer, and a layer at least one tensor")
    for index, tensors in enumerate(described):
        for tensor in tensors:
            if len(tensor.shape) != len(axes) or 0 in tensor.shape:
                raise InvalidError(
                    f"layer {index} has a tensor of shape {tensor.shape}, but must have one "
                    f"nonzero size for each of the axes `{' '.join(axes)}`"
                )
            if tensor.repeats or tensor.extent.start < tensor.address:
                raise InvalidError(
                    f"layer {index} has a tensor that is reversed, broadcast or overlaps itself: "
                    f"its shape is {tensor.shape}, and its strides in bytes are {tensor.strides}"
                )
    return described


def build(
    layers: list[list[Memory]],
    axes: list[str],
    first_head: int,
    positions: dict[int, tuple[int, int]],
) -> Layout:
    """`positions` gives the region's key and the offset in it, by a tensor's address."""
    geometry: list[int] = []
    result: list[list[Part]] = []
    for index, tensors in enumerate(layers):
        result.append([])
        for tensor in tensors:
            sizes = dict.fromkeys(_AXES, 1) | dict(zip(axes, tensor.shape, strict=True))
            given = dict(zip(axes, tensor.strides, strict=True))
            *strides, gap = (given[axis] if sizes[axis] > 1 else 0 for axis in _AXES)
            if sizes["kv"] > 2:
                raise InvalidError(
                    f"the `kv` axis of layer {index} has {sizes['kv']} entries, not 2"
                )
            own = [sizes["page"], sizes["token"], sizes["head"]]
            if own != (geometry := geometry or own):
                raise InvalidError(
                    f"layer {index} has {own} pages, tokens a page and heads, but layer 0 has "
                    f"{geometry}: make a KVCache for each kind of layer"
                )
            key, offset = positions[tensor.address]
            for half in range(sizes["kv"]):
                element = tensor.dtype, tensor.itemsize, sizes["dim"]
                result[-1].append(Part(key, offset + half * gap, *element, *strides))
                if _rhythm(result[-1][-1]) != _rhythm(result[0][0]):
                    raise InvalidError(
                        f"layer {index} has a tensor whose pages and tokens are not laid out like "
                        "those of the first: make a KVCache for each kind of tensor"
                    )
    return Layout(geometry[0], geometry[1], first_head, geometry[2], result)

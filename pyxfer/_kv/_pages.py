"""The arguments that choose pages, tokens and layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyxfer._arrays import as_numpy, uint64_array
from pyxfer._errors import InvalidError, InvalidTypeError, OutOfRangeError
from pyxfer._kv._plan import Plan, shared
from pyxfer._native import unsigned
from pyxfer._submit import Batch, grid_batch

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


class Selection(NamedTuple):
    """What a call moves, as far as it can be checked without the peer's layout."""

    writes: bool
    pages: NDArray[np.int64]
    remote_pages: NDArray[np.int64]
    tokens: range | None
    layers: range

    def batch(self, plan: Plan) -> Batch:
        here, there, local, remote = self.pages, self.remote_pages, plan.local, plan.remote
        check_exist(there, "remote_pages", remote.pages)
        tokens = token_range(
            self.tokens, len(here) * local.page_size, len(there) * remote.page_size
        )
        target, size = (there, remote.page_size) if self.writes else (here, local.page_size)
        check_distinct(target, tokens, size)
        layers = shared("layer", self.layers, remote.layer_numbers)
        table, rows, remote_rows = plan.grid(here, there, tokens, layers)
        return grid_batch(table, uint64_array(rows, "pages"), uint64_array(remote_rows, "pages"))


def page_list(pages: ArrayLike, what: str) -> NDArray[np.int64]:
    """A copy, as the caller may reuse its array before the peer's layout is known."""
    numbers: NDArray[np.int64] = as_numpy(uint64_array(pages, what)).astype(np.int64)
    return numbers


def check_exist(pages: NDArray[np.int64], what: str, count: int) -> None:
    numbers = pages.view(np.uint64)
    if len(numbers) and numbers[worst := numbers.argmax()] >= count:
        raise OutOfRangeError(
            f"{what}[{worst}] is {numbers[worst]}, but that cache has pages 0 to {count - 1}"
        )


def check_distinct(pages: NDArray[np.int64], tokens: range, page_size: int) -> None:
    ordered = np.sort(pages[tokens.start // page_size : -(-tokens.stop // page_size)])
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise InvalidError(f"page {repeated[0]} is named twice as a destination")


def _number(value: Any, what: str) -> int:
    if isinstance(value, slice | list | tuple):
        raise InvalidTypeError(f"{what} must be an integer or a range, such as range(0, 4)")
    return unsigned(value, what)


def _layer_choice(layers: int | range | None, held: range) -> range:
    if layers is None or isinstance(layers, range):
        return held if layers is None else layers
    return range(layer := _number(layers, "layers"), layer + 1)


def layers_among(layers: int | range | None, held: range) -> range:
    """Those that a call names and that exist, even if it names others too."""
    layers = _layer_choice(layers, held)
    return range(max(layers.start, held.start), min(layers.stop, held.stop))


def layer_range(layers: int | range | None, held: range) -> range:
    layers = _layer_choice(layers, held)
    if layers.step != 1 or not held.start <= layers.start < layers.stop <= held.stop:
        hint = ", as they are numbered in the whole model" if held.start else ""
        raise OutOfRangeError(f"layers is {layers}, but must be consecutive ones in {held}{hint}")
    return layers


def token_choice(tokens: int | range | None) -> range | None:
    if tokens is None or isinstance(tokens, range):
        return tokens
    return range(_number(tokens, "tokens"))


def token_range(tokens: range | None, room: int, remote_room: int | None = None) -> range:
    """`room` is what the pages hold."""
    holds = f"`pages` hold {room} tokens"
    if remote_room is None:
        remote_room = room
    else:
        holds += f" and `remote_pages` {remote_room}"
    if tokens is None:
        if room != remote_room:
            raise InvalidError(f"{holds}: say how many to move with tokens=")
        return range(room)
    if tokens.step != 1 or not 0 <= tokens.start <= tokens.stop <= min(room, remote_room):
        raise OutOfRangeError(f"tokens is {tokens}, but must be consecutive and fit: {holds}")
    return tokens

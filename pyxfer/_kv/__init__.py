"""A paged KV cache that moves by page index, whatever its layout on either side."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from pyxfer import _native
from pyxfer._arrays import as_numpy, uint64_array
from pyxfer._errors import (
    ClosedError,
    InvalidError,
    InvalidTypeError,
    LimitError,
    NotFoundError,
    OutOfRangeError,
)
from pyxfer._kv import _layout
from pyxfer._kv._plan import Plan
from pyxfer._native import lib, unsigned
from pyxfer._region import Region, register, torch_gpus
from pyxfer._submit import READ, WRITE, grid_batch
from pyxfer._view import Memory

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray
    from typing_extensions import Unpack

    from pyxfer._engine import Engine
    from pyxfer._options import Options
    from pyxfer._peer import Peer
    from pyxfer._transfer import Arrival, Transfer

_MAX_RECORD = 4 << 20  # bytes; a tensor takes about 170


class KVCache:
    """One rank's paged KV cache, registered with an engine and described to its peers.

    layers: for each layer one tensor, or the pair (K, V). Any strided view will do.
    axes: the names of a tensor's axes, in order, out of `page`, `token`, `head`, `dim` and `kv`.
    first_head: the model-wide number of this rank's first KV head.
    name: the peer's cache must have the same. It is also the name of a region.
    """

    def __init__(
        self,
        engine: Engine,
        layers: Iterable[Any],
        *,
        axes: str = "page token head dim",
        first_head: int = 0,
        name: str = "kv-cache",
    ) -> None:
        names, first_head = _layout.parse_axes(axes), unsigned(first_head, "first_head", 32)
        tensors = _layout.describe_layers(layers, names)
        self._engine, self._name = engine, name
        self._regions: list[Region] = []
        self._plans: weakref.WeakKeyDictionary[Peer, tuple[int, Plan]] = weakref.WeakKeyDictionary()
        self._arrivals: dict[int, Arrival] = {}
        self._prune_at = 64
        self._lock = threading.Lock()  # for the arrivals
        self._closed = False
        try:
            positions = self._register([tensor for layer in tensors for tensor in layer])
            self._layout = _layout.build(tensors, names, first_head, positions)
            if len(record := self._layout.encode()) > _MAX_RECORD:
                raise LimitError(f"{len(tensors)} layers are too many to describe in 4 MiB")
            self._regions.append(engine.register(record, name=name))
        except BaseException:
            self.close()
            raise

    def _register(self, tensors: list[Memory]) -> dict[int, tuple[int, int]]:
        """Give tensors that interleave one region. Return key and offset by a tensor's address."""
        groups: list[tuple[range, list[Memory]]] = []
        for tensor in sorted(tensors, key=lambda tensor: tensor.address):
            span, members = _layout.extent(tensor), list[Memory]()
            if groups and span.start < groups[-1][0].stop:
                earlier, members = groups.pop()
                span = range(earlier.start, max(earlier.stop, span.stop))
            members.append(tensor)
            groups.append((span, members))
        positions: dict[int, tuple[int, int]] = {}
        for span, members in groups:
            read_only, owner = any(tensor.read_only for tensor in members), members[0].owner
            region = register(self._engine, span.start, len(span), None, None, read_only, owner)
            self._regions.append(region)
            positions |= {one.address: (region._key, one.address - span.start) for one in members}
        return positions

    def send(
        self,
        peer: Peer,
        pages: ArrayLike,
        remote_pages: ArrayLike,
        *,
        tokens: int | range | None = None,
        layers: int | range | None = None,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to copy a sequence from `pages` here to `remote_pages` in the peer's cache.

        The heads that both caches hold are moved. The first call for a peer waits for its layout.

        tokens: how many tokens, or which, counted from the start of the first page. By default
            all, and then both lists of pages must hold equally many.
        layers: one layer or a range; by default all.

        The options are those of `Peer.write`. With a `request`, `more` is by default true unless
        this call reaches the last layer, so layers can be sent in order as they are computed.
        """
        return self._move(WRITE, peer, pages, remote_pages, tokens, layers, options)

    def fetch(
        self,
        peer: Peer,
        pages: ArrayLike,
        remote_pages: ArrayLike,
        *,
        tokens: int | range | None = None,
        layers: int | range | None = None,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to copy from the peer's `remote_pages` to `pages`. The arguments are `send`'s."""
        return self._move(READ, peer, pages, remote_pages, tokens, layers, options)

    def expect(self, request: int, *, senders: int = 1, timeout: float | None = None) -> Arrival:
        """Expect a request, as `Engine.expect` does, and remember it for `revoke`.

        A request id belongs to the engine, so `senders` counts each cache of each sending rank.
        """
        request, arrival = unsigned(request, "request"), None
        try:
            with self._lock:
                if len(self._arrivals) >= self._prune_at:
                    self._arrivals = {n: one for n, one in self._arrivals.items() if not one.done()}
                    self._prune_at = 2 * len(self._arrivals) + 64
                arrival = self._engine.expect(request, senders=senders, timeout=timeout)
                self._arrivals[request] = arrival
        except BaseException:
            if arrival:
                arrival.revoke()
            raise
        return arrival

    def revoke(self, request: int) -> bool:
        """Give up a request of `expect`. On return its pages are left alone, and can be reused.

        Returns False if the request is unknown, or had already ended in another way.
        """
        with self._lock:
            arrival = self._arrivals.get(unsigned(request, "request"))
        return arrival is not None and arrival.revoke()

    def close(self) -> None:
        """Revoke its requests and unregister its memory. On return nothing writes to it."""
        self._closed = True
        for request in list(self._arrivals):
            self.revoke(request)
        with contextlib.ExitStack() as stack:  # all of them, even if one is still mapped
            for region in self._regions:
                stack.callback(region.unregister)

    def __enter__(self) -> KVCache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        layout = self._layout
        return (
            f"<pyxfer.KVCache {self._name!r}: {len(layout.layers)} layers, "
            f"{layout.pages} pages of {layout.page_size} tokens>"
        )

    def _move(
        self,
        direction: int,
        peer: Peer,
        pages: ArrayLike,
        remote_pages: ArrayLike,
        tokens: int | range | None,
        layers: int | range | None,
        options: Options,
    ) -> Transfer:
        if self._closed:
            raise ClosedError("the cache is closed")
        if getattr(peer, "_engine", None) is not self._engine:
            raise InvalidError("peer must come from connect() of this cache's engine")
        layers = _layer_range(layers, len(self._layout.layers))
        if options.get("request") is not None:
            options.setdefault("more", layers.stop < len(self._layout.layers))
        plan, writes = self._plan(peer, options), direction == WRITE
        here = _page_list(pages, "pages", plan.local.pages)
        there = _page_list(remote_pages, "remote_pages", plan.remote.pages)
        tokens = _token_range(
            tokens, len(here) * plan.local.page_size, len(there) * plan.remote.page_size
        )
        target, size = (there, plan.remote.page_size) if writes else (here, plan.local.page_size)
        _check_distinct(target[tokens.start // size : -(-tokens.stop // size)])
        table, rows, remote_rows = plan.grid(here, there, tokens, layers)
        batch = grid_batch(table, uint64_array(rows, "pages"), uint64_array(remote_rows, "pages"))
        return peer._submitter.submit(direction, batch, options, torch_gpus(self._regions))

    def _plan(self, peer: Peer, options: Options) -> Plan:
        """Return the plan for the cache that the peer has now, which a restart changes."""
        timeout, priority = options.get("timeout"), options.get("priority")
        if not peer.connected:
            peer.ping(timeout=timeout).wait()
        known, info = self._plans.get(peer), _native.struct("pyxfer_region_info")
        name = _native.encode(self._name, "name")
        missing = lib.pyxfer_peer_find_region(peer._handle, name, info)
        if known and not missing and info.key == known[0]:
            return known[1]
        who = f"the cache {self._name!r} of {peer.name or peer.address!r}"
        try:
            remote = peer.region(self._name, timeout=timeout)
        except NotFoundError:
            raise NotFoundError(f"{who} does not exist: that engine must make it first") from None
        record = bytearray(min(remote.nbytes, _MAX_RECORD))
        local = self._engine.register(record, access="local")
        try:
            peer.read(local, remote, 0, 0, len(record), timeout=timeout, priority=priority).wait()
            local.unregister()
        except BaseException:  # unlike a `with` block, this leaves Ctrl-C no gap
            local.unregister()
            raise
        try:
            plan = Plan(self._layout, _layout.decode(bytes(record)))
        except InvalidError as error:
            raise InvalidError(f"{who} does not fit this one: {error}") from None
        self._plans[peer] = remote._key, plan
        return plan


def _page_list(pages: ArrayLike, what: str, count: int) -> NDArray[np.int64]:
    numbers: NDArray[np.uint64] = as_numpy(uint64_array(pages, what))
    if len(numbers) and numbers[worst := numbers.argmax()] >= count:
        raise OutOfRangeError(
            f"{what}[{worst}] is {numbers[worst]}, but that cache has pages 0 to {count - 1}"
        )
    return numbers.view(np.int64)


def _check_distinct(pages: NDArray[np.int64]) -> None:
    ordered = np.sort(pages)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise InvalidError(f"page {repeated[0]} is named twice as a destination")


def _number(value: Any, what: str) -> int:
    if isinstance(value, slice | list | tuple):
        raise InvalidTypeError(f"{what} must be an integer or a range, such as range(0, 4)")
    return unsigned(value, what)


def _layer_range(layers: int | range | None, count: int) -> range:
    if layers is None:
        return range(count)
    if not isinstance(layers, range):
        layers = range(layer := _number(layers, "layers"), layer + 1)
    if layers.step != 1 or not 0 <= layers.start < layers.stop <= count:
        raise OutOfRangeError(f"layers is {layers}, but must be consecutive ones in {range(count)}")
    return layers


def _token_range(tokens: int | range | None, room: int, remote_room: int) -> range:
    holds = f"`pages` hold {room} tokens and `remote_pages` {remote_room}"
    if tokens is None:
        if room != remote_room:
            raise InvalidError(f"{holds}: say how many to move with tokens=")
        return range(room)
    if not isinstance(tokens, range):
        tokens = range(_number(tokens, "tokens"))
    if tokens.step != 1 or not 0 <= tokens.start <= tokens.stop <= min(room, remote_room):
        raise OutOfRangeError(f"tokens is {tokens}, but must be consecutive and fit: {holds}")
    return tokens

"""A paged KV cache that moves by page index, whatever its layout on either side."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pyxfer._arrays import uint64_array
from pyxfer._errors import ClosedError, DeniedError, InvalidError, LimitError
from pyxfer._kv import _layout, _pages
from pyxfer._kv._link import Link
from pyxfer._kv._plan import Plan
from pyxfer._native import check, lib, unsigned
from pyxfer._options import RequestId, request_id
from pyxfer._region import Access, Region, register
from pyxfer._submit import READ, WRITE
from pyxfer._transfer import Arrival, expect
from pyxfer._view import Memory, spans

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from typing_extensions import Unpack

    from pyxfer._engine import Engine
    from pyxfer._options import Options
    from pyxfer._peer import Peer
    from pyxfer._transfer import Transfer


def _key(request: RequestId) -> RequestId:
    return request if isinstance(request, str) else request_id(request)[0]


class KVCache:
    """One rank's paged KV cache, registered with an engine and described to its peers.

    layers: for each layer one tensor, or the pair (K, V). Any strided view will do, and so
        will `Region.layers` of a file.
    axes: the names of a tensor's axes, in order, out of `page`, `token`, `head`, `dim` and `kv`.
    first_head: the model-wide number of this rank's first KV head.
    first_layer: for a pipeline stage, the model-wide number of its first layer.
    name: the peer's cache must have the same. It is also the name of a region.
    access, overlap: as for `Engine.register`.
    """

    def __init__(
        self,
        engine: Engine,
        layers: Iterable[Any],
        *,
        axes: str = "page token head dim",
        first_head: int = 0,
        first_layer: int | None = None,
        name: str = "kv-cache",
        access: Access | None = None,
        overlap: bool = False,
    ) -> None:
        names, first_head = _layout.parse_axes(axes), unsigned(first_head, "first_head", 32)
        if first_layer is not None:
            first_layer = unsigned(first_layer, "first_layer", 32)
        tensors = _layout.describe_layers(layers, names)
        every = [one for layer in tensors for one in layer]
        in_files = [one for one in every if isinstance(one.owner, Region)]
        in_memory = [one for one in every if not isinstance(one.owner, Region)]
        files = list(dict.fromkeys(one.owner for one in in_files))
        for file in files:
            if file._engine is not engine or file._key not in engine._core.owners:
                raise InvalidError(f"{file!r} is not registered with this engine")
            if access is not None and file.access != str(access).strip().lower():
                raise InvalidError(f"access is {access!r}, but the cache lies in {file!r}")
        self._engine, self._name = engine, name
        self._regions: list[Region] = []  # the last holds the layout
        self._links: weakref.WeakKeyDictionary[Peer | KVCache, Link] = weakref.WeakKeyDictionary()
        self._arrivals: dict[RequestId, Arrival] = {}
        self._own_peer: Peer | None = None  # for copies to the engine's other caches
        self._prune_at = 64
        self._lock = threading.Lock()  # for the arrivals
        self._closed = False
        try:
            positions = self._register(in_memory, access, overlap) | {
                one.address: (one.owner._key, one.address - one.owner.address) for one in in_files
            }
            layout = _layout.build(tensors, names, first_head, positions)
            self._layout = layout._replace(first_layer=first_layer)
            self._own_plan = Plan(self._layout, self._layout)
            if len(record := self._layout.encode(overlap)) > _layout.MAX_RECORD:
                raise LimitError(f"{len(tensors)} layers are too many to describe in 4 MiB")
            self._regions.append(engine.register(record, name=name))
            self._regions[:0] = files  # last, so that a refusal leaves them registered
        except BaseException:
            self.close()
            raise

    def _register(
        self, tensors: list[Memory], access: Access | None, overlap: bool
    ) -> dict[int, tuple[int, int]]:
        """Give tensors that interleave one region. Return key and offset by a tensor's address."""
        positions: dict[int, tuple[int, int]] = {}
        for span, numbers in spans(tensors):
            members = [tensors[number] for number in numbers]
            read_only, owner = any(tensor.read_only for tensor in members), members[0].owner
            region = register(
                self._engine, span.start, len(span), None, access, read_only, owner, overlap
            )
            self._regions.append(region)
            positions |= {one.address: (region._key, one.address - span.start) for one in members}
        return positions

    def send(
        self,
        peer: Peer | KVCache,
        pages: ArrayLike,
        remote_pages: ArrayLike,
        *,
        tokens: int | range | None = None,
        layers: int | range | None = None,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to copy a sequence from `pages` here to `remote_pages` in the peer's cache.

        The layers and heads that both caches hold are moved. This returns at once, whatever state
        the peer is in. `peer` may also be another cache of this engine.

        tokens: how many tokens, or which, counted from the start of the first page. By default
            all, and then both lists of pages must hold equally many.
        layers: one layer or a range, by model-wide numbers; by default all.

        The options are those of `Peer.write`. With a `request`, `more` is by default true unless
        this call reaches the last shared layer, so layers can go in order as they are computed.
        """
        return self._move(WRITE, peer, pages, remote_pages, tokens, layers, options)

    def fetch(
        self,
        peer: Peer | KVCache,
        pages: ArrayLike,
        remote_pages: ArrayLike,
        *,
        tokens: int | range | None = None,
        layers: int | range | None = None,
        **options: Unpack[Options],
    ) -> Transfer:
        """Start to copy from the peer's `remote_pages` to `pages`. The arguments are `send`'s."""
        return self._move(READ, peer, pages, remote_pages, tokens, layers, options)

    def expect(
        self,
        request: RequestId,
        *,
        pages: ArrayLike | None = None,
        tokens: int | range | None = None,
        layers: int | range | None = None,
        senders: int = 1,
        timeout: float | None = None,
    ) -> Arrival:
        """Expect a request, as `Engine.expect` does, and remember it for `revoke`.

        With `pages`, the arrival succeeds exactly when all their bytes have been written, and a
        transfer to any other is refused. `tokens` and `layers` narrow that, as they do for `send`.

        Without, it counts `senders`: each cache of each sending rank.
        """
        if self._closed:
            raise ClosedError("the cache is closed")
        if pages is None and (tokens is not None or layers is not None):
            raise InvalidError("tokens and layers need pages")
        ranges = None if pages is None else self._ranges(pages, tokens, layers)
        request, arrival = _key(request), None
        try:
            with self._lock:
                if len(self._arrivals) >= self._prune_at:
                    self._arrivals = {n: one for n, one in self._arrivals.items() if not one.done()}
                    self._prune_at = 2 * len(self._arrivals) + 64
                arrival = expect(self._engine, request, senders, timeout, ranges)
                self._arrivals[request] = arrival
        except BaseException:
            if arrival:
                arrival.revoke()
            raise
        return arrival

    def _ranges(
        self, pages: ArrayLike, tokens: int | range | None, layers: int | range | None
    ) -> tuple[Any, Any]:
        if not self._allows(WRITE):
            raise DeniedError("peers may not write this cache, so no pages can arrive in it")
        layout, numbers = self._layout, _pages.page_list(pages, "pages")
        _pages.check_exist(numbers, "pages", layout.pages)
        tokens = _pages.token_range(_pages.token_choice(tokens), len(numbers) * layout.page_size)
        _pages.check_distinct(numbers, tokens, layout.page_size)
        addresses = {region._key: region.address for region in self._regions}
        layers = _pages.layer_range(layers, layout.layer_numbers)
        starts, lengths = self._own_plan.ranges(numbers, tokens, layers, addresses)
        return uint64_array(starts, "pages"), uint64_array(lengths, "pages")

    def revoke(self, request: RequestId) -> bool:
        """Give up a request of `expect`. On return its pages are left alone, and can be reused.

        Returns False if the request is unknown, or had already ended in another way. A text id that
        has yet to be expected ends too: its senders hear of it, and so will `expect`.
        """
        with self._lock:
            arrival = self._arrivals.get(request := _key(request))
            if arrival is None and isinstance(request, str):
                status = lib.pyxfer_decline(self._engine._handle, request_id(request)[1])
                if status not in (lib.PYXFER_EXISTS, lib.PYXFER_CLOSED):
                    check(status)
        return arrival is not None and arrival.revoke()

    def close(self) -> None:
        """Revoke its requests and unregister its memory. On return nothing writes to it."""
        self._closed = True
        for arrival in list(self._arrivals.values()):
            arrival.revoke()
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
        peer: Peer | KVCache,
        pages: ArrayLike,
        remote_pages: ArrayLike,
        tokens: int | range | None,
        layers: int | range | None,
        options: Options,
    ) -> Transfer:
        if self._closed:
            raise ClosedError("the cache is closed")
        if getattr(peer, "_engine", None) is not self._engine:
            raise InvalidError(
                "peer must come from connect() of this cache's engine, or be its cache"
            )
        if isinstance(peer, KVCache):
            if peer._closed:
                raise ClosedError("the other cache is closed")
            if not peer._allows(direction):  # so that one starts it
                if not self._allows(direction := READ if direction == WRITE else WRITE):
                    raise DeniedError(
                        "a copy needs a source that peers may read, or a destination that they "
                        "may write"
                    )
                return peer._move(direction, self, remote_pages, pages, tokens, layers, options)
        link = self._links.get(peer) or self._links.setdefault(peer, self._link_to(peer))
        regions = self._regions + peer._regions if isinstance(peer, KVCache) else self._regions
        return link.move(direction, pages, remote_pages, tokens, layers, options, regions)

    def _allows(self, direction: int) -> bool:
        needed = "write" if direction == WRITE else "read"
        return all(needed in region.access for region in self._regions[:-1])

    def _link_to(self, peer: Peer | KVCache) -> Link:
        if not isinstance(peer, KVCache):
            return Link(self._layout, self._name, peer)
        self._own_peer = self._engine._own_peer()
        return Link(self._layout, peer._name, self._own_peer, peer._layout)

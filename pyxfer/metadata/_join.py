"""From the `metadata` argument to an engine's directory."""

import logging
import os

from pyxfer._core import Core
from pyxfer._errors import InvalidError, InvalidTypeError
from pyxfer.metadata import Store
from pyxfer.metadata._directory import Directory, is_peer_to_peer


def join(core: Core, metadata: str | Store | None) -> Directory:
    """Publish the engine's name, if there is a store, until the engine closes."""
    source = "metadata"
    if metadata is None or (isinstance(metadata, str) and not metadata.strip()):
        source = "PYXFER_METADATA"
        metadata = os.environ.get(source, "")
    if isinstance(metadata, str) and is_peer_to_peer(metadata):
        return Directory(core)

    from pyxfer.metadata import _location, _membership  # peer to peer pays for none of this

    if isinstance(metadata, Store):
        return _membership.join(core, metadata, type(metadata).__name__)
    if not isinstance(metadata, str):
        raise InvalidTypeError(
            "metadata must be a connection string, or a Store with get, swap, renew and names"
        )
    try:
        location = _location.parse(metadata)
        backend = location.open()
    except (ValueError, OSError) as error:
        raise InvalidError(f"{source} is no usable connection string: {error}") from None
    own_host = core.address.rpartition(":")[0]
    if _is_loopback(own_host) and not any(_is_loopback(h) for h, _ in location.endpoints):
        logging.getLogger("pyxfer").warning(
            "publishing %s in %s, but other hosts cannot reach that address: set `listen`",
            *(core.address, location),
        )
    return _membership.join(core, backend, str(location), backend.close)


def _is_loopback(host: str) -> bool:
    return host.startswith("127.") or host.strip("[]").lower() in ("::1", "localhost")

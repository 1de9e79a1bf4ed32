"""From the `metadata` and `labels` arguments to an engine's directory."""

import logging
import os

from pyxfer._core import Core
from pyxfer._errors import InvalidError, InvalidTypeError
from pyxfer.metadata import Store, _labels
from pyxfer.metadata._directory import Directory, is_peer_to_peer


def join(
    core: Core, metadata: str | Store | None, labels: _labels.Labels | None, is_trial: bool = False
) -> Directory:
    """Publish the engine's name, if there is a store, until the engine closes.

    The record of a trial is kept where no other engine looks.
    """
    if labels is None:
        own_labels = _labels.parse(os.environ.get("PYXFER_LABELS"), "PYXFER_LABELS")
    else:
        own_labels = _labels.parse(labels)
    source = "metadata"
    if metadata is None or (isinstance(metadata, str) and not metadata.strip()):
        source = "PYXFER_METADATA"
        metadata = os.environ.get(source, "")
    if isinstance(metadata, str) and is_peer_to_peer(metadata):
        return Directory(core, own_labels)

    # Peer to peer pays for none of this.
    import dataclasses

    from pyxfer.metadata import _backend, _location, _membership

    if isinstance(metadata, Store):
        return _membership.join(core, _backend.Adapted(metadata), own_labels)
    if not isinstance(metadata, str):
        raise InvalidTypeError(
            "metadata must be a connection string, or a Store with get, swap, renew and names"
        )
    try:
        location = dataclasses.replace(_location.parse(metadata), folder="doctor/" * is_trial)
        backend = location.open()
    except (ValueError, OSError) as error:
        raise InvalidError(f"{source} is no usable connection string: {error}") from None
    own_host = core.address.rpartition(":")[0]
    if _backend.is_loopback(own_host) and not location.is_on_loopback and not is_trial:
        logging.getLogger("pyxfer").warning(
            "publishing %s in %s, but other hosts cannot reach loopback: set PYXFER_LISTEN or "
            "`listen` to an address of this host",
            *(core.address, location),
        )
    return _membership.join(core, backend, own_labels, location)

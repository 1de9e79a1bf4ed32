"""`nixl_agent`: its back ends, memory, peers and notifications."""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy

import pyxfer
from pyxfer.compat._config import log
from pyxfer.compat._text import as_bytes
from pyxfer.compat.nixl import _backends, _files, _handles, _lists, _metadata, _opening, _settings
from pyxfer.compat.nixl import _errors as errors
from pyxfer.compat.nixl._backends import NETWORK, SERVED, nixlAgent
from pyxfer.compat.nixl._handles import nixl_prepped_dlist_handle, nixl_xfer_handle
from pyxfer.compat.nixl._lists import nixlRegDList, nixlXferDList, require_list
from pyxfer.compat.nixl._metadata import Contact, Metadata
from pyxfer.compat.nixl._registry import Registry
from pyxfer.compat.nixl._remotes import Remote, Remotes
from pyxfer.compat.nixl._transfers import Transfers
from pyxfer.compat.nixl._types import MEMORY_TYPES, nixl_agent_config, nixlAgentConfig

Name = str | bytes
Notifications = dict[str, list[bytes]]


class _Open(NamedTuple):
    engine: pyxfer.Engine
    contact: Contact
    registry: Registry
    remotes: Remotes
    is_on_network: bool


def _text(name: Name) -> str:
    return name if isinstance(name, str) else str(name, "utf-8", "surrogateescape")


class nixl_agent(Transfers):
    """It is thread-safe. Where a call takes `backends`, all that the agent has are one engine."""

    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        self._config = config = copy.copy(nixl_conf or nixl_agent_config())
        self.name = _text(agent_name)
        _opening.engine_name(self.name)
        self._has_telemetry = config.capture_telemetry or _settings.wants_telemetry()
        self._lock = threading.RLock()
        self._opened: _Open | None = None
        raw = nixlAgentConfig(syncMode=config.sync_mode or nixlAgentConfig.syncMode)
        self.agent = nixlAgent(self.name, raw)
        self.plugin_list = list(SERVED)
        self.backends: dict[str, int] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.notifs: Notifications = {}
        self._create_backends(
            list(SERVED) if instantiate_all and not nixl_conf else config.backends
        )

    # Back ends

    def _create_backends(self, names: list[str]) -> None:
        served = [name for name in SERVED if name in names]
        if names and not served and set(names) & set(_backends.foreign()):
            self._hand_over(names)
            return
        threads = {"num_threads": str(self._config.num_threads)} if self._config.num_threads else {}
        for name in served:
            self.create_backend(name, threads)
        for name in names:
            if name not in SERVED:
                log.warning("%s", self._why_not(name))

    def _why_not(self, backend: str) -> str:
        if backend not in _backends.foreign():
            return _backends.lacking(backend)
        return f"pyxfer has no back end {backend!r}, and NIXL's needs an agent of its own"

    def _hand_over(self, backends: list[str]) -> None:
        config = copy.copy(self._config)
        config.backends, config.sync_mode = backends, self.agent._config.syncMode
        _backends.hand_over(self, config)

    def create_backend(self, backend: str, initParams: Mapping[str, str] = {}) -> None:
        """One that pyxfer lacks makes the whole agent the installed NIXL's, if it is the first."""
        with self._lock:
            if backend not in SERVED:
                if self.backends or backend not in _backends.foreign():
                    raise errors.nixlNotFoundError(self._why_not(backend))
                self._hand_over([])
                self.create_backend(backend, dict(initParams))  # which is now NIXL's
                return
            if backend in self.backends:
                raise errors.nixlInvalidParamError(f"the agent has the back end {backend} already")
            if backend in NETWORK and not self._opened:
                listener = {"enable_listen_thread": "yes"} if self._config.enable_listen else {}
                self._start({**initParams, **listener})
            elif backend in NETWORK and self._opened and not self._opened.is_on_network:
                raise errors.nixlNotSupportedError(f"create {backend} before the agent is used")
            self.backends[backend] = len(self.backends) + 1
            self.backend_options[backend] = dict(initParams)

    def _start(self, network_parameters: Mapping[str, str] | None) -> _Open:
        engine, contact = _opening.open_engine(self.name, network_parameters)
        self._registry = registry = Registry(engine)
        remotes = Remotes(engine, registry, contact)
        self._opened = _Open(engine, contact, registry, remotes, network_parameters is not None)
        return self._opened

    @property
    def _open(self) -> _Open:
        """An agent for files alone opens its engine late, as a network back end may yet come."""
        if self._opened:
            return self._opened
        if not self.backends:
            lacking = "".join(f": {_backends.lacking(name)}" for name in self._config.backends[:1])
            raise errors.nixlNotFoundError(f"the agent has no back end{lacking}")
        with self._lock:
            return self._opened or self._start(None)

    def get_plugin_list(self) -> list[str]:
        return list(SERVED) if self.backends else self.agent.getAvailPlugins()

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return list(SERVED.get(backend, ()))

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return {"device_list": ""} if backend in NETWORK else {}

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return list(SERVED[backend]) if backend in self.backends else []

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return self.backend_options.get(backend, {})

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        is_on_file = getattr(handle, "_is_on_file", False)
        return min(self.backends, key=lambda name: (name in NETWORK) == is_on_file)

    # Descriptors and memory

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList | None:
        return _lists.make_list(nixlXferDList, descs, mem_type)

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList | None:
        return _lists.make_list(nixlRegDList, descs, mem_type)

    def get_serialized_descs(self, descs: nixlXferDList | nixlRegDList) -> bytes:
        return _lists.serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> nixlXferDList | nixlRegDList:
        return _lists.deserialize(serialized_descs)

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        """Registrations may overlap, and equal ones are counted."""
        descs, registry = require_list(nixlRegDList, reg_list, mem_type), self._open.registry
        for name in backends:
            if name not in self.backends:
                raise KeyError(f"the agent has no back end {name!r}, only {list(self.backends)}")
        kind = descs.getType().name
        if not any(kind in SERVED[name] for name in backends or self.backends):
            names = ", ".join(backends or self.backends)
            raise errors.nixlBackendError(f"{kind} is no memory type of {names}")
        registry.add(descs)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """On return nothing lands in the bytes that no other registration holds."""
        self._open.registry.remove(require_list(nixlRegDList, dereg_list, None))

    def query_memory(
        self, reg_list: Any, backend: str, mem_type: str | None = None
    ) -> list[dict[str, str] | None]:
        descs = require_list(nixlRegDList, reg_list, mem_type)
        if backend not in self.backends:
            raise ValueError(f"the agent has no back end {backend!r}, only {list(self.backends)}")
        if backend in NETWORK:
            raise errors.nixlNotSupportedError(f"{backend} has no files to query")
        return [_files.query(text) for text in descs._texts]

    def prep_xfer_dlist(
        self,
        agent_name: Name,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        """Rows of five numbers are address, length, device, stride and count, and stay compact."""
        name = _text(agent_name)
        is_local = name in ("", "NIXL_INIT_AGENT")
        side: Registry | Remote = (
            self._open.registry if is_local else self._open.remotes.require(name)
        )
        if isinstance(xfer_list, numpy.ndarray) and xfer_list.shape[1:] in ((3,), (5,)):
            if mem_type is None:
                raise ValueError("an array of descriptors needs a mem_type")
            kind, rows, columns = (
                MEMORY_TYPES[mem_type],
                _lists.as_words(xfer_list),
                xfer_list.shape[1],
            )
        else:
            descs = require_list(nixlXferDList, xfer_list, mem_type)
            kind, rows, columns = descs.getType(), descs._words, 3
        prepared = _handles.prepare(kind, rows, columns, side.snapshot)
        return nixl_prepped_dlist_handle(kind, prepared, side)

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Name,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        direction = _handles.DIRECTIONS[operation]
        self._open.remotes.require(_text(remote_agent))
        local = self.prep_xfer_dlist("", local_descs)
        remote = self.prep_xfer_dlist(remote_agent, remote_descs)
        return self._pick(direction, local, None, remote, None, notif_msg)

    # Peers

    def get_agent_metadata(self) -> bytes:
        """Whoever holds it can reach the agent's memory, unless the cluster has a secret."""
        version, snapshot = self._open.registry.latest()
        return _metadata.encode(Metadata(self._contact(), version, False, snapshot))

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        """It lets its holder in as the whole metadata does."""
        registry = self._open.registry
        part = registry.part(require_list(nixlRegDList, descs, None))
        return _metadata.encode(Metadata(self._contact(), registry.latest()[0], True, part))

    def _contact(self) -> Contact:
        if not self._open.is_on_network:
            raise errors.nixlInvalidParamError("no peer can reach an agent that has only POSIX")
        return self._open.contact

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Returns the agent's name."""
        decoded = _metadata.decode(metadata)
        self._open.remotes.load(decoded)
        return decoded.contact.name.encode("utf-8", "surrogateescape")

    def remove_remote_agent(self, agent: Name) -> None:
        """Cancels the transfers to it."""
        self._open.remotes.remove(_text(agent))

    def check_remote_metadata(self, agent: Name, descs: nixlXferDList | None = None) -> bool:
        """Whether it is loaded here, with these descriptors. It may be dead all the same."""
        try:
            self._open.remotes.require(_text(agent))
            if descs is not None:
                self.prep_xfer_dlist(agent, descs)
        except errors.nixlNotFoundError:
            return False
        return True

    def make_connection(self, remote_agent: Name, backends: Sequence[str] = ()) -> None:
        """Loading an agent has connected to it already."""
        self._open.remotes.require(_text(remote_agent))

    def send_local_metadata(self, *arguments: object, **keywords: object) -> NoReturn:
        raise errors.nixlNotSupportedError(
            "pyxfer exchanges no metadata through a listener or etcd, as that would let anyone "
            "in: carry the bytes of get_agent_metadata() to add_remote_agent() yourself"
        )

    send_partial_agent_metadata = send_local_metadata
    fetch_remote_metadata = invalidate_local_metadata = send_local_metadata

    # Notifications

    def send_notif(
        self, remote_agent_name: Name, notif_msg: bytes | str, backend: str | None = None
    ) -> None:
        """Those to one agent arrive in order."""
        self._open.remotes.require(_text(remote_agent_name)).notify(as_bytes(notif_msg))

    def get_new_notifs(self, backends: Sequence[str] = ()) -> Notifications:
        return self._take_notifications({})

    def update_notifs(self, backends: Sequence[str] = ()) -> Notifications:
        """Adds the new ones to `notifs`, and returns that."""
        with self._lock:
            return self._take_notifications(self.notifs)

    def _take_notifications(self, found: Notifications) -> Notifications:
        inbox = self._open.engine._core.inbox
        for sender, data in inbox.take_all():
            found.setdefault(_opening.agent_name(sender), []).append(data)
        return found

    def check_remote_xfer_done(
        self,
        remote_agent_name: Name,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Takes the oldest of the agent's notifications that has the tag, if there is one."""
        with self._lock:
            messages = self.update_notifs().get(_text(remote_agent_name), [])
            for position, message in enumerate(messages):
                if message.startswith(lookup_tag) if tag_is_prefix else lookup_tag in message:
                    del messages[position]
                    return True
        return False

"""An engine's hold on its own name. It runs on the store thread."""

import contextlib
import logging
import random
from collections.abc import Callable

from pyxfer import _errors as errors
from pyxfer import _native
from pyxfer._connection import Connection
from pyxfer._core import Core, HasCore
from pyxfer._submit import EMPTY, WRITE, Submitter
from pyxfer.metadata._backend import Backend, StoreSettings
from pyxfer.metadata._record import NewerRecordError, Record

_log = logging.getLogger("pyxfer")

ANSWER_TIMEOUT = 2.0  # a name's holder that is silent this long counts as dead
# These refusals have the status of a closed port, but come from a running engine.
LIVE_REFUSALS = ("cannot encrypt", "no wire version in common")

jitter = random.SystemRandom()  # the host program's own sequence is left alone


class Claim:
    def __init__(
        self,
        core: Core,
        record: Record,
        store: Backend,
        location: StoreSettings | None,
        ttl: float,
        doubt: Callable[[], None],
    ) -> None:
        """`doubt` is called when the store may have lost records."""
        self.record = record
        self.trouble: Exception | None = None  # why the last renewal failed
        self._core, self._ttl, self._doubt = core, ttl, doubt
        self._store, self._location, self._label = store, location, str(location or store)

    def claim_first(self) -> None:
        """Only at the start: a store that has worked once is waited for, whatever it says."""
        try:
            self.claim()
        except (errors.Error, PermissionError):
            raise
        except Exception as error:
            if self._location:
                from pyxfer.metadata._diagnosis import lasting_cause

                if cause := lasting_cause(self._location, error, self._store.has_answered):
                    message = f"cannot use the metadata store {self._label}: {cause}"
                    raise errors.RefusedError(message) from None
            raise

    def claim(self) -> None:
        own = self.record
        held = self._store.get(own.name)
        if held is not None and held not in _forms(own):
            self._refuse_live_holder(held)
        if not self._store.swap(own.name, held, own.encode(), self._ttl):
            raise ConnectionError("another engine claimed the name in the same moment")

    def _refuse_live_holder(self, held: bytes) -> None:
        name = self.record.name
        try:
            holder = Record.decode(held)
        except NewerRecordError as error:
            raise errors.ExistsError(f"{self._label} has a record for {name!r}: {error}") from None
        except ValueError as error:
            _log.warning("replacing the record for %r in %s: %s", name, self._label, error)
            return
        # After a restart on a fixed port, the engine that would answer there is this one.
        if holder.address != self.record.address and answering(self, [holder], ANSWER_TIMEOUT):
            raise errors.ExistsError(
                f"the name {name!r} in {self._label} belongs to a running engine at "
                f"{holder.address}: stop it, or choose another name or namespace"
            )
        _log.info("taking the name %r over from a dead engine at %s", name, holder.address)

    def renew(self) -> None:
        trouble = None
        try:
            if not self._store.renew(self.record.name, self.record.encode(), self._ttl):
                self._doubt()
                self.claim()
        except Exception as error:
            trouble = error.with_traceback(None)
            if is_outage(error):
                self._doubt()
        if not trouble and self.trouble:
            _log.warning("%s holds the name %r again", self._label, self.record.name)
        elif trouble and is_outage(trouble) != is_outage(self.trouble):
            _log.warning(
                "cannot keep the name %r in %s: %s; transfers go on, and this is retried",
                *(self.record.name, self._label, trouble),
            )
        self.trouble = trouble

    def interval(self) -> float:
        """Until the next renewal. The jitter parts engines that started together."""
        return min(self._ttl / 3, 1 if self.trouble else self._ttl) * jitter.uniform(0.7, 1)


def answering(owner: HasCore, records: list[Record], timeout: float) -> set[str]:
    """The names of those whose address leads to an engine of that name."""
    names = set()
    with contextlib.ExitStack() as stack:
        probes = {}
        for record in records:
            with contextlib.suppress(errors.InvalidError):
                connection = Connection(owner._core.handle, record.address, record.name)
                stack.callback(connection.close)
                prober = Submitter(owner, connection, _native.lib.PYXFER_PROBE)
                probes[record.name] = prober.submit(WRITE, EMPTY, {"timeout": max(timeout, 0.001)})
        for name, probe in probes.items():
            try:
                probe.wait()
            except (errors.UnauthenticatedError, errors.NoPathError):
                pass  # unusable for us, but alive
            except (errors.RefusedError, errors.TimedOutError, errors.PeerLostError) as error:
                if not any(words in str(error) for words in LIVE_REFUSALS):
                    continue
            names.add(name)
    return names


def _forms(own: Record) -> list[bytes]:
    """What the store may hold for this engine, the likelier first."""
    return [own.encode(), *[own._replace(leaving=False).encode()] * own.leaving]


def release(store: Backend, own: Record, ttl: float) -> bool:
    return any(store.swap(own.name, held, None, ttl) for held in _forms(own))


def is_outage(error: BaseException | None) -> bool | None:
    """Whether the store failed, rather than gave an unwelcome answer. None for no error."""
    return None if error is None else not isinstance(error, errors.Error)

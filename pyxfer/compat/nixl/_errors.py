"""NIXL's exceptions, and which of them stands for each of pyxfer's."""

import pyxfer


class nixlNotPostedError(Exception):
    """The handle has not been posted."""


class nixlInvalidParamError(Exception):
    """An argument is wrong."""


class nixlBackendError(Exception):
    """A registration or a transfer has failed."""


class nixlNotFoundError(Exception):
    """The agent is not loaded, or the memory is not registered."""


class nixlMismatchError(Exception):
    """The bytes are not what they were passed as."""


class nixlNotAllowedError(Exception):
    """Another agent of that name is loaded."""


class nixlRepostActiveError(Exception):
    """The handle's transfer is still under way."""


class nixlUnknownError(Exception):
    """Never raised. Callers name it."""


class nixlNotSupportedError(Exception):
    """pyxfer has nothing like this."""


class nixlRemoteDisconnectError(Exception):
    """The peer is gone, or does not answer."""


class nixlCancelledError(Exception):
    """The transfer was ended here."""


class nixlNoTelemetryError(Exception):
    """The agent was made without `capture_telemetry`."""


# These three are all that SGLang expects of a transfer.
_OF_TRANSFERS: dict[type, type[Exception]] = {
    pyxfer.PeerLostError: nixlRemoteDisconnectError,
    pyxfer.RefusedError: nixlRemoteDisconnectError,
    pyxfer.TimedOutError: nixlRemoteDisconnectError,
    pyxfer.UnauthenticatedError: nixlRemoteDisconnectError,
    pyxfer.CancelledError: nixlCancelledError,
    pyxfer.ClosedError: nixlCancelledError,
}
_OF_CALLS: dict[type, type[Exception]] = {
    pyxfer.InvalidError: nixlInvalidParamError,
    pyxfer.InvalidTypeError: nixlInvalidParamError,
    pyxfer.LimitError: nixlInvalidParamError,
    pyxfer.NotFoundError: nixlNotFoundError,
    pyxfer.StaleError: nixlNotFoundError,
}


def of_transfer(error: pyxfer.Error) -> Exception:
    return _OF_TRANSFERS.get(type(error), nixlBackendError)(str(error))


def of_call(error: pyxfer.Error) -> Exception:
    return _OF_CALLS.get(type(error), nixlBackendError)(str(error))

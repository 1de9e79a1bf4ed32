"""One exception for each status of the C library. Most are also a built-in exception."""


class Error(Exception):
    """The base of every pyxfer exception."""


class InvalidError(Error, ValueError):
    """A bad argument or setting."""


class InvalidTypeError(InvalidError, TypeError):
    """An argument of the wrong type."""


class OutOfRangeError(InvalidError, IndexError):
    """A piece lies outside its region."""


class ExistsError(InvalidError):
    """The name or the request id is in use."""


class OverlapError(InvalidError):
    """The memory is already registered."""


class LimitError(InvalidError):
    """The input is past a stated limit."""


class DeniedError(Error, PermissionError):
    """The region does not allow this access."""


class NotFoundError(Error, LookupError):
    """There is no such region or peer."""


class StaleError(Error, LookupError):
    """The region was unregistered, or its owner restarted."""


class BusyError(Error, BlockingIOError):
    """A bounded queue is full: try again later."""


class TimedOutError(Error, TimeoutError):
    """The deadline passed."""


class CancelledError(Error):
    """The transfer was cancelled here."""


class RevokedError(Error):
    """The owner revoked the request or unregistered the region in mid-transfer."""


class RefusedError(Error, ConnectionRefusedError):
    """Nobody listens at the address, or it is no compatible peer."""


class UnauthenticatedError(Error, ConnectionRefusedError):
    """The two ends do not hold the same secret."""


class PeerLostError(Error, ConnectionError):
    """The peer died, fell silent or disconnected."""


class NoPathError(Error, ConnectionError):
    """No allowed transport works."""


class SenderFailedError(Error):
    """A transfer that an arrival waits for has failed."""


class NoMemoryError(Error, MemoryError):
    """The engine could not allocate memory."""


class SystemCallError(Error, OSError):
    """The operating system refused, or a file could not be read or written."""


class DeviceError(Error):
    """A GPU or a NIC refused."""


class StillMappedError(Error):
    """The region is unregistered, but a peer still maps it: it must not be freed yet."""


class ClosedError(Error, ValueError):
    """The engine or the peer is closed."""

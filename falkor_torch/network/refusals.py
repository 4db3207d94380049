"""Errors as HTTP statuses, in both directions."""

import re

from falkor_torch.errors import (
    BudgetError,
    ConflictError,
    FalkorError,
    IntegrityError,
    NetworkError,
    ProtocolError,
    StoreError,
)

MAX_TEXT_BYTES = 2000


class ForbiddenError(ProtocolError):
    """The caller or the service is not the party that the other expects."""


class GoneError(ProtocolError):
    """What the caller asks about is over."""


class MovedOnError(GoneError):
    """It is over, and this service no longer knows how it ended."""


class TooLongError(ProtocolError):
    """A body is past its limit."""


class TooSlowError(NetworkError):
    """A body stalled or trickled."""


class BusyError(NetworkError):
    """The service is well, and the caller should ask again, but not before `seconds`."""

    def __init__(self, reason: str, seconds: float = 0) -> None:
        super().__init__(reason)
        self.seconds = seconds


_ERRORS: dict[int, type[FalkorError]] = {
    403: ForbiddenError,
    408: TooSlowError,
    409: ConflictError,
    421: MovedOnError,
    410: GoneError,
    413: TooLongError,
    422: IntegrityError,
    429: BudgetError,
    503: BusyError,
    502: NetworkError,
    507: StoreError,
}


def status_of(error: FalkorError) -> int:
    """Return the status that carries an error."""
    return next((status for status, kind in _ERRORS.items() if isinstance(error, kind)), 400)


def error_of(status: int, text: str, retry_after: str = "") -> FalkorError:
    """Rebuild an error. A peer's text cannot add lines to a log or drive a terminal."""
    printable = "".join(each if each.isprintable() else " " for each in text[:MAX_TEXT_BYTES])
    if status == 503 and re.fullmatch("[0-9]{1,3}", retry_after):
        return BusyError(printable, int(retry_after))
    return _ERRORS.get(status, NetworkError if status >= 500 else ProtocolError)(printable)


def is_transient(error: FalkorError) -> bool:
    """Tell whether a fault lies in a link, a disk or a config, and so can be mended."""
    return isinstance(error, NetworkError | StoreError | ForbiddenError)

"""The errors of falkor_torch. Each says what went wrong and what to do, and none shows a key."""

import operator
from numbers import Real
from typing import SupportsIndex


class FalkorError(Exception):
    """The base of all our errors."""


class ArgumentError(FalkorError, ValueError):
    """The caller passed something that cannot be used."""


class EncodingError(FalkorError, ValueError):
    """The caller's update does not fit the job."""


class ProtocolError(FalkorError):
    """A message was malformed or refused, or a round was aborted."""


class DropoutError(ProtocolError):
    """A party program was aborted, since too few of its peers answered."""


class ConflictError(ProtocolError):
    """A client's upload was refused, since another of the same client counts."""


class BudgetError(ProtocolError):
    """A round was refused, since it would spend more privacy than is left."""


class IntegrityError(FalkorError):
    """The opened sum failed its check."""


class StoreError(FalkorError):
    """A party's store cannot be read or written."""


class NetworkError(FalkorError):
    """A peer could not be reached, or stayed busy, for as long as the caller would wait."""


class BuildError(FalkorError):
    """The native library cannot be compiled or loaded."""


def checked_integer(
    name: str, value: SupportsIndex, low: int, high: int, error: type[FalkorError] = ArgumentError
) -> int:
    """Return `value` as an int, if it is an integer from `low` to `high`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise error(f"{name} must be an integer, not {type(value).__name__}") from None
    if not low <= number <= high:
        raise error(f"{name} must be from {low:,} to {high:,}, not {number:,}")
    return number


def checked_number(name: str, value: object, low: float, high: float) -> float:
    """Return `value` as a float, if it is a number from `low` to `high`."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise ArgumentError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= value <= high:  # type: ignore[operator]
        raise ArgumentError(f"{name} must be from {low:.10g} to {high:.10g}, not {value}")
    return float(value)


def settle_number(owner: object, name: str, low: float, high: float) -> None:
    """Do the same for a field of a frozen dataclass."""
    object.__setattr__(owner, name, checked_number(name, getattr(owner, name), low, high))


def check_type(name: str, value: object, expected: type) -> None:
    """Refuse a value of another type without showing it, as it may be a secret."""
    if not isinstance(value, expected):
        raise ArgumentError(
            f"{name} must be of type {expected.__name__}, not {type(value).__name__}"
        )

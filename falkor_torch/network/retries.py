"""The one loop by which anything is tried again."""

import asyncio
import itertools
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeAlias, TypeVar

from falkor_torch.errors import FalkorError, NetworkError
from falkor_torch.network.refusals import BusyError

T = TypeVar("T")

Policy: TypeAlias = Callable[[FalkorError], Awaitable[None] | None]  # raises to give up

_FIRST_PAUSE_SECONDS = 0.05
_log = logging.getLogger("falkor_torch")


async def retry(
    attempt: Callable[[], Awaitable[T]],
    policy: Policy,
    *,
    progress: Callable[[], int] = lambda: 0,
    longest_pause: float = 2.0,
) -> T:
    """Repeat an attempt while the policy lets its errors pass. Pauses grow while nothing moves."""
    pauses, done = backoff(longest_pause), progress()
    while True:
        try:
            return await attempt()
        except FalkorError as error:
            if (verdict := policy(error)) is not None:
                await verdict
            asked = error.seconds if isinstance(error, BusyError) else 0
        if progress() > done:
            pauses, done = backoff(longest_pause), progress()
        await asyncio.sleep(asked + next(pauses))


def backoff(longest: float) -> Iterator[float]:
    """Yield pauses that grow, with a jitter that keeps a crowd from coming back in step."""
    for attempt in itertools.count():
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 30), longest)
        yield pause * random.SystemRandom().uniform(0.5, 1)


class Patience:
    """A policy: bear with a service that is busy, or has been silent for less than `seconds`."""

    def __init__(self, seconds: float, progress: Callable[[], int] = lambda: 0) -> None:
        self._seconds = seconds
        self._progress = progress
        self._done = progress()
        self._silent_since = math.inf

    def __call__(self, error: FalkorError) -> None:
        """Raise, unless it is worth asking again."""
        if not isinstance(error, NetworkError):
            raise error
        if isinstance(error, BusyError) or self._progress() > self._done:
            self._silent_since, self._done = math.inf, self._progress()
            return
        self._silent_since = min(self._silent_since, time.monotonic())
        if self._seconds == 0:
            raise error
        if time.monotonic() - self._silent_since >= self._seconds:
            raise NetworkError(f"{error}. Gave up after {self._seconds:g} s.") from None


async def persist(attempt: Callable[[], Awaitable[T]], patience: float) -> T:
    """Repeat a request until it is answered, or its service has been silent for `patience` s."""
    return await retry(attempt, Patience(patience))


class FaultLog:
    """Logs each fault once, and not at every retry."""

    _REMEMBERED = 16

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._logged: list[str] = []

    def note(self, error: Exception) -> None:
        """Log a fault, unless it has just been logged."""
        if str(error) not in self._logged:
            self._logged = [*self._logged[-self._REMEMBERED :], str(error)]
            _log.warning("%s%s (trying again)", self._prefix, error)

    def clear(self) -> None:
        """Note that all is well."""
        self._logged = []

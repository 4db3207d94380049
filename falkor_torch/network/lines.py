"""How many callers may do each slow thing at once, so that none crowds out another."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from falkor_torch.network.bodies import Pace
from falkor_torch.network.refusals import BusyError

_RETURN_SECONDS = 0.01  # for each caller that comes back, which costs a handshake
_LONGEST_PAUSE_SECONDS = 999
_TURN_SECONDS = 3
_SLOW_BYTES_PER_SECOND = 1e6


class Line(Enum):
    """What a request spends its time on."""

    UPLOAD = auto()
    DOWNLOAD = auto()
    NEWS = auto()
    ENROLMENT = auto()
    PARTNER = auto()  # a party that the job names


class Lines:
    """Uploads may have half of the connections, and each other line a fifth.

    A transfer can be taken up again, so one that crawls gives way to a newcomer, once it has had
    its turn.
    """

    def __init__(self, connections: int) -> None:
        self._connections = connections
        self._holders: defaultdict[Line, dict[object, Pace | None]] = defaultdict(dict)
        self._booked = 0.0

    @contextmanager
    def place(self, line: Line, reason: str, pace: Pace | None = None) -> Iterator[None]:
        """Hold a place in a line, or tell the caller `reason` and to ask again."""
        holders, me = self._holders[line], object()
        is_full = len(holders) >= self._connections // (2 if line is Line.UPLOAD else 5)
        if is_full and not _displace_slowest(holders):
            raise BusyError(reason, 0 if line is Line.PARTNER else self.book_return())
        holders[me] = pace
        try:
            yield
        finally:
            holders.pop(me, None)

    def book_return(self) -> float:
        """Return the seconds to the next free moment, so that any crowd comes back at one rate."""
        now = time.monotonic()
        self._booked = min(max(self._booked, now) + _RETURN_SECONDS, now + _LONGEST_PAUSE_SECONDS)
        return self._booked - now


def _displace_slowest(holders: dict[object, Pace | None]) -> bool:
    crawling = {
        holder: pace
        for holder, pace in holders.items()
        if pace and pace.seconds > _TURN_SECONDS and pace.rate < _SLOW_BYTES_PER_SECOND
    }
    if crawling:
        slowest = min(crawling, key=lambda holder: crawling[holder].rate)
        crawling[slowest].interrupt("it was slow, and others were waiting; go on with it later")
        del holders[slowest]
    return bool(crawling)

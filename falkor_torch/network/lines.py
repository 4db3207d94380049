"""How many callers may do each slow thing at once, so that none crowds out another."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from falkor_torch.network.bodies import Pace, Slowness
from falkor_torch.network.refusals import BusyError

_RETURN_SECONDS = 0.01  # for each caller that comes back, which costs a handshake
_LONGEST_PAUSE_SECONDS = 999


class Line(Enum):
    """What a request spends its time on."""

    UPLOAD = auto()
    DOWNLOAD = auto()
    NEWS = auto()
    ENROLMENT = auto()
    PARTNER = auto()  # a party that the job names


class Mover(NamedTuple):
    """A caller, and the pace of its transfer."""

    caller: bytes
    pace: Pace


class Lines:
    """Uploads may have half of the connections, and each other line a fifth.

    A transfer can be taken up again, so one that crawls gives way to a newcomer. Its caller then
    has to wait a while, or the slow would do nothing but push each other out.
    """

    def __init__(self, connections: int) -> None:
        self._connections = connections
        self._holders: defaultdict[Line, dict[object, Mover | None]] = defaultdict(dict)
        self._displaced: defaultdict[Line, dict[bytes, Slowness]] = defaultdict(dict)
        self._booked = 0.0

    @contextmanager
    def place(self, line: Line, reason: str, mover: Mover | None = None) -> Iterator[None]:
        """Hold a place in a line, or tell the caller `reason` and to ask again."""
        holders, me = self._holders[line], object()
        is_full = len(holders) >= self._connections // (2 if line is Line.UPLOAD else 5)
        if is_full and not (mover and self._make_way(line, mover.caller)):
            raise BusyError(reason, 0 if line is Line.PARTNER else self.book_return())
        holders[me] = mover
        try:
            yield
        finally:
            holders.pop(me, None)
            if not holders:
                self._displaced[line].clear()

    def book_return(self) -> float:
        """Return the seconds to the next free moment, so that any crowd comes back at one rate."""
        now = time.monotonic()
        self._booked = min(max(self._booked, now) + _RETURN_SECONDS, now + _LONGEST_PAUSE_SECONDS)
        return self._booked - now

    def _make_way(self, line: Line, newcomer: bytes) -> bool:
        holders, displaced = self._holders[line], self._displaced[line]
        crawling = {key: each for key, each in holders.items() if each and each.pace.is_crawling}
        if not crawling or displaced.get(newcomer):
            return False
        key, slowest = min(crawling.items(), key=lambda item: item[1].pace.rate)
        slowest.pace.interrupt("it was slow, and others were waiting; go on with it later")
        displaced.setdefault(slowest.caller, Slowness()).note()
        del holders[key]
        return True

"""What a funnel has lately heard from those below it."""

from collections.abc import Callable
from typing import NamedTuple

from falkor_torch.errors import ProtocolError
from falkor_torch.services.messages import Heartbeat, Node

HEARTBEAT_SECONDS = 1.0
ALIVE_SECONDS = 5 * HEARTBEAT_SECONDS
WATCH_SECONDS = HEARTBEAT_SECONDS / 4


class _Heard(NamedTuple):
    at: float
    report: Heartbeat


class Children:
    """A child is alive for a few heartbeats after each report."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._heard: dict[bytes, _Heard] = {}
        self._stirred: set[bytes] = set()
        self._silence = 0.0
        self._watched = clock()

    def hear(self, child: bytes, report: Heartbeat) -> None:
        """Note a report."""
        last = self.living().get(child)
        if last is not None and last.token != report.token:
            raise ProtocolError("another running funnel has this identity; give each its own")
        self._heard[child] = _Heard(self._clock(), report)
        self.stir(child)

    def stir(self, child: bytes) -> None:
        """Note any sign of life, such as a sum that crowds the reports out of a slow link."""
        self._stirred.add(child)

    def has_reported(self, child: bytes, token: bytes) -> bool:
        """Tell whether a child's last report came from the store with this token."""
        return child in self._heard and self._heard[child].report.token == token

    def living(self) -> dict[bytes, Heartbeat]:
        """Return the last report of each that is alive, the latest last."""
        recent = self._clock() - ALIVE_SECONDS
        heard = sorted(self._heard.items(), key=lambda item: item[1].at)
        return {child: each.report for child, each in heard if each.at > recent}

    def nodes(self) -> dict[bytes, Node]:
        """Return the funnels that those reports list."""
        return {node.id: node for report in self.living().values() for node in report.nodes}

    def reports_on(self, number: int, children: set[bytes]) -> list[Heartbeat]:
        """Return the reports of those children that are alive, and in a round."""
        reports = (report for child, report in self.living().items() if child in children)
        return [report for report in reports if report.number == number]

    def start_watch(self) -> None:
        """Count silence from now on."""
        self._silence, self._watched = 0.0, self._clock()

    def silence_of(self, children: set[bytes]) -> float:
        """Return for how long none of some children has stirred. Ask every `WATCH_SECONDS`."""
        # A stall of this process is no silence of a child's.
        self._silence += min(self._clock() - self._watched, 2 * WATCH_SECONDS)
        if children & self._stirred:
            self._silence = 0.0
        self._watched, self._stirred = self._clock(), set()
        return self._silence

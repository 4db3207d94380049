"""What a funnel knows just now: its round, that round's phase, and its children."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from falkor_torch.aggregation import MaskedSum
from falkor_torch.errors import FalkorError, NetworkError, ProtocolError
from falkor_torch.network.refusals import BusyError, GoneError, MovedOnError
from falkor_torch.services.config import FunnelConfig
from falkor_torch.services.logs import log
from falkor_torch.services.notices import Node, Phase, Report, Status
from falkor_torch.services.scribe import Scribe

HEARTBEAT_SECONDS = 1.0
ALIVE_SECONDS = 5 * HEARTBEAT_SECONDS
_WATCH_SECONDS = HEARTBEAT_SECONDS / 4


class _Heard(NamedTuple):
    at: float
    report: Report


class Station:
    """The state that a funnel's routes and its own work share.

    Attributes:
        plan: The latest round, which changes together with `phase`.
        current: False while a restarted funnel has yet to learn the phase from its parent.
        trouble: Why this funnel cannot follow its parent, if it cannot.
        reported: When the last report that the parent took was sent.
        takes_sums: False once this funnel's own sum is fixed.
    """

    def __init__(self, config: FunnelConfig, scribe: Scribe) -> None:
        self.config = config
        self.job = config.job
        self.id = config.identity.id
        self.scribe = scribe
        self.ledger = scribe.ledger
        self.plan, self.phase, self.detail = self.ledger.plan, self.ledger.phase, self.ledger.detail
        self.current = config.parent is None
        self.trouble = ""
        self.reported = -math.inf
        self.takes_sums = True
        self.started = time.monotonic()
        self._heard: dict[bytes, _Heard] = {}
        self._handing_in: set[bytes] = set()
        self._setback = ""
        self._news, self._turn = asyncio.Event(), asyncio.Event()

    def enter(self, phase: Phase, detail: str = "") -> None:
        """Show the ledger's round in a phase."""
        if self.ledger.plan.number != self.plan.number:
            self.plan, self.takes_sums, self._setback = self.ledger.plan, True, ""
        elif self.current and phase == self.phase:
            return
        self.phase, self.detail, self.current = phase, detail, True
        if phase is not Phase.IDLE:
            log.info("round %d is %s%s", self.plan.number, phase, detail and f": {detail}")
        self._turn.set()
        self._turn = asyncio.Event()
        self.announce()

    def hear(self, child: bytes, report: Report) -> None:
        """Note a child's report."""
        last = self._living().get(child)
        if last is not None and last.token != report.token:
            raise ProtocolError("another running funnel has this identity; give each its own")
        self._heard[child] = _Heard(time.monotonic(), report)
        self.announce()

    @contextlib.contextmanager
    def taking_sum(self, child: bytes, token: bytes) -> Iterator[None]:
        """Take one sum at a time from a child, from the store that its reports come from."""
        heard = self._heard.get(child)
        if child in self._handing_in or heard is None or heard.report.token != token:
            raise BusyError("a sum of this funnel is on its way in, or its report has yet to come")
        self._handing_in.add(child)
        try:
            yield
        except FalkorError as error:
            self._setback = f"; the last try failed: {error}"
            raise
        finally:
            self._handing_in.remove(child)
            self.announce()

    def announce(self) -> None:
        """Wake all who are in `until`."""
        self._news.set()
        self._news = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on anything here."""
        while not condition():
            await self._news.wait()

    async def until_turn(self, condition: Callable[[], object]) -> None:
        """Wait for a condition on the round and its phase alone, which uploads do not wake."""
        while not condition():
            await self._turn.wait()

    @property
    def in_touch(self) -> bool:
        """Whether the parent is listening, so that what is acknowledged here can be counted."""
        lately = time.monotonic() < self.reported + ALIVE_SECONDS
        return self.config.parent is None or (lately and not self.trouble)

    def check_in_touch(self) -> None:
        """Send the caller to ask the root how things stand."""
        if not self.in_touch:
            raise NetworkError(f"it is out of touch with its parent: {self.trouble or 'no answer'}")

    @property
    def is_open(self) -> bool:
        """Whether the round is open, as far as this funnel knows."""
        return self.current and self.phase is Phase.OPEN

    def check_open(self, number: int) -> None:
        """Refuse an upload that could not be counted."""
        self.check_round(number)
        if not self.is_open:
            raise GoneError(f"round {number} is closed; take part in the next one")
        self.check_in_touch()

    def check_round(self, number: int) -> None:
        """Refuse a request that is about another round than the latest."""
        if self.config.parent is None and number > self.plan.number:  # no wait would bring it
            raise NetworkError(f"it has no record of round {number}, so its store may be lost")
        if not self.current or number > self.plan.number:
            if self.trouble:
                self.check_in_touch()
            raise BusyError(f"round {number} has not reached this funnel")
        if number < self.plan.number:
            raise MovedOnError(f"round {number} is over; the latest is round {self.plan.number}")

    @property
    def clients(self) -> int:
        """How many clients have uploaded here, or below a child that is alive."""
        owing = self._owing() if self.phase.is_running else set()
        return self.ledger.clients + sum(report.clients for report in self._reports_of(owing))

    @property
    def abstained(self) -> int:
        """How many have abstained here, or below a child that is alive."""
        below = self._reports_of(self.plan.children_of(self.id))
        return len(self.ledger.abstentions) + sum(report.abstained for report in below)

    @property
    def highest(self) -> int:
        """The highest round seen here or below, which is past the latest if a store was lost."""
        return max([self.plan.number, *(report.highest for report in self._living().values())])

    def living_nodes(self) -> tuple[Node, ...]:
        """Return the funnels below this one, by the reports of the children that are alive."""
        nodes = {node.id: node for report in self._living().values() for node in report.nodes}
        return tuple(nodes[funnel] for funnel in sorted(nodes.keys() - {self.id}))

    def status(self) -> Status:
        """Sum all this up."""
        return Status(
            number=self.plan.number,
            context=self.plan.context,
            token=self.plan.token,
            phase=self.phase,
            clients=self.clients,
            abstained=self.abstained,
            funnels=self.living_nodes(),
            detail=self.detail,
        )

    async def collect(self) -> MaskedSum:
        """Wait for the children's sums, and fix this funnel's own.

        A child that cannot deliver falls silent, and is given up after the patience. A sum on its
        way in is a sign of life, as it may crowd the reports out of a slow link.
        """
        silence, since = 0.0, time.monotonic()
        while self.takes_sums and (owing := self._owing()):
            names = ", ".join(sorted(child.hex() for child in owing))
            self.detail = f"waiting for the sums of the funnels {names}{self._setback}"
            now, heard = time.monotonic(), self._heard.keys() & owing
            if owing & self._handing_in or any(self._heard[child].at > since for child in heard):
                silence = 0
            else:  # a stall of this process is no silence of the child's
                silence += min(now - since, 2 * _WATCH_SECONDS)
            since = now
            if silence > HEARTBEAT_SECONDS + self.config.patience_seconds:
                log.warning("round %d goes on without the funnels %s", self.plan.number, names)
                break
            await self.scribe.recover()  # with a damaged store, waiting would be in vain
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS):
                    await self._news.wait()
        self.takes_sums = False
        return await self.scribe.do(self.ledger.total)

    def _owing(self) -> set[bytes]:
        return self.plan.children_of(self.id) - self.ledger.children

    def _reports_of(self, children: set[bytes]) -> list[Report]:
        reports = (report for child, report in self._living().items() if child in children)
        return [report for report in reports if report.number == self.plan.number]

    def _living(self) -> dict[bytes, Report]:
        """The latest report comes last."""
        recent = time.monotonic() - ALIVE_SECONDS
        heard = sorted(self._heard.items(), key=lambda item: item[1].at)
        return {child: each.report for child, each in heard if each.at > recent}

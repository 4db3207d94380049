"""What a funnel knows just now: its round, that round's phase, and its children."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from falkor_torch.aggregation import MaskedSum
from falkor_torch.errors import NetworkError, ProtocolError
from falkor_torch.network.refusals import BusyError, GoneError
from falkor_torch.services.config import FunnelConfig
from falkor_torch.services.notices import Node, Phase, Report, Status
from falkor_torch.services.process import log
from falkor_torch.services.scribe import Scribe

HEARTBEAT_SECONDS = 1.0
ALIVE_SECONDS = 5 * HEARTBEAT_SECONDS


class _Heard(NamedTuple):
    at: float
    report: Report


class Station:
    """The state that a funnel's routes and its own work share.

    Attributes:
        plan: The latest round, which changes together with `phase`.
        current: False while a restarted funnel has yet to learn the phase from its parent.
        trouble: Why this funnel cannot follow its parent, if it cannot.
        reported: When the parent last took a report.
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
        self._news, self._turn = asyncio.Event(), asyncio.Event()

    def enter(self, phase: Phase, detail: str = "") -> None:
        """Show the ledger's round in a phase."""
        if self.ledger.plan.number != self.plan.number:
            self.plan, self.takes_sums = self.ledger.plan, True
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

    def knows(self, child: bytes, token: bytes) -> bool:
        """Tell whether this is the store that a child's reports come from."""
        return child in self._heard and self._heard[child].report.token == token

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

    def check_round(self, number: int) -> None:
        """Refuse a request that is about another round than the latest."""
        if not self.current or number > self.plan.number:
            if self.trouble:
                self.check_in_touch()
            raise BusyError(f"round {number} has not reached this funnel")
        if number < self.plan.number:
            raise GoneError(f"round {number} is over; the latest is round {self.plan.number}")

    @property
    def clients(self) -> int:
        """How many clients have uploaded here, or below a child that is alive."""
        owing = (
            self.plan.children_of(self.id) - self.ledger.children if self.phase.is_running else ()
        )
        reports = (report for child, report in self._living().items() if child in owing)
        below = sum(report.clients for report in reports if report.number == self.plan.number)
        return self.ledger.clients + below

    def living_nodes(self) -> tuple[Node, ...]:
        """Return the funnels below this one, by the reports of the children that are alive."""
        nodes = {node.id: node for report in self._living().values() for node in report.nodes}
        return tuple(nodes[funnel] for funnel in sorted(nodes.keys() - {self.id}))

    def status(self) -> Status:
        """Sum all this up."""
        return Status(
            number=self.plan.number,
            context=self.plan.context,
            phase=self.phase,
            clients=self.clients,
            funnels=self.living_nodes(),
            detail=self.detail,
        )

    async def collect(self) -> MaskedSum:
        """Wait for the children's sums, and fix this funnel's own.

        A child that cannot deliver falls silent, and is given up after the patience.
        """
        closed = time.monotonic()
        while self.takes_sums and (owing := self.plan.children_of(self.id) - self.ledger.children):
            names = ", ".join(sorted(child.hex() for child in owing))
            self.detail = f"waiting for the sums of the funnels {names}"
            heard = max([closed, *(self._heard[c].at for c in owing if c in self._heard)])
            left = heard + HEARTBEAT_SECONDS + self.config.patience_seconds - time.monotonic()
            if left <= 0:
                log.warning("round %d goes on without the funnels %s", self.plan.number, names)
                break
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._news.wait()
        self.takes_sums = False
        return await self.scribe.do(self.ledger.total)

    def _living(self) -> dict[bytes, Report]:
        """The latest report comes last."""
        recent = time.monotonic() - ALIVE_SECONDS
        heard = sorted(self._heard.items(), key=lambda item: item[1].at)
        return {child: each.report for child, each in heard if each.at > recent}

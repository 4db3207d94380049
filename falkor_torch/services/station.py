"""What a funnel knows just now: its round, that round's phase, and its children."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from falkor_torch.aggregation import MaskedSum
from falkor_torch.network.refusals import BusyError, GoneError
from falkor_torch.services.config import FunnelConfig
from falkor_torch.services.notices import Node, Phase, Report, Status
from falkor_torch.services.process import log
from falkor_torch.services.scribe import Scribe

HEARTBEAT_SECONDS = 1.0
ALIVE_SECONDS = 5 * HEARTBEAT_SECONDS
_PATIENCES_FOR_THE_LIVING = 10


class _Heard(NamedTuple):
    at: float
    report: Report


class Station:
    """The state that a funnel's routes and its own work share.

    Attributes:
        plan: The latest round, which changes together with `phase`.
        current: False while a restarted funnel has yet to learn the phase from its parent.
        cut_off: Whether the parent is out of reach.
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
        self.cut_off = False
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
        self._heard[child] = _Heard(time.monotonic(), report)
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

    def check_round(self, number: int) -> None:
        """Refuse a request that is about another round than the latest."""
        if not self.current or number > self.plan.number:
            raise BusyError(f"round {number} has not reached this funnel")
        if number < self.plan.number:
            raise GoneError(f"round {number} is over; the latest is round {self.plan.number}")

    @property
    def clients(self) -> int:
        """How many clients have uploaded here or below."""
        owing = (
            self.plan.children_of(self.id) - self.ledger.children if self.phase.is_running else ()
        )
        reports = (self._heard[child].report for child in owing if child in self._heard)
        below = sum(report.clients for report in reports if report.number == self.plan.number)
        return self.ledger.clients + below

    def living_nodes(self) -> tuple[Node, ...]:
        """Return the funnels below this one, by the reports of the children that are alive."""
        recent = time.monotonic() - ALIVE_SECONDS
        heard = sorted(
            (each for each in self._heard.values() if each.at > recent), key=lambda h: h.at
        )
        nodes = {node.id: node for each in heard for node in each.report.nodes}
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

        A silent child is given up after the patience. One that is alive may itself be waiting.
        """
        patience = self.config.patience_seconds
        last = time.monotonic() + _PATIENCES_FOR_THE_LIVING * patience
        while self.takes_sums and (owing := self.plan.children_of(self.id) - self.ledger.children):
            heard = max(self._heard[c].at if c in self._heard else self.started for c in owing)
            left = min(heard + HEARTBEAT_SECONDS + patience, last) - time.monotonic()
            if left <= 0:
                names = ", ".join(sorted(child.hex() for child in owing))
                log.warning("round %d goes on without the funnels %s", self.plan.number, names)
                break
            try:
                await asyncio.wait_for(self._news.wait(), left)
            except TimeoutError:
                continue
        self.takes_sums = False
        return await self.scribe.do(self.ledger.total)

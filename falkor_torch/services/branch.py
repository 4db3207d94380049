"""A funnel with a parent: it follows the parent's rounds, and hands in its sum."""

import asyncio
import contextlib
import functools
import time

from falkor_torch.errors import FalkorError, ProtocolError, StoreError
from falkor_torch.network.refusals import BusyError, may_pass
from falkor_torch.network.remote import Caller, Remote, pauses
from falkor_torch.services import sizes
from falkor_torch.services.logs import Complaints, log
from falkor_torch.services.notices import Node, Phase, Places, Plan, Report, Status
from falkor_torch.services.station import ALIVE_SECONDS, HEARTBEAT_SECONDS, Station
from falkor_torch.services.tensors import context_of

_REPORT_GAP_SECONDS = 0.05


class Branch:
    """It stores no phase: after a restart it takes no upload until its parent has spoken.

    Its parent waits for as long as it reports. So it falls silent only when it cannot join the
    parent's round, could not store the next, or can never deliver its sum.
    """

    def __init__(self, station: Station, caller: Caller) -> None:
        config = station.config
        key = config.parent_key or station.job.coordinator
        assert key is not None
        assert config.parent is not None
        self._station = station
        self._parent = Remote(caller, "the parent", key, config.parent)
        self._node = Node(
            id=station.id, parent=key.id, address=str(config.address or config.listen)
        )
        self._complaints = Complaints()
        self._cannot_follow = self._cannot_deliver = False
        self._missing_bytes = 0  # the size of a round that the store has refused
        self._seen = ""
        self._poll: asyncio.Timeout | None = None

    async def follow(self) -> None:
        """Keep this funnel in its parent's round and phase."""
        station, waits = self._station, pauses()
        while True:
            status = None
            try:
                status = await self._next_status()
                await self._catch_up(status)
                self._seen, waits = status.mark, pauses()
                station.trouble, self._cannot_follow = "", False
            except BusyError:
                await asyncio.sleep(min(next(waits), HEARTBEAT_SECONDS / 4))
            except FalkorError as error:
                self._seen, station.trouble = "", str(error)
                if status is None:
                    self._cannot_follow |= not may_pass(error)
                else:  # between rounds it reports, so that the root learns which it has seen
                    self._cannot_follow = status.phase.is_running
                self._complaints.make(error)
                await asyncio.sleep(min(next(waits), HEARTBEAT_SECONDS))

    async def report(self) -> None:
        """Tell the parent of every change below, and at least once a heartbeat."""
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(_REPORT_GAP_SECONDS)
                if self._cannot_follow or self._cannot_deliver or not await self._has_room():
                    continue
                report = self._report()
                # A report on a connection that has died unnoticed must not hold up the next.
                sending = group.create_task(self._send_report(report))
                await asyncio.wait([sending], timeout=ALIVE_SECONDS / 2)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._station.until(functools.partial(self._differs_from, report))

    async def allot(self, number: int, leaf: bytes, wanted: Places) -> Places:
        """Pass a leaf's request for places on towards the root."""
        path, body = f"/rounds/{number}/places/{leaf.hex()}", [wanted.to_bytes()]
        return Places.from_bytes(await self._parent.request("POST", path, body, limit=sizes.SMALL))

    async def hand_in(self) -> None:
        """Send the sum of each round that is closing."""
        station = self._station
        while True:
            await station.until_turn(lambda: station.current and station.phase is Phase.CLOSING)
            mark = station.status().mark
            async with asyncio.TaskGroup() as group:
                sending = group.create_task(self._send_sum())
                await station.until_turn(functools.partial(self._has_left, mark))
                sending.cancel()

    async def _next_status(self) -> Status:
        try:
            async with asyncio.timeout(None) as self._poll:
                path = f"/status?seen={self._seen}"
                return Status.from_bytes(await self._parent.request("GET", path, limit=sizes.TREE))
        except TimeoutError:
            raise BusyError("the poll has brought no news") from None
        finally:
            self._poll = None

    def _expect_news(self) -> None:
        """A poll that does not bring it soon is on a connection that has died unnoticed."""
        if self._poll is not None and self._poll.when() is None:
            self._poll.reschedule(asyncio.get_running_loop().time() + ALIVE_SECONDS / 2)

    async def _catch_up(self, status: Status) -> None:
        station, number = self._station, status.number
        if number > station.plan.number and status.phase in {Phase.OPEN, Phase.CLOSING}:
            if station.current and station.phase.is_running:  # its end was missed
                station.enter(Phase.IDLE)
            path = f"/rounds/{number}"
            reply = await self._parent.request("GET", f"{path}/plan", limit=sizes.CLIENTS)
            plan, model = Plan.from_bytes(reply), memoryview(b"")
            if status.phase is Phase.OPEN and station.id in plan.children_of(self._node.parent):
                limit = sizes.model(station.job)
                model = await self._parent.request("GET", f"{path}/model", limit=limit)
                if await asyncio.to_thread(context_of, model) != plan.context:
                    raise ProtocolError(f"the parent's model is not that of round {number}")
            try:
                await station.scribe.do(station.ledger.begin, plan, model)
            except StoreError:
                self._missing_bytes = max(self._missing_bytes, len(reply) + len(model))
                raise
            if model:  # a round that leaves this funnel out proves nothing
                self._missing_bytes = 0
        if (number, status.token) == (station.ledger.plan.number, station.ledger.plan.token):
            station.enter(status.phase)
        elif number > station.plan.number:  # this funnel has missed a whole round
            station.enter(Phase.FINISHED if status.phase is Phase.FINISHED else Phase.IDLE)
        else:
            station.enter(Phase.IDLE)
            raise ProtocolError(
                f"the parent is at round {number}, but this funnel has seen another round "
                f"{station.plan.number}; have the coordinator open a round with a higher number"
            )

    async def _has_room(self) -> bool:
        if self._missing_bytes:
            try:
                await self._station.scribe.do(self._station.ledger.check_room, self._missing_bytes)
                self._missing_bytes = 0
            except StoreError as error:
                self._complaints.make(error)
                await asyncio.sleep(HEARTBEAT_SECONDS)
        return not self._missing_bytes

    async def _send_report(self, report: Report) -> None:
        station, sent = self._station, time.monotonic()
        try:
            body = [report.to_bytes()]
            mark = await self._parent.request("POST", "/reports", body, limit=sizes.SMALL)
        except BusyError:  # the round is not open there
            self._expect_news()
            return
        except FalkorError as error:
            self._complaints.make(error)
            return
        if mark != self._seen.encode():
            self._expect_news()
        station.reported = max(station.reported, sent)
        station.announce()
        if not station.trouble:
            self._complaints.settle()

    async def _send_sum(self) -> None:
        """Offer the sum until the round moves on, as a parent may lose it with its store."""
        station, number = self._station, self._station.plan.number
        if station.id not in station.plan.children_of(self._node.parent):
            return
        path = f"/rounds/{number}/sum?token={station.ledger.token.hex()}"
        waits, complaints, body = pauses(), Complaints(), None
        try:
            while True:
                try:
                    if body is None:
                        await station.scribe.recover()
                        self._cannot_deliver = False
                        body = (await station.collect()).to_buffers()
                    await self._parent.request("PUT", path, body)
                    await asyncio.sleep(ALIVE_SECONDS)
                except BusyError as busy:  # a restarted parent wants a report first
                    await asyncio.sleep(busy.seconds + next(waits))
                except FalkorError as error:
                    if body is not None and not may_pass(error):
                        self._cannot_deliver = True
                        log.error("the sum of round %d is refused for good: %s", number, error)
                        await asyncio.Future()  # until the round moves on
                    self._cannot_deliver = body is None
                    complaints.make(error)
                    await asyncio.sleep(next(waits))
        finally:
            self._cannot_deliver = False

    def _report(self) -> Report:
        station = self._station
        return Report(
            token=station.ledger.token,
            nodes=(self._node, *station.living_nodes()),
            number=station.plan.number,
            clients=station.clients,
            abstained=station.abstained,
            is_open=station.is_open,
            highest=station.highest,
        )

    def _differs_from(self, report: Report) -> bool:
        return self._report() != report

    def _has_left(self, mark: str) -> bool:
        return self._station.status().mark != mark

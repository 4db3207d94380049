"""A funnel with a parent: it follows the parent's rounds, and hands in its sum."""

import asyncio
import contextlib
import functools
import time

from falkor_torch.errors import FalkorError, ProtocolError
from falkor_torch.network.refusals import BusyError
from falkor_torch.network.remote import Caller, Remote, pauses
from falkor_torch.services import sizes
from falkor_torch.services.notices import Node, Phase, Plan, Report, Status
from falkor_torch.services.process import Complaints, log
from falkor_torch.services.station import HEARTBEAT_SECONDS, Station
from falkor_torch.services.tensors import context_of

_REPORT_GAP_SECONDS = 0.05


class Branch:
    """It stores no phase: after a restart it takes no upload until its parent has spoken."""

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
        self._stuck = False  # on its sum

    async def follow(self) -> None:
        """Keep this funnel in its parent's round and phase."""
        station, seen, waits = self._station, "", pauses()
        while True:
            try:
                reply = await self._parent.request("GET", f"/status?seen={seen}", limit=sizes.TREE)
                status = Status.from_bytes(reply)
                await self._catch_up(status)
                seen, waits, station.trouble = status.mark, pauses(), ""
            except BusyError:
                await asyncio.sleep(min(next(waits), HEARTBEAT_SECONDS / 4))
            except FalkorError as error:
                seen, station.trouble = "", str(error)
                self._complaints.make(error)
                await asyncio.sleep(min(next(waits), HEARTBEAT_SECONDS))

    async def report(self) -> None:
        """Tell the parent of every change below, and at least once a heartbeat.

        A funnel that cannot do its work stays silent, so that its parent goes on without it.
        """
        station = self._station
        while True:
            report = self._report()
            try:
                if station.trouble or self._stuck:
                    await asyncio.sleep(_REPORT_GAP_SECONDS)
                    continue
                await self._parent.request("POST", "/reports", [report.to_bytes()])
                station.reported = time.monotonic()
                self._complaints.settle()
            except FalkorError as error:
                self._complaints.make(error)
            await asyncio.sleep(_REPORT_GAP_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await station.until(functools.partial(self._differs_from, report))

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

    async def _catch_up(self, status: Status) -> None:
        station, number = self._station, status.number
        if number > station.plan.number and status.phase in {Phase.OPEN, Phase.CLOSING}:
            path = f"/rounds/{number}"
            reply = await self._parent.request("GET", f"{path}/plan", limit=sizes.CLIENTS)
            plan, model = Plan.from_bytes(reply), memoryview(b"")
            if station.id in plan.children_of(self._node.parent):
                limit = sizes.model(station.job)
                model = await self._parent.request("GET", f"{path}/model", limit=limit)
                if await asyncio.to_thread(context_of, model) != plan.context:
                    raise ProtocolError(f"the parent's model is not that of round {number}")
            await station.scribe.do(station.ledger.begin, plan, model)
        if (number, status.context) == (station.ledger.plan.number, station.ledger.plan.context):
            station.enter(status.phase)
        elif number > station.plan.number:  # this funnel has missed a whole round
            station.enter(Phase.FINISHED if status.phase is Phase.FINISHED else Phase.IDLE)
        else:
            station.enter(Phase.IDLE)
            raise ProtocolError(
                f"the parent is at round {number}, but this funnel has seen round "
                f"{station.plan.number}; have the coordinator open a round with a higher number"
            )

    async def _send_sum(self) -> None:
        station, number = self._station, self._station.plan.number
        if station.id not in station.plan.children_of(self._node.parent):
            return
        waits = pauses()
        try:
            while True:
                try:
                    body = (await station.collect()).to_buffers()
                    path = f"/rounds/{number}/sum?token={station.ledger.token.hex()}"
                    await self._parent.request("PUT", path, body)
                    return
                except BusyError as busy:  # a restarted parent wants a report first
                    self._stuck = False
                    await asyncio.sleep(busy.seconds + next(waits))
                except FalkorError as error:
                    self._stuck = True
                    self._complaints.make(error)
                    await asyncio.sleep(next(waits))
        except asyncio.CancelledError:
            if self._stuck:
                log.error("round %d went on without this funnel's sum", number)
            raise
        finally:
            self._stuck = False

    def _report(self) -> Report:
        station = self._station
        return Report(
            token=station.ledger.token,
            nodes=(self._node, *station.living_nodes()),
            number=station.plan.number,
            clients=station.clients,
        )

    def _differs_from(self, report: Report) -> bool:
        return self._report() != report

    def _has_left(self, mark: str) -> bool:
        return self._station.status().mark != mark

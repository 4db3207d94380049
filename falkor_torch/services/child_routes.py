"""What a funnel does for the funnels below it."""

import asyncio

from falkor_torch.aggregation import MaskedSum
from falkor_torch.errors import ProtocolError
from falkor_torch.network.refusals import BusyError, ForbiddenError, GoneError
from falkor_torch.network.service import Call, Service
from falkor_torch.services import sizes
from falkor_torch.services.ledger import ChildSum
from falkor_torch.services.logs import log
from falkor_torch.services.notices import Phase, Places, Report
from falkor_torch.services.places import Allot
from falkor_torch.services.requests import bytes_in, is_coordinator, number_in
from falkor_torch.services.station import Station
from falkor_torch.wire import Buffer


class ChildRoutes:
    """Children call their parent, so a parent needs no list of them."""

    def __init__(self, service: Service, station: Station, allot: Allot) -> None:
        self._station = station
        self._allot = allot
        self._funnels = {funnel.id for funnel in station.job.funnels}
        service.route("POST", "/reports", self._take_report)
        service.route("GET", "/status", self._give_status)
        service.route("GET", "/rounds/{number}/plan", self._give_plan)
        service.route("POST", "/rounds/{number}/places/{leaf}", self._give_places)
        service.route("PUT", "/rounds/{number}/sum", self._take_sum)

    async def _take_report(self, call: Call) -> list[Buffer]:
        """Reply with the mark, by which a child notices that its poll has died."""
        self._check_caller(call)
        async with call.body(sizes.TREE) as body:
            report = Report.from_bytes(body)
        if not {node.id for node in report.nodes} <= self._funnels:
            raise ProtocolError("the report lists a funnel that is not the job's")
        station = self._station
        station.hear(call.caller, report)
        # A child goes on acknowledging uploads for as long as its reports are taken.
        if report.is_open and not (station.is_open and station.plan.number == report.number):
            raise BusyError(f"round {report.number} is not open here")
        if report.is_open:
            station.check_in_touch()
        return [station.status().mark.encode()]

    async def _give_status(self, call: Call) -> list[Buffer]:
        station, seen = self._station, call.request.query.get("seen")
        if not is_coordinator(call, station.job):
            self._check_caller(call)

        def is_news() -> bool:
            return station.current and station.status().mark != seen

        if not is_news():
            async with call.waiting("nothing has changed"):
                await station.until_turn(is_news)
        return [station.status().to_bytes()]

    async def _give_plan(self, call: Call) -> list[Buffer]:
        self._check_caller(call)
        self._station.check_round(number_in(call, "number"))
        return [await asyncio.to_thread(self._station.plan.to_bytes)]

    async def _give_places(self, call: Call) -> list[Buffer]:
        number, leaf = number_in(call, "number"), bytes_in(call, "leaf")
        self._check_caller(call)
        async with call.body(sizes.SMALL) as body:
            wanted = Places.from_bytes(body)
        self._station.check_open(number)
        if not self._station.plan.is_leaf(leaf):
            raise ProtocolError(f"funnel {leaf.hex()} is no leaf in round {number}")
        return [(await self._allot(number, leaf, wanted)).to_bytes()]

    async def _take_sum(self, call: Call) -> None:
        station, child, number = self._station, call.caller, number_in(call, "number")
        self._check_caller(call)
        station.check_round(number)
        if child in station.ledger.children:
            return  # a retry, whose acknowledgement was lost
        with station.taking_sum(child, bytes_in(call, "token")):
            self._check_awaited(child, number)
            async with call.body(sizes.masked_sum(station.job)) as body:
                total = await asyncio.to_thread(MaskedSum.from_bytes, body)
                self._check_awaited(child, number)
                if not station.plan.clients.holds(total.cohort.ids()).all():
                    raise ProtocolError(f"the sum has a client not admitted to round {number}")
                await station.scribe.add(ChildSum(child, total))
        log.info("funnel %s handed in %d clients", child.hex(), len(total.cohort))

    def _check_awaited(self, child: bytes, number: int) -> None:
        station = self._station
        station.check_round(number)
        if child not in station.plan.children_of(station.id):
            raise GoneError(f"funnel {child.hex()} is no child of this one in round {number}")
        if station.phase is not Phase.CLOSING or not station.takes_sums:
            raise GoneError(f"round {number} is not waiting for sums")

    def _check_caller(self, call: Call) -> None:
        if call.caller not in self._funnels:
            raise ForbiddenError(f"{call.caller.hex()} is not one of the job's funnels")

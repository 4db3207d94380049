"""What a funnel does for the funnels below it."""

import asyncio

from aiohttp import web

from falkor_torch.errors import FalkorError, ProtocolError
from falkor_torch.network.refusals import BusyError, ForbiddenError
from falkor_torch.network.service import Call, Service
from falkor_torch.services import sizes
from falkor_torch.services.funnel.events import Counted
from falkor_torch.services.funnel.places import Allot
from falkor_torch.services.funnel.running import RunningFunnel
from falkor_torch.services.logs import log
from falkor_torch.services.messages import Heartbeat, Places
from falkor_torch.services.routes import (
    bytes_in,
    digest_in,
    is_coordinator,
    number_in,
    send_buffers,
    sum_size_in,
)
from falkor_torch.services.staging import offset_reply
from falkor_torch.wire import Buffer


class ChildHandlers:
    """Children call their parent, so a parent needs no list of them."""

    def __init__(self, service: Service, funnel: RunningFunnel, allot: Allot) -> None:
        self._funnel = funnel
        self._state = funnel.state
        self._allot = allot
        self._funnels = {each.id for each in funnel.job.funnels}
        service.route("POST", "/reports", self._take_report)
        service.route("GET", "/status", self._give_status)
        service.route("GET", "/rounds/{number}/plan", self._give_plan)
        service.route("POST", "/rounds/{number}/places/{leaf}", self._give_places)
        service.route("GET", "/rounds/{number}/sum", self._give_offset)
        service.route("PUT", "/rounds/{number}/sum", self._take_sum)
        service.route("PUT", "/rounds/{number}/empty-sum", self._take_empty_sum)

    async def _take_report(self, call: Call) -> list[Buffer]:
        """Reply with the mark, by which a child notices that its poll has died."""
        self._check_caller(call)
        async with call.body(sizes.TREE) as body:
            report = Heartbeat.from_bytes(body)
        if not {node.id for node in report.nodes} <= self._funnels:
            raise ProtocolError("the report lists a funnel that is not the job's")
        try:
            self._state.hear_report(call.caller, report)
        finally:
            self._funnel.announce()
        return [self._state.status().mark.encode()]

    async def _give_status(self, call: Call) -> list[Buffer]:
        state, seen = self._state, call.request.query.get("seen")
        if not is_coordinator(call, state.job):
            self._check_caller(call)

        def is_news() -> bool:
            return state.is_current and state.status().mark != seen

        if not is_news():
            async with call.waiting("nothing has changed"):
                await self._funnel.until_turn(is_news)
        return [state.status().to_bytes()]

    async def _give_plan(self, call: Call) -> web.StreamResponse:
        self._check_caller(call)
        self._state.check_round(number_in(call, "number"))
        return await send_buffers(call, [await asyncio.to_thread(self._state.plan.to_bytes)])

    async def _give_places(self, call: Call) -> list[Buffer]:
        number, leaf = number_in(call, "number"), bytes_in(call, "leaf")
        self._check_caller(call)
        async with call.body(sizes.SMALL) as body:
            wanted = Places.from_bytes(body)
        self._state.check_open(number)
        self._state.check_in_touch()
        if not self._state.plan.is_leaf(leaf):
            raise ProtocolError(f"funnel {leaf.hex()} is no leaf in round {number}")
        return [(await self._allot(number, leaf, wanted)).to_bytes()]

    async def _give_offset(self, call: Call) -> list[Buffer]:
        if self._is_wanted(call):
            reply = await self._funnel.uploads.offset(call, digest_in(call, "cohort").hex())
            if self._is_wanted(call):  # after any commit of it
                return reply
        return offset_reply(sum_size_in(call, self._funnel.job))

    async def _take_sum(self, call: Call) -> None:
        if not self._is_wanted(call):
            return
        funnel, child, number = self._funnel, call.caller, number_in(call, "number")
        name = digest_in(call, "cohort")

        def check() -> None:
            if not self._is_wanted(call):
                raise BusyError("this sum has just been stored")

        try:
            funnel.check_intact()
            size = sum_size_in(call, funnel.job)
            async with funnel.uploads.receiving(call, name.hex(), size, check=check) as words:
                cohort = await funnel.uploads.cohort_of(child, words, name)
                cohort.round.check_round(self._state.round.id, "the masked sum")
                await funnel.count(number, Counted(child, cohort.members, words))
        except FalkorError as error:
            funnel.setback = f"; the last try failed: {error}"
            raise
        log.info("funnel %s handed in %d clients", child.hex(), len(cohort))

    async def _take_empty_sum(self, call: Call) -> None:
        if self._is_wanted(call):
            await self._funnel.count(number_in(call, "number"), Counted(call.caller, b""))
            log.info("funnel %s handed in 0 clients", call.caller.hex())

    def _is_wanted(self, call: Call) -> bool:
        """False is for a retry. A sum is taken only from the store that the reports come from."""
        state, child = self._state, call.caller
        self._check_caller(call)
        if not state.wants_sum(number_in(call, "number"), child):
            return False
        if not state.children.has_reported(child, bytes_in(call, "token")):
            raise BusyError("this funnel's report has yet to come")
        state.children.stir(child)
        return True

    def _check_caller(self, call: Call) -> None:
        if call.caller not in self._funnels:
            raise ForbiddenError(f"{call.caller.hex()} is not one of the job's funnels")

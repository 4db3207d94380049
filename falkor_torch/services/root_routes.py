"""What only the root does: it relays enrolments, obeys the coordinator, and hands out results."""

from aiohttp import web

from falkor_torch.aggregation import Enrolment
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.errors import ProtocolError
from falkor_torch.network.refusals import ForbiddenError, GoneError
from falkor_torch.network.service import Call, Service
from falkor_torch.services import sizes
from falkor_torch.services.client_routes import send_file
from falkor_torch.services.notices import Phase, number_in
from falkor_torch.services.root import Root
from falkor_torch.wire import Buffer


class RootRoutes:
    """The coordinator calls with the root's own identity."""

    def __init__(self, service: Service, root: Root) -> None:
        self._root = root
        self._station = root.station
        service.route("POST", "/enrolments", self._relay_enrolment)
        service.route("GET", "/clients", self._list_clients)
        service.route("PUT", "/rounds/{number}", self._open)
        service.route("POST", "/rounds/{number}/close", self._close)
        service.route("POST", "/rounds/{number}/cancel", self._cancel)
        service.route("GET", "/rounds/{number}/result", self._give_result)
        service.route("POST", "/finish", self._finish)

    async def _relay_enrolment(self, call: Call) -> None:
        # Anyone may ask, so it takes a place among the waiting and cannot crowd out the rest.
        async with call.waiting("the root is relaying other enrolments"):
            async with call.body(sizes.SMALL) as body:
                enrolment = Enrolment.from_bytes(body)
            if enrolment.client != call.caller:
                raise ForbiddenError("a client sends its own enrolments")
            await self._root.servers.enrol(enrolment)

    async def _list_clients(self, call: Call) -> list[Buffer]:
        self._check_coordinator(call)
        return [(await self._root.servers.enrolled()).packed]

    async def _open(self, call: Call) -> None:
        """The body is the ids of any chosen clients, and then the model."""
        self._check_coordinator(call)
        number, count, milliseconds, chosen = (
            number_in(call, name) for name in ("number", "count", "milliseconds", "chosen")
        )
        async with call.body(sizes.CLIENTS + sizes.model(self._station.job)) as body:
            sample = ClientSet(bytes(body[:chosen])) if chosen else None
            await self._root.open(number, body[chosen:], sample, count, milliseconds / 1000)

    async def _close(self, call: Call) -> None:
        self._check_coordinator(call)
        await self._root.close(number_in(call, "number"))

    async def _cancel(self, call: Call) -> None:
        self._check_coordinator(call)
        await self._root.fail(number_in(call, "number"), "the coordinator cancelled it")

    async def _finish(self, call: Call) -> None:
        self._check_coordinator(call)
        await self._root.finish()

    async def _give_result(self, call: Call) -> web.StreamResponse:
        """Wait for a round to end, and reply with the latest result that there is."""
        station, number = self._station, number_in(call, "number")
        if call.caller not in station.plan.clients:
            self._check_coordinator(call)
        if number > station.plan.number:
            raise ProtocolError(f"round {number} has not been opened")

        def has_ended() -> bool:
            return station.plan.number > number or not station.phase.is_running

        if not has_ended():
            async with call.waiting(f"round {number} is {station.phase}"):
                await station.until_turn(has_ended)
        if station.plan.number == number and station.phase is Phase.FAILED:
            raise ProtocolError(f"round {number} failed: {station.detail}")
        if not station.ledger.result_file.exists():
            raise GoneError(f"round {number} has no result")
        return await send_file(call, station.ledger.result_file)

    def _check_coordinator(self, call: Call) -> None:
        if call.caller != self._station.id:
            raise ForbiddenError("only the job's coordinator may ask for this")

"""What only the root does: it relays enrolments, obeys the coordinator, and hands out results."""

from aiohttp import web

from falkor_torch.aggregation import Enrolment
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.errors import ProtocolError
from falkor_torch.network.refusals import ForbiddenError
from falkor_torch.network.service import Call, Line, Service
from falkor_torch.services import sizes
from falkor_torch.services.client_routes import send_file
from falkor_torch.services.ledger import NOT_A_READER
from falkor_torch.services.notices import Phase, Receipt
from falkor_torch.services.requests import bytes_in, is_coordinator, number_in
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
        service.route("GET", "/rounds/{number}/receipt", self._give_receipt)
        service.route("POST", "/finish", self._finish)

    async def _relay_enrolment(self, call: Call) -> None:
        async with call.waiting("the root is relaying other enrolments", Line.ENROLMENT):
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
        token = bytes_in(call, "token")
        async with call.body(sizes.CLIENTS + sizes.model(self._station.job)) as body:
            sample = ClientSet(bytes(body[:chosen])) if chosen else None
            await self._root.open(number, token, body[chosen:], sample, count, milliseconds / 1000)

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
        """Wait for a round to end, and reply with its result's hash and then that result."""
        station, number = self._station, number_in(call, "number")
        client = None if is_coordinator(call, station.job) else call.caller
        if number > station.plan.number:
            raise ProtocolError(f"round {number} has not been opened")
        if client and number == station.plan.number and client not in station.plan.clients:
            raise ForbiddenError(NOT_A_READER)
        await self._until_past(call, number, {Phase.OPEN, Phase.CLOSING, Phase.SEALED})
        if station.plan.number == number and station.phase is Phase.FAILED:
            raise ProtocolError(f"round {number} failed: {station.detail}")
        file, digest = await station.scribe.do(station.ledger.open_result, number, client)
        return await send_file(call, file, digest)

    async def _give_receipt(self, call: Call) -> list[Buffer]:
        """Wait until a round's cohort is fixed, and tell the caller whether it is in it."""
        station, number = self._station, number_in(call, "number")
        if number > station.plan.number:  # the root has lost its store
            return [Receipt(known=False).to_bytes()]
        if call.caller in station.plan.clients:
            await self._until_past(call, number, {Phase.OPEN, Phase.CLOSING})
        return [(await station.scribe.do(station.ledger.receipt, call.caller, number)).to_bytes()]

    async def _until_past(self, call: Call, number: int, phases: set[Phase]) -> None:
        station = self._station
        line = Line.PARTNER if is_coordinator(call, station.job) else Line.NEWS

        def is_past() -> bool:
            return station.plan.number > number or station.phase not in phases

        if not is_past():
            async with call.waiting(f"round {number} is {station.phase}", line):
                await station.until_turn(is_past)

    def _check_coordinator(self, call: Call) -> None:
        if not is_coordinator(call, self._station.job):
            raise ForbiddenError("only the job's coordinator may ask for this")

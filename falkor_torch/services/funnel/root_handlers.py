"""What only the root does: it relays enrolments, obeys the coordinator, and hands out results."""

from aiohttp import web

from falkor_torch.aggregation import Enrolment
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.errors import ProtocolError
from falkor_torch.network.lines import Line
from falkor_torch.network.refusals import ForbiddenError, GoneError
from falkor_torch.network.service import Call, Service
from falkor_torch.services import sizes
from falkor_torch.services.funnel.root import Opening, Root
from falkor_torch.services.messages import Phase, Receipt
from falkor_torch.services.routes import (
    bytes_in,
    digest_in,
    is_coordinator,
    number_in,
    send_file,
)
from falkor_torch.services.staging import Staging
from falkor_torch.wire import Buffer

_NOT_A_READER = "a result is only for the coordinator, and the clients admitted to its round"


class RootHandlers:
    """The coordinator calls with the root's own identity."""

    def __init__(self, service: Service, root: Root) -> None:
        self._root = root
        self._funnel = root.funnel
        self._state = root.funnel.state
        self._models = Staging(root.funnel.store.incoming)
        service.route("POST", "/enrolments", self._relay_enrolment)
        service.route("GET", "/clients", self._list_clients)
        service.route("GET", "/models/{digest}", self._give_offset)
        service.route("PUT", "/models/{digest}", self._take_model)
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

    async def _give_offset(self, call: Call) -> list[Buffer]:
        self._check_coordinator(call)
        return await self._models.offset(call, digest_in(call, "digest").hex())

    async def _take_model(self, call: Call) -> None:
        """The next round's. One that could not be opened is refused before it is sent."""
        self._check_coordinator(call)
        size = number_in(call, "size", 0, sizes.model(self._funnel.job))
        self._state.check_between_rounds()
        self._funnel.check_disk(size)
        async with self._models.receiving(call, digest_in(call, "digest").hex(), size):
            pass

    async def _open(self, call: Call) -> None:
        """The body is the ids of any chosen clients. The model has come before."""
        self._check_coordinator(call)
        number, count, milliseconds = (
            number_in(call, name) for name in ("number", "count", "milliseconds")
        )
        token, context = bytes_in(call, "token"), digest_in(call, "model")
        async with call.body(sizes.CLIENTS) as body:
            sample = ClientSet(bytes(body)) if body else None
        opening = Opening(number, token, context, sample, count, milliseconds / 1000)
        if self._state.wants_round(number, token):
            await self._root.open(opening, self._models, call)

    async def _close(self, call: Call) -> None:
        self._check_coordinator(call)
        number = number_in(call, "number")
        await self._funnel.committer.commit(lambda: self._state.close(number))

    async def _cancel(self, call: Call) -> None:
        self._check_coordinator(call)
        await self._root.fail(number_in(call, "number"), "the coordinator cancelled it")

    async def _finish(self, call: Call) -> None:
        self._check_coordinator(call)
        await self._funnel.committer.commit(self._state.finish)

    async def _give_result(self, call: Call) -> web.StreamResponse:
        """Wait for a round to end, and reply with its result and then that result's hash."""
        funnel, state, number = self._funnel, self._state, number_in(call, "number")
        client = None if is_coordinator(call, state.job) else call.caller
        if number > state.plan.number:
            raise ProtocolError(f"round {number} has not been opened")
        if client and number == state.plan.number and client not in state.plan.clients:
            raise ForbiddenError(_NOT_A_READER)
        if state.published.number < number:
            await self._until_past(call, number, {Phase.OPEN, Phase.CLOSING, Phase.SEALED})
        if state.is_in(number, Phase.FAILED):
            raise ProtocolError(f"round {number} failed: {state.detail}")
        latest, readers, digest = state.published
        if latest < number:
            raise GoneError(f"round {number} failed, and has no result")
        if latest > number:
            raise GoneError(f"the root keeps only its latest result, of round {latest}")
        if client is not None and client not in readers:
            raise ForbiddenError(_NOT_A_READER)
        cure = f"the result of round {number} is lost, so open another round"
        file = await funnel.files.open(funnel.store.result_file, digest, cure)
        return await send_file(call, file, Line.DOWNLOAD if client else None, tail=digest)

    async def _give_receipt(self, call: Call) -> list[Buffer]:
        """Wait until a round's cohort is fixed, and tell the caller whether it is in it."""
        state, number = self._state, number_in(call, "number")
        if number > state.plan.number:  # the root has lost its store
            return [Receipt(known=False).to_bytes()]
        if call.caller in state.plan.clients:
            await self._until_past(call, number, {Phase.OPEN, Phase.CLOSING})
        if number == state.plan.number:
            return [Receipt(nonce=state.nonce_of(call.caller)).to_bytes()]
        return [state.receipts.of(call.caller, number).to_bytes()]

    async def _until_past(self, call: Call, number: int, phases: set[Phase]) -> None:
        state = self._state
        line = Line.PARTNER if is_coordinator(call, state.job) else Line.NEWS

        def is_past() -> bool:
            return state.plan.number > number or state.phase not in phases

        if not is_past():
            async with call.waiting(f"round {number} is {state.phase}", line):
                await self._funnel.until_turn(is_past)

    def _check_coordinator(self, call: Call) -> None:
        if not is_coordinator(call, self._state.job):
            raise ForbiddenError("only the job's coordinator may ask for this")

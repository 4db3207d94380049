"""What a funnel does for clients."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from aiohttp import web

from falkor_torch.errors import ProtocolError
from falkor_torch.network.lines import Line
from falkor_torch.network.refusals import BusyError, GoneError
from falkor_torch.network.service import Call, Service
from falkor_torch.services.funnel.events import Abstained, Counted
from falkor_torch.services.funnel.running import RunningFunnel
from falkor_torch.services.funnel.state import no_place
from falkor_torch.services.messages import NO_ROUND, Invitation, Phase
from falkor_torch.services.routes import bytes_in, digest_in, number_in, send_file
from falkor_torch.services.staging import offset_reply
from falkor_torch.services.vector_bodies import tail_offset
from falkor_torch.wire import Buffer

_SHORTEST_PAUSE_SECONDS = 0.25


class ClientHandlers:
    """Invitations, the global model, and uploads."""

    def __init__(
        self,
        service: Service,
        funnel: RunningFunnel,
        count: Callable[[int, Counted], Awaitable[None]],
        has_joined: Callable[[bytes], bool] = lambda client: True,
    ) -> None:
        self._service = service
        self._funnel = funnel
        self._state = funnel.state
        self._count = count
        self._has_joined = has_joined
        self._upload_bytes = tail_offset(funnel.job.words)
        service.route("GET", "/invitation", self._invite)
        service.route("GET", "/rounds/{number}/model", self._give_model)
        service.route("GET", "/rounds/{number}/uploads/{nonce}", self._give_offset)
        service.route("PUT", "/rounds/{number}/uploads/{nonce}", self._take_upload)
        service.route("PUT", "/rounds/{number}/abstentions/{nonce}", self._take_abstention)

    async def _invite(self, call: Call) -> list[Buffer]:
        state, after = self._state, number_in(call, "after", NO_ROUND)
        state.check_in_touch()
        news = functools.partial(self._news_for, call.caller, after)
        may_wait = call.caller in state.plan.clients and "now" not in call.request.query
        pause = 0.0
        if news() is None and may_wait:
            try:
                async with call.waiting("no round is open", Line.NEWS):
                    await self._funnel.until_turn(news)
            except BusyError as busy:
                pause = busy.seconds
        invitation = news() or Invitation(action="wait")
        is_idle = invitation.action in {"wait", "go home"}
        is_unknown = invitation.action == "wait" and call.caller not in state.plan.clients
        if is_unknown and not await asyncio.to_thread(self._has_joined, call.caller):
            # The root has lost its store, and so may a server.
            invitation = Invitation(action="join")
        if is_idle and "now" not in call.request.query:
            pause = _SHORTEST_PAUSE_SECONDS + (pause or self._service.lines.book_return())
            invitation = invitation.model_copy(update={"seconds": pause})
        return [invitation.to_bytes()]

    def _news_for(self, client: bytes, after: int) -> Invitation | None:
        state, plan = self._state, self._state.plan
        if state.is_current and state.phase is Phase.FINISHED:
            return Invitation(action="go home")
        if not state.is_open or plan.number <= after:
            return None
        if client not in plan.clients:
            return Invitation(action="sit out" if plan.sampled else "join", number=plan.number)
        return Invitation(
            action="train",
            number=plan.number,
            context=plan.context,
            tickets=plan.tickets,
            leaf=plan.leaf_of(client),
        )

    async def _give_model(self, call: Call) -> web.StreamResponse:
        state, number = self._state, number_in(call, "number")
        state.check_round(number)
        is_child = call.caller in state.plan.children_of(state.id)
        if not is_child:
            state.check_client(call.caller)
        state.check_open(number)
        if not is_child:
            state.check_in_touch()
            if state.nonce_of(call.caller) is not None:
                raise GoneError("this client has already uploaded to this round")
        file, line = await self._funnel.open_model(number), None if is_child else Line.DOWNLOAD
        return await send_file(call, file, line, check=lambda: state.check_open(number))

    async def _give_offset(self, call: Call) -> list[Buffer]:
        number, nonce = number_in(call, "number"), bytes_in(call, "nonce")
        if self._state.wants_upload(number, call.caller, nonce):
            reply = await self._funnel.uploads.offset(call, nonce.hex())
            if self._state.wants_upload(number, call.caller, nonce):  # after any commit of it
                return reply
        return offset_reply(self._upload_bytes)

    async def _take_upload(self, call: Call) -> None:
        funnel, state, client = self._funnel, self._state, call.caller
        number, nonce = number_in(call, "number"), bytes_in(call, "nonce")
        if not self._is_wanted(call, number, nonce):
            return
        funnel.check_intact()
        if state.is_crowded:  # which spares the client the sending
            raise no_place(self._service.lines.book_return())

        def check() -> None:
            if not state.wants_upload(number, client, nonce):
                raise BusyError("this upload has just been stored")

        arrival = funnel.uploads.receiving(
            call, nonce.hex(), self._upload_bytes, Line.UPLOAD, check
        )
        async with arrival as words:
            await self._count(number, Counted(None, client + nonce, words))

    async def _take_abstention(self, call: Call) -> None:
        number, nonce = number_in(call, "number"), bytes_in(call, "nonce")
        if self._is_wanted(call, number, nonce):
            if self._funnel.job.privacy is not None:
                raise ProtocolError("under privacy nobody abstains; upload zeros")
            await self._funnel.committer.admit((number, Abstained(call.caller, nonce)))

    def _is_wanted(self, call: Call, number: int, nonce: bytes) -> bool:
        """False is for a retry, whose acknowledgement was lost."""
        state = self._state
        if not state.wants_upload(number, call.caller, nonce):
            return False
        state.check_in_touch()
        if digest_in(call, "round") != state.round.digest:
            raise ProtocolError(
                f"the upload is for another round {number}; its sender may have been shown another "
                "model, or other tickets"
            )
        return True

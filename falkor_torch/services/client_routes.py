"""What a funnel does for clients."""

import asyncio
import functools
import itertools
import os
from collections.abc import Awaitable, Callable
from typing import BinaryIO

import torch
from aiohttp import web

from falkor_torch.aggregation import Upload
from falkor_torch.errors import ProtocolError
from falkor_torch.network.bodies import PIECE_BYTES
from falkor_torch.network.refusals import BusyError, ForbiddenError, GoneError
from falkor_torch.network.service import Call, Line, Service
from falkor_torch.services.checked_files import reading
from falkor_torch.services.notices import NO_ROUND, Invitation, Phase, another_upload_counts
from falkor_torch.services.requests import bytes_in, number_in
from falkor_torch.services.station import Station
from falkor_torch.wire import Buffer

_SHORTEST_PAUSE_SECONDS = 0.25
_COUNT_BYTES = 8


class ClientRoutes:
    """Invitations, the global model, and uploads."""

    def __init__(
        self,
        service: Service,
        station: Station,
        store: Callable[[Upload], Awaitable[None]],
        has_joined: Callable[[bytes], bool] = lambda client: True,
        check_room: Callable[[], None] = lambda: None,
    ) -> None:
        self._check_room = check_room
        self._has_joined = has_joined
        self._station = station
        self._store = store
        self._uploading: set[bytes] = set()
        self._service = service
        service.route("GET", "/invitation", self._invite)
        service.route("GET", "/rounds/{number}/model", self._give_model)
        service.route("PUT", "/rounds/{number}/uploads/{nonce}", self._take_upload)

    async def _invite(self, call: Call) -> list[Buffer]:
        station, after = self._station, number_in(call, "after", NO_ROUND)
        station.check_in_touch()
        news = functools.partial(self._news_for, call.caller, after)
        may_wait = call.caller in station.plan.clients and "now" not in call.request.query
        pause = 0.0
        if news() is None and may_wait:
            try:
                async with call.waiting("no round is open", Line.NEWS):
                    await station.until_turn(news)
            except BusyError as busy:
                pause = busy.seconds
        invitation = news() or Invitation(action="wait")
        is_idle = invitation.action in {"wait", "go home"}
        is_unknown = invitation.action == "wait" and call.caller not in station.plan.clients
        if is_unknown and not await asyncio.to_thread(self._has_joined, call.caller):
            # The root has lost its store, and so may a server.
            invitation = Invitation(action="join")
        if is_idle and "now" not in call.request.query:
            pause = _SHORTEST_PAUSE_SECONDS + (pause or self._service.book_return())
            invitation = invitation.model_copy(update={"seconds": pause})
        return [invitation.to_bytes()]

    def _news_for(self, client: bytes, after: int) -> Invitation | None:
        station, plan = self._station, self._station.plan
        if station.current and station.phase is Phase.FINISHED:
            return Invitation(action="go home")
        if not station.current or station.phase is not Phase.OPEN or plan.number <= after:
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
        station, number = self._station, number_in(call, "number")
        await station.scribe.recover()
        station.check_round(number)
        if call.caller not in station.plan.children_of(station.id):
            self._check_client(call.caller)
            station.check_open(number)
            if self._nonce_on_disk(call.caller) is not None:
                raise GoneError("this client has already uploaded to this round")
        return await send_file(call, await station.scribe.do(station.ledger.open_model, number))

    async def _take_upload(self, call: Call) -> None:
        station, client, number = self._station, call.caller, number_in(call, "number")
        await station.scribe.recover()
        station.check_round(number)
        self._check_client(client)
        nonce = bytes_in(call, "nonce")
        if (known := self._nonce_on_disk(client)) == nonce:
            return  # a retry, whose acknowledgement was lost
        if known is not None:
            raise another_upload_counts(client, number)
        station.check_open(number)
        self._uploading.add(client)
        try:
            await self._receive(call, nonce)
        finally:
            self._uploading.remove(client)
        station.announce()

    async def _receive(self, call: Call, nonce: bytes) -> None:
        """Check all but the words first, and read those straight into a tensor."""
        station = self._station
        round_, words = station.plan.round_of(station.job), station.job.words
        abstention = Upload(round_.id, call.caller, nonce, torch.empty(0, dtype=torch.int64))
        head = abstention.to_bytes()
        size = len(head) + 8 * words
        abstains = call.size(size) == len(head) and station.job.privacy is None
        if not abstains:
            head = head[:-_COUNT_BYTES] + words.to_bytes(_COUNT_BYTES, "little")
            if call.size(size) != size:
                raise ProtocolError(
                    f"an upload to this job has {size:,} bytes, not {call.size(size):,}; "
                    "send exactly what Upload.to_bytes() returned"
                )
            self._check_room()
        async with call.room(call.size(size)):
            if (found := bytes(await call.read(len(head)))) != head:
                sent = Upload.from_bytes(found[:-_COUNT_BYTES] + bytes(_COUNT_BYTES))
                sent.round.check_round(round_.id, "the upload")
                raise ProtocolError("the upload's client, nonce or length is not the request's")
            upload = abstention
            if not abstains:
                payload = torch.frombuffer(await call.read(8 * words), dtype=torch.int64)
                upload = Upload(round_.id, call.caller, nonce, payload)
            station.check_open(round_.number)
            await self._store(upload)

    def _nonce_on_disk(self, client: bytes) -> bytes | None:
        if client in self._uploading:  # the sum may have it before the disk does
            raise BusyError("an upload of this client is on its way in")
        if self._station.ledger.plan.number != self._station.plan.number:
            raise BusyError("the next round is opening")
        return self._station.ledger.nonce_of(client)

    def _check_client(self, client: bytes) -> None:
        plan = self._station.plan
        if client not in plan.clients:
            raise ForbiddenError(
                f"client {client.hex()} is not admitted to round {plan.number}; it must be "
                "enrolled with every server before a round opens"
            )
        leaf = plan.leaf_of(client)
        if leaf is None and self._station.config.parent is not None:
            raise ForbiddenError(f"in round {plan.number} the root takes the uploads")
        if leaf is not None and leaf.id != self._station.id:
            raise ForbiddenError(f"in round {plan.number} this client's leaf is {leaf.address}")


async def send_file(call: Call, file: BinaryIO, head: bytes = b"") -> web.StreamResponse:
    """Reply with `head` and then a file of the store, a piece at a time, and close the file."""

    def read() -> bytes:
        with reading(file.name):
            return file.read(PIECE_BYTES)

    size = len(head) + os.fstat(file.fileno()).st_size
    with file, call.place(Line.DOWNLOAD, "others are downloading; try again", size):
        return await call.reply(size, itertools.chain([head], iter(read, b"")))

"""What a funnel does for clients."""

import functools
import os
from pathlib import Path

import torch
from aiohttp import web

from falkor_torch.aggregation import Upload
from falkor_torch.errors import ProtocolError, StoreError
from falkor_torch.network.bodies import PIECE_BYTES
from falkor_torch.network.refusals import BusyError, ForbiddenError, GoneError
from falkor_torch.network.service import Call, Line, Service
from falkor_torch.services.notices import NO_ROUND, Invitation, Phase
from falkor_torch.services.requests import bytes_in, number_in
from falkor_torch.services.station import Station
from falkor_torch.wire import Buffer

_SHORTEST_PAUSE_SECONDS = 0.25
_COUNT_BYTES = 8


class ClientRoutes:
    """Invitations, the global model, and uploads."""

    def __init__(self, service: Service, station: Station) -> None:
        self._station = station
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
        if invitation.action in {"wait", "go home"} and "now" not in call.request.query:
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
        leaf = plan.leaf_of(client)
        return Invitation(action="train", number=plan.number, context=plan.context, leaf=leaf)

    async def _give_model(self, call: Call) -> web.StreamResponse:
        station = self._station
        station.check_round(number_in(call, "number"))
        if call.caller not in station.plan.children_of(station.id):
            self._check_client(call.caller)
            self._check_open()
            if self._nonce_on_disk(call.caller) is not None:
                raise GoneError("this client has already uploaded to this round")
        return await send_file(call, station.ledger.model_file)

    async def _take_upload(self, call: Call) -> None:
        station, client, number = self._station, call.caller, number_in(call, "number")
        station.check_round(number)
        self._check_client(client)
        nonce = bytes_in(call, "nonce")
        if (known := self._nonce_on_disk(client)) == nonce:
            return  # a retry, whose acknowledgement was lost
        if known is not None:
            raise GoneError(
                f"client {client.hex()} has already sent a different upload for round {number}, "
                "and that one counts"
            )
        self._check_open()
        self._uploading.add(client)
        try:
            await self._receive(call, nonce)
        finally:
            self._uploading.remove(client)
        station.announce()

    async def _receive(self, call: Call, nonce: bytes) -> None:
        """Check all but the words first, and read those straight into a tensor."""
        station = self._station
        round_, words = (
            station.job.round(station.plan.number, station.plan.context),
            station.job.words,
        )
        hollow = Upload(round_.id, call.caller, nonce, torch.empty(0, dtype=torch.int64))
        head = hollow.to_bytes()[:-_COUNT_BYTES] + words.to_bytes(_COUNT_BYTES, "little")
        size = len(head) + 8 * words
        if call.size(size) != size:
            raise ProtocolError(
                f"an upload to this job has {size:,} bytes, not {call.size(size):,}; "
                "send exactly what Upload.to_bytes() returned"
            )
        async with call.room(size):
            if (found := bytes(await call.read(len(head)))) != head:
                sent = Upload.from_bytes(found[:-_COUNT_BYTES] + bytes(_COUNT_BYTES))
                sent.round.check_round(round_.id, "the upload")
                raise ProtocolError("the upload's client, nonce or length is not the request's")
            payload = torch.frombuffer(await call.read(8 * words), dtype=torch.int64)
            station.check_round(round_.number)
            self._check_open()
            await station.scribe.add(Upload(round_.id, call.caller, nonce, payload))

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
        if (leaf := plan.leaf_of(client)) is not None and leaf.id != self._station.id:
            raise ForbiddenError(f"in round {plan.number} this client's leaf is {leaf.address}")

    def _check_open(self) -> None:
        if self._station.phase is not Phase.OPEN:
            number = self._station.plan.number
            raise GoneError(f"round {number} is closed; take part in the next one")
        self._station.check_in_touch()


async def send_file(call: Call, path: Path) -> web.StreamResponse:
    """Reply with a file of the store, a piece at a time."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}") from None
    size = os.fstat(file.fileno()).st_size
    with file, call.place(Line.DOWNLOAD, "others are downloading; try again", size):
        return await call.reply(size, iter(lambda: file.read(PIECE_BYTES), b""))

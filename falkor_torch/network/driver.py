"""Runs a party program over open links."""

import asyncio
import contextlib
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Generic, TypeAlias, TypeVar

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType, web

from falkor_torch.parties import Envelope, Party, PartyId, Program
from falkor_torch.parties.party import MAX_EARLY_BYTES

T = TypeVar("T")

Link: TypeAlias = ClientWebSocketResponse | web.WebSocketResponse

MAX_MESSAGE_BYTES = MAX_EARLY_BYTES

# An envelope is two binary frames, so that no body is copied: its serial and step, then its body.
_SERIAL = struct.Struct("<Q")
_BATCH_BYTES = 2**24


class Driver(Generic[T]):
    """Computes in a thread, so that links are read meanwhile. A closed link is a dropout."""

    def __init__(
        self, me: PartyId, program: Program[T], links: Mapping[PartyId, Link], timeout: float
    ) -> None:
        self.party = Party(me, program)
        self._links = dict(links)
        self._timeout = timeout
        self._arrivals: asyncio.Queue[tuple[PartyId, Envelope | str]] = asyncio.Queue()
        self._queued_bytes: Counter[PartyId] = Counter()

    async def run(self) -> T:
        """Return the program's result. Each step may take `timeout` seconds."""
        readers = [asyncio.create_task(self._read(*each)) for each in self._links.items()]
        try:
            while not self.party.done:
                outgoing, more = self.party.run(), True
                while more:
                    batch, more = await asyncio.to_thread(_next_batch, outgoing)
                    await asyncio.gather(*(self._send(*each) for each in batch.items()))
                await self._wait()
            await self._hang_up()
            return self.party.result
        finally:
            for reader in readers:
                reader.cancel()
            await asyncio.gather(*readers, return_exceptions=True)

    async def _hang_up(self) -> None:
        """With its reader cancelled, a dialled link would close before its data had landed."""
        dialled = (
            each for each in self._links.values() if isinstance(each, ClientWebSocketResponse)
        )
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                await asyncio.gather(*(link.close() for link in dialled))

    async def _wait(self) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                while not (self.party.done or self.party.ready):
                    sender, arrival = await self._arrivals.get()
                    if isinstance(arrival, str):
                        self.party.lose(sender, arrival)
                    else:
                        self._queued_bytes[sender] -= len(arrival.step) + len(arrival.body)
                        self.party.receive(arrival)
        except TimeoutError:
            self.party.time_out()

    async def _read(self, sender: PartyId, link: Link) -> None:
        reason = "sent too much ahead of time"
        while self._queued_bytes[sender] <= MAX_EARLY_BYTES:
            head = await link.receive()
            body = await link.receive() if head.type is WSMsgType.BINARY else head
            if body.type is not WSMsgType.BINARY or len(head.data) < _SERIAL.size:
                reason = "closed its link"
                break
            (serial,) = _SERIAL.unpack_from(head.data)
            step = head.data[_SERIAL.size :].decode(errors="replace")
            self._queued_bytes[sender] += len(step) + len(body.data)
            envelope = Envelope(sender, self.party.me, step, serial, body.data)
            self._arrivals.put_nowait((sender, envelope))
        self._arrivals.put_nowait((sender, reason))

    async def _send(self, receiver: PartyId, envelopes: list[Envelope]) -> None:
        if receiver == self.party.me:
            for envelope in envelopes:
                self.party.receive(envelope)
        elif (
            link := self._links.pop(receiver, None)
        ) is not None:  # put back only if it still works
            with contextlib.suppress(ClientError, OSError):
                async with asyncio.timeout(self._timeout):
                    for envelope in envelopes:
                        await link.send_bytes(
                            _SERIAL.pack(envelope.serial) + envelope.step.encode()
                        )
                        await link.send_frame(envelope.body, WSMsgType.BINARY)  # type: ignore[arg-type]
                self._links[receiver] = link


def _next_batch(outgoing: Iterator[Envelope]) -> tuple[dict[PartyId, list[Envelope]], bool]:
    """Return envelopes by their receivers, and whether more may follow."""
    batch, size = defaultdict(list), 0
    for envelope in outgoing:
        batch[envelope.receiver].append(envelope)
        if (size := size + len(envelope.body)) >= _BATCH_BYTES:
            return batch, True
    return batch, False

"""Links parties by WebSockets for one run of their programs."""

import asyncio
import contextlib
import hashlib
import socket
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from aiohttp import web

from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.errors import ArgumentError, FalkorError
from falkor_torch.network.address import Address
from falkor_torch.network.blocking import block_on
from falkor_torch.network.driver import MAX_MESSAGE_BYTES, Driver, Link
from falkor_torch.network.refusals import BusyError
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.network.retries import persist
from falkor_torch.network.service import Call, Limits, Service
from falkor_torch.parties import PartyId, Program

T = TypeVar("T")


class Peer(NamedTuple):
    """Another party. One with an address is dialled, and one without is expected to dial."""

    identity: PublicIdentity
    address: str | None = None


class PeerLinks:
    """Runs programs for a service, whose peers reach them by the name of a session.

    `on_dial` is told the caller's id and the session of each dial, and may start that session.
    """

    def __init__(
        self, service: Service, on_dial: Callable[[bytes, str], None] | None = None
    ) -> None:
        self._on_dial = on_dial
        self._service = service
        self._awaited: dict[tuple[str, bytes], asyncio.Future[Link]] = {}
        self._endings: dict[str, asyncio.Event] = {}
        service.route("GET", "/links/{session}", self._answer)

    async def run(
        self,
        program: Program[T],
        me: PartyId,
        peers: Mapping[PartyId, Peer],
        name: str,
        timeout: float,
    ) -> T:
        """Link with the peers and run. One that is not linked within `timeout` has dropped out."""
        if name in self._endings:
            raise BusyError("that session is running already")
        self._endings[name] = asyncio.Event()
        async with Caller(self._service.identity, self._service.realm) as caller:
            links: dict[PartyId, Link] = {}
            faults: dict[PartyId, str] = {}

            async def link(number: PartyId, peer: Peer) -> None:
                try:
                    async with asyncio.timeout(timeout):
                        links[number] = await self._link(caller, name, number, peer)
                except (TimeoutError, FalkorError) as error:
                    faults[number] = f"could not be linked: {str(error) or 'it stayed away'}"

            try:
                await asyncio.gather(*(link(*each) for each in peers.items()))
                driver = Driver(me, program, links, timeout)
                for number, fault in faults.items():
                    driver.party.lose(number, fault)
                return await driver.run()
            finally:
                with contextlib.suppress(TimeoutError):  # a close waits for what was sent to land
                    async with asyncio.timeout(timeout):
                        await asyncio.gather(*(each.close() for each in links.values()))
                self._endings.pop(name).set()

    async def _link(self, caller: Caller, session: str, number: PartyId, peer: Peer) -> Link:
        if peer.address is not None:
            remote = Remote(caller, f"party {number}", peer.identity, Address.parse(peer.address))
            path = f"/links/{session}"
            return await persist(lambda: remote.websocket(path, MAX_MESSAGE_BYTES), float("inf"))
        key = (session, peer.identity.id)
        self._awaited[key] = arrival = asyncio.Future[Link]()
        try:
            return await arrival
        finally:
            self._awaited.pop(key, None)

    async def _answer(self, call: Call) -> web.StreamResponse:
        session = call.request.match_info["session"]
        if self._on_dial is not None:
            self._on_dial(call.caller, session)
        arrival = self._awaited.pop((session, call.caller), None)
        if arrival is None:
            raise BusyError("no running session awaits this caller")
        ending = self._endings[session]
        link = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False)
        await link.prepare(call.request)
        if not arrival.done():
            arrival.set_result(link)
            await ending.wait()
        return link


def run_over_tls(
    program: Program[T],
    *,
    me: PartyId,
    identity: Identity,
    peers: Mapping[PartyId, Peer],
    session: bytes,
    listen: str | socket.socket | None = None,
    timeout: float = 60,
) -> T:
    """Run one party of a protocol whose other parties are other processes.

    Args:
        program: This party's program.
        me: Its number.
        identity: What proves it to its peers.
        peers: Those it exchanges messages with. Of each pair, exactly one has the other's address.
        session: The same for all the parties of this run, and for no other run.
        listen: An address or a listening socket, if some peer dials this party.
        timeout: Seconds for linking, and for each step. Peers that take longer have dropped out.

    Raises:
        ProtocolError: The program aborted.
    """
    if listen is None and any(peer.address is None for peer in peers.values()):
        raise ArgumentError("a peer with no address has to dial this party, so pass listen=")
    for peer in peers.values():
        if peer.address is not None:
            Address.parse(peer.address)

    async def run() -> T:
        limits = Limits(connections=Limits.connections + len(peers))
        service = Service(identity, hashlib.sha256(session).digest(), limits)
        peer_links = PeerLinks(service)
        async with contextlib.AsyncExitStack() as stack:
            if listen is not None:
                listener = Address.parse(listen).bind() if isinstance(listen, str) else listen
                await stack.enter_async_context(service.listening(listener))
            return await peer_links.run(program, me, peers, "only", timeout)

    return block_on(run())

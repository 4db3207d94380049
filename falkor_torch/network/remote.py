"""The calling side: signed requests to one pinned service."""

import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Self

import aiohttp
from aiohttp import hdrs

from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.errors import FalkorError, NetworkError, ProtocolError
from falkor_torch.network import bodies, refusals, trust
from falkor_torch.network.address import Address
from falkor_torch.network.bodies import Body, Pace
from falkor_torch.network.service import PREFIX
from falkor_torch.wire import Buffer

_SILENCE_SECONDS = 60  # well above the longest that a service lets a request wait
_LONGEST_SILENCE_SECONDS = 480


class Caller:
    """An identity's connections, for one job or session."""

    def __init__(self, identity: Identity, realm: bytes) -> None:
        self.identity = identity
        self.realm = realm
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3, socket_factory=_socket),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            read_bufsize=bodies.READ_AHEAD_BYTES,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.session.close()


class Remote:
    """A service that must prove the key of `peer`. Errors call it `name`.

    Each method asks once. It raises `NetworkError` if asking again may work, and `ProtocolError` if
    the service refuses, or is not the pinned one.
    """

    def __init__(self, caller: Caller, name: str, peer: PublicIdentity, address: Address) -> None:
        self.name = f"{name} at {address}"
        self._caller = caller
        self._peer = peer
        self._silence = _SILENCE_SECONDS
        self._url = f"https://{address}{PREFIX}"

    async def request(
        self, method: str, path: str, body: Sequence[Buffer] = (), *, limit: int = 0
    ) -> memoryview:
        """Return a reply of at most `limit` bytes."""
        async with self.reply(method, path, body, limit) as reply:
            return await reply.read()

    @asynccontextmanager
    async def reply(
        self, method: str, path: str, body: Sequence[Buffer], limit: int
    ) -> AsyncIterator[Body]:
        """Give a reply of at most `limit` bytes, to read inside the block."""

        async def pieces() -> AsyncIterator[memoryview]:
            for piece in bodies.pieces(body):
                yield piece

        async with self._exchange(method, path, sum(map(len, body)), pieces(), limit) as reply:
            yield reply

    async def send(
        self, path: str, size: int, pieces: AsyncIterator[memoryview], *, ask_first: bool = False
    ) -> None:
        """Put a body that is made as it leaves.

        With `ask_first`, even a small one follows its request apart. On a thin link the service
        could otherwise give up on a connection before it has a whole TLS record of it.
        """
        async with self._exchange("PUT", path, size, pieces, 0, ask_first and size > 0):
            pass

    async def websocket(self, path: str, limit: int) -> aiohttp.ClientWebSocketResponse:
        """Open a link for messages of at most `limit` bytes."""
        with self._reporting_errors():
            return await self._caller.session.ws_connect(
                self._url + path,
                headers=self._signed("GET", path),
                max_msg_size=limit,
                ssl=trust.calling_context(self._peer),
            )

    @asynccontextmanager
    async def _exchange(
        self,
        method: str,
        path: str,
        size: int,
        pieces: AsyncIterator[memoryview],
        limit: int,
        ask_first: bool = False,
    ) -> AsyncIterator[Body]:
        headers = {**self._signed(method, path), hdrs.CONTENT_LENGTH: str(size)}
        large = ask_first or size > bodies.SMALL_BYTES  # sent only once the service wants it
        pace = Pace(self._silence)

        async def stream() -> AsyncIterator[memoryview]:
            async for piece in pieces:
                pace.moved(len(piece))
                yield piece
            pace.moved(0)

        with self._reporting_errors():
            data = stream() if large else b"".join([piece async for piece in pieces])
            async with (
                pace,
                self._caller.session.request(
                    method,
                    self._url + path,
                    data=data,
                    headers=headers,
                    expect100=large,
                    middlewares=[self._send_once] * large,
                    allow_redirects=False,
                    ssl=trust.calling_context(self._peer),
                ) as response,
            ):
                yield await self._body_of(response, limit, pace)
        if large or limit > bodies.SMALL_BYTES:
            self._silence = _SILENCE_SECONDS

    async def _send_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Hide a cut from aiohttp, which would send what is left of the stream as a new body."""
        with self._reporting_errors():
            return await send(request)

    async def _body_of(self, response: aiohttp.ClientResponse, limit: int, pace: Pace) -> Body:
        if response.status != 200:
            text = (await response.content.read(refusals.MAX_TEXT_BYTES)).decode(errors="replace")
            retry_after = response.headers.get(hdrs.RETRY_AFTER, "")
            raise refusals.error_of(response.status, f"{self.name}: {text}", retry_after)
        size = response.content_length
        if size is None or size > limit:
            raise ProtocolError(f"{self.name} sent a reply past the limit of {limit:,} bytes")
        return Body(response.content, size, pace)

    def _signed(self, method: str, path: str) -> dict[str, str]:
        identity, realm = self._caller.identity, self._caller.realm
        signed = trust.authorize(identity, realm, self._peer.id, method, PREFIX + path)
        return {hdrs.AUTHORIZATION: signed}

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except refusals.TooSlowError:  # on a crowded link, one TLS record can take that long
            self._silence = min(2 * self._silence, _LONGEST_SILENCE_SECONDS)
            raise
        except aiohttp.ClientConnectorCertificateError:
            raise refusals.ForbiddenError(
                f"{self.name} does not hold the key {self._peer.id.hex()} that is pinned for it; "
                "check the address and the job"
            ) from None
        except aiohttp.WSServerHandshakeError as error:
            raise refusals.error_of(error.status, f"{self.name} refused a link") from None
        except aiohttp.ClientResponseError:  # its text would show the request's headers
            raise NetworkError(f"{self.name} does not speak HTTP; check the address") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error.__cause__, FalkorError):  # raised while the body was being made
                raise error.__cause__ from None
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise NetworkError(f"cannot reach {self.name}: {cause}") from None


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    created = socket.socket(*address[:3])
    bodies.keep_queue_short(created)
    return created

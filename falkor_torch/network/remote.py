"""The calling side: signed requests to one pinned service."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self, TypeVar

import aiohttp
from aiohttp import hdrs

from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.errors import NetworkError, ProtocolError
from falkor_torch.network import bodies, refusals, trust
from falkor_torch.network.address import Address
from falkor_torch.network.service import PREFIX
from falkor_torch.wire import Buffer

T = TypeVar("T")

_SILENCE_SECONDS = 60  # well above the longest that a service lets a request wait
_MIN_BYTES_PER_SECOND = 1000
_ASK_FIRST_BYTES = 2**16  # a larger body is sent only once the service wants it
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0


class Caller:
    """An identity's connections, for one job or session."""

    def __init__(self, identity: Identity, realm: bytes) -> None:
        self.identity = identity
        self.realm = realm
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.session.close()


class Remote:
    """A service that must prove the key of `peer`. Errors call it `name`."""

    def __init__(self, caller: Caller, name: str, peer: PublicIdentity, address: Address) -> None:
        self.name = f"{name} at {address}"
        self._caller = caller
        self._peer = peer
        self._url = f"https://{address}{PREFIX}"

    async def request(
        self, method: str, path: str, body: Sequence[Buffer] = (), *, limit: int = 0
    ) -> memoryview:
        """Ask once, and return a reply of at most `limit` bytes.

        Raises:
            NetworkError: Asking again may work.
            ProtocolError: The service refuses, or is not the pinned one.
        """
        size = sum(map(len, body))
        headers = {**self._signed(method, path), hdrs.CONTENT_LENGTH: str(size)}
        with self._reporting_errors():
            async with bodies.Pace(_SILENCE_SECONDS, _MIN_BYTES_PER_SECOND) as pace:

                async def stream() -> AsyncIterator[memoryview]:
                    for piece in bodies.pieces(body):
                        pace.moved(len(piece), queued=True)
                        yield piece
                    pace.moved(0)

                large = size > _ASK_FIRST_BYTES
                async with self._caller.session.request(
                    method,
                    self._url + path,
                    data=stream() if large else b"".join(body),
                    headers=headers,
                    expect100=large,
                    middlewares=[self._send_once] * large,
                    allow_redirects=False,
                    ssl=trust.calling_context(self._peer),
                ) as response:
                    return await self._read(response, limit, pace)

    async def websocket(self, path: str, limit: int) -> aiohttp.ClientWebSocketResponse:
        """Open a link for messages of at most `limit` bytes."""
        with self._reporting_errors():
            return await self._caller.session.ws_connect(
                self._url + path,
                headers=self._signed("GET", path),
                max_msg_size=limit,
                ssl=trust.calling_context(self._peer),
            )

    async def _send_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Hide a cut from aiohttp, which would send what is left of the stream as a new body."""
        with self._reporting_errors():
            return await send(request)

    async def _read(
        self, response: aiohttp.ClientResponse, limit: int, pace: bodies.Pace
    ) -> memoryview:
        if response.status != 200:
            text = (await response.content.read(refusals.MAX_TEXT_BYTES)).decode(errors="replace")
            retry_after = response.headers.get(hdrs.RETRY_AFTER, "")
            raise refusals.error_of(response.status, f"{self.name}: {text}", retry_after)
        size = response.content_length
        if size is None or size > limit:
            raise ProtocolError(f"{self.name} sent a reply past the limit of {limit:,} bytes")
        reply = bodies.empty_buffer(size)
        await bodies.fill(reply, response.content, pace)
        return reply

    def _signed(self, method: str, path: str) -> dict[str, str]:
        identity, realm = self._caller.identity, self._caller.realm
        signed = trust.authorize(identity, realm, self._peer.id, method, PREFIX + path)
        return {hdrs.AUTHORIZATION: signed}

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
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
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise NetworkError(f"cannot reach {self.name}: {cause}") from None


def pauses() -> Iterator[float]:
    """Yield waits that grow, with a jitter that keeps a crowd from coming back in step."""
    for attempt in itertools.count():
        longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 30), _LONGEST_PAUSE_SECONDS)
        yield longest * random.SystemRandom().uniform(0.5, 1)


async def persist(attempt: Callable[[], Awaitable[T]], patience: float) -> T:
    """Repeat a request until it is answered, or its service has been silent for `patience` s."""
    silent_since, waits = math.inf, pauses()
    while True:
        try:
            return await attempt()
        except refusals.BusyError as busy:
            silent_since = math.inf
            await asyncio.sleep(busy.seconds)
        except NetworkError as error:
            silent_since = min(silent_since, time.monotonic())
            if patience == 0:
                raise
            if time.monotonic() - silent_since >= patience:
                raise NetworkError(f"{error}. Gave up after {patience:g} s.") from None
        await asyncio.sleep(next(waits))

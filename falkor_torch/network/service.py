"""The listening side: signed requests, limits on their bodies, and errors as statuses."""

import asyncio
import logging
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from aiohttp import hdrs, web

from falkor_torch.crypto import Identity
from falkor_torch.errors import ArgumentError, FalkorError, ProtocolError, StoreError
from falkor_torch.network import bodies, trust
from falkor_torch.network.bodies import Budget, Pace
from falkor_torch.network.connections import Connections
from falkor_torch.network.refusals import BusyError, ForbiddenError, TooLongError, status_of
from falkor_torch.wire import Buffer

PREFIX = "/v1"
MAX_WAIT_SECONDS = 20  # after which a caller is told to ask again

_SMALL_BYTES = 2**16  # a connection's own buffers hold as much
_UNFLUSHED_BYTES = 2**20  # what those may still hold when a reply has been written
_STOP_SECONDS = 2
_RETURN_SECONDS = 0.01  # for each caller that comes back, which costs a handshake
_BEST_RATE = 1e9  # bytes a second; callers with bodies need come back no faster
_LONGEST_PAUSE_SECONDS = 999
_log = logging.getLogger("falkor_torch")

Reply: TypeAlias = Sequence[Buffer] | web.StreamResponse | None
Handler: TypeAlias = Callable[["Call"], Awaitable[Reply]]


class Line(Enum):
    """What a request spends its time on. Each has its own places, so none crowds out another."""

    BODY = auto()
    DOWNLOAD = auto()
    NEWS = auto()
    ENROLMENT = auto()
    PARTNER = auto()  # a party that the job names


@dataclass(frozen=True)
class Limits:
    """What a service spends on its callers.

    Attributes:
        memory_mb: For bodies in flight. Further ones wait their turn.
        connections: How many may be open. A fifth may wait in each `Line`.
        idle_seconds: How long a connection or a body may stand still.
        min_kb_per_second: The slowest that all bodies together may move.
    """

    memory_mb: int = 512
    connections: int = 128
    idle_seconds: float = 10
    min_kb_per_second: float = 100

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 10 if name == "connections" else 0.1
            if isinstance(value, bool) or not least <= value <= 10**9:
                raise ArgumentError(f"{name} must be from {least} to 10^9, not {value}")


class Service:
    """Answers requests that are signed for `realm`, the digest of a job or a session.

    Attributes:
        observe: Is told the route and the status of each answer.
    """

    def __init__(self, identity: Identity, realm: bytes, limits: Limits) -> None:
        self.identity = identity
        self.realm = realm
        self.limits = limits
        self.budget = Budget(limits.memory_mb * 10**6)
        self.connections = Connections(limits.connections, limits.idle_seconds)
        self.app = web.Application()
        self.observe: Callable[[str, int], None] = lambda route, status: None
        self._places: Counter[Line] = Counter()
        self._transfers = 0
        self._booked = 0.0

    def route(self, method: str, path: str, handler: Handler) -> None:
        """Serve a path. The handler returns the reply's buffers, or raises one of our errors."""

        async def answer(request: web.Request) -> web.StreamResponse:
            response = await self._answer(request, handler)
            self.observe(f"{method} {path}", response.status)
            return response

        async def say_nothing_yet(request: web.Request) -> None:
            """A body is invited by `Call.body`, once it is allowed and has room."""

        self.app.router.add_route(method, PREFIX + path, answer, expect_handler=say_nothing_yet)

    @asynccontextmanager
    async def listening(self, listener: socket.socket) -> AsyncIterator[None]:
        """Serve inside the block, and close the socket after it."""
        runner = web.AppRunner(
            self.app, access_log=None, auto_decompress=False, shutdown_timeout=_STOP_SECONDS / 2
        )
        await runner.setup()
        assert runner.server is not None
        context = trust.serving_context(self.identity)
        accepting = asyncio.create_task(self.connections.accept(listener, context, runner.server))
        try:
            yield
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            listener.close()
            await runner.cleanup()

    def book_return(self, size: int = 0) -> float:
        """Return the seconds to the next free moment, so that any crowd comes back at one rate."""
        now = time.monotonic()
        self._booked = max(self._booked, now) + max(_RETURN_SECONDS, size / _BEST_RATE)
        self._booked = min(self._booked, now + _LONGEST_PAUSE_SECONDS)
        return self._booked - now

    @contextmanager
    def place(self, line: Line, reason: str, size: int) -> Iterator[None]:
        """Hold a place in a line, or tell the caller `reason` and to ask again."""
        if self._places[line] >= self.limits.connections // len(Line):
            raise BusyError(reason, 0 if line is Line.PARTNER else self.book_return(size))
        self._places[line] += 1
        try:
            yield
        finally:
            self._places[line] -= 1

    @asynccontextmanager
    async def transfer(self) -> AsyncIterator[Pace]:
        """Hold a body to the least pace."""
        rate = self.limits.min_kb_per_second * 1000
        self._transfers += 1
        try:
            async with Pace(self.limits.idle_seconds, rate, lambda: self._transfers) as pace:
                yield pace
        finally:
            self._transfers -= 1

    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        caller = "a stranger"
        try:
            call = Call(self, request)
            caller = call.caller.hex()
            with self.connections.in_use(call.descriptor):
                reply = await handler(call) or ()
                if isinstance(reply, web.StreamResponse):
                    return reply
                return await call.reply(sum(map(len, reply)), reply)
        except ConnectionError:
            return web.Response(status=499)  # for the metrics alone, as the caller has left
        except FalkorError as error:
            level = logging.ERROR if isinstance(error, StoreError) else logging.INFO
            refusal = web.Response(status=status_of(error), text=str(error))
            if isinstance(error, BusyError):
                refusal.headers[hdrs.RETRY_AFTER] = str(round(error.seconds))
            else:
                _log.log(level, "refused %r from %s: %s", request.path[:80], caller, error)
            refusal.force_close()
            return refusal


class Call:
    """A request whose signature holds.

    Attributes:
        caller: The id of whoever signed it. Whether it may do this is for the handler to say.
    """

    def __init__(self, service: Service, request: web.Request) -> None:
        self.request = request
        self._service = service
        header = request.headers.get(hdrs.AUTHORIZATION, "")
        try:
            self.caller = trust.authenticate(
                header, service.realm, service.identity.id, request.method, request.raw_path
            )
        except ProtocolError as error:
            raise ForbiddenError(str(error)) from None
        connection = request.get_extra_info("socket")
        if connection is None:
            raise ConnectionResetError
        self.descriptor: int = connection.fileno()

    def size(self, limit: int) -> int:
        """Return the declared size of the body, if it is within `limit`."""
        size = self.request.content_length
        if size is None:
            raise ProtocolError("the request does not declare its size; send a Content-Length")
        if size > limit:
            raise TooLongError(f"the body has {size:,} bytes, and the limit here is {limit:,}")
        return size

    @asynccontextmanager
    async def room(self, size: int) -> AsyncIterator[None]:
        """Hold `size` bytes of the budget, and invite the body."""
        budget, size = self._service.budget, size * (size > _SMALL_BYTES)
        if size and not budget.has_room(size):
            async with self.waiting(
                "the service is taking in other bodies; try again", Line.BODY, size
            ):
                await budget.take(size)
        elif size:
            await budget.take(size)
        try:
            if hdrs.EXPECT in self.request.headers:
                await self.request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                self.request.writer.output_size = 0  # or aiohttp takes the reply for begun
            yield
        finally:
            budget.give(size)

    async def read(self, size: int) -> memoryview:
        """Read the next bytes of the body, inside `room`."""
        buffer = bodies.empty_buffer(size)
        async with self._service.transfer() as pace:
            await bodies.fill(buffer, self.request.content, pace)
        return buffer

    @asynccontextmanager
    async def body(self, limit: int) -> AsyncIterator[memoryview]:
        """Read the whole body, which counts against the budget inside the block."""
        size = self.size(limit)
        async with self.room(size):
            yield await self.read(size)

    @asynccontextmanager
    async def waiting(
        self, reason: str, line: Line = Line.PARTNER, size: int = 0
    ) -> AsyncIterator[None]:
        """Wait inside the block for a while, and then tell the caller `reason` and to ask again."""
        try:
            with self.place(line, reason, size):
                async with asyncio.timeout(MAX_WAIT_SECONDS):
                    yield
        except TimeoutError:
            raise BusyError(reason) from None

    def place(self, line: Line, reason: str, size: int) -> AbstractContextManager[None]:
        """Hold a place in a line for as long as `size` bytes take."""
        return self._service.place(line, reason, size)

    async def reply(self, size: int, buffers: Iterable[Buffer]) -> web.StreamResponse:
        """Send `size` bytes."""
        small = size <= _SMALL_BYTES
        response = web.Response(body=b"".join(buffers)) if small else web.StreamResponse()
        if self.request.can_read_body:  # the next request would be taken for the unread body
            response.force_close()
        if small:
            return response
        response.content_length = size
        try:
            async with self._service.transfer() as pace:
                await response.prepare(self.request)
                pace.moved(_UNFLUSHED_BYTES, queued=True)
                for piece in bodies.pieces(buffers):
                    await response.write(piece)
                    pace.moved(len(piece), queued=True)
        except FalkorError as error:  # too late for a status
            if transport := self.request.transport:
                transport.abort()
            raise ConnectionResetError from error
        rate = self._service.limits.min_kb_per_second * 1000
        self._service.connections.rest(self.descriptor, min(size, _UNFLUSHED_BYTES) / rate)
        return response

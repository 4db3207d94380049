"""The listening side: signed requests, limits on their bodies, and errors as statuses."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeAlias

from aiohttp import hdrs, web

from falkor_torch.crypto import Identity
from falkor_torch.errors import ArgumentError, FalkorError, ProtocolError, StoreError
from falkor_torch.network import bodies, trust
from falkor_torch.network.bodies import SMALL_BYTES, Body, MemoryBudget, Pace
from falkor_torch.network.connections import Connections
from falkor_torch.network.lines import Line, Lines, Mover
from falkor_torch.network.refusals import BusyError, ForbiddenError, TooLongError, status_of
from falkor_torch.wire import Buffer

PREFIX = "/v1"
MAX_WAIT_SECONDS = 20  # after which a caller is told to ask again

_UNFLUSHED_BYTES = 2**20  # what a connection's buffers may still hold when a reply has been written
_STOP_SECONDS = 2
_CROWDED = "others are moving their bodies just now; try again"
_log = logging.getLogger("falkor_torch")

Reply: TypeAlias = Sequence[Buffer] | web.StreamResponse | None
Handler: TypeAlias = Callable[["Call"], Awaitable[Reply]]


@dataclass(frozen=True)
class Limits:
    """What a service spends on its callers.

    Attributes:
        memory_mb: For bodies that are read whole, such as lists of clients. Further ones wait.
        staging_gb: For the uploads and sums that a funnel has yet to add up.
        connections: How many may be open.
        idle_seconds: How long a connection or a body may stand still.
        min_kb_per_second: The slowest that all bodies together may move.
    """

    memory_mb: int = 256
    staging_gb: float = 100
    connections: int = 128
    idle_seconds: float = 10
    min_kb_per_second: float = 2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = {"connections": 10, "staging_gb": 0}.get(name, 0.1)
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
        self.budget = MemoryBudget(limits.memory_mb * 10**6)
        self.connections = Connections(limits.connections, limits.idle_seconds)
        self.app = web.Application()
        self.observe: Callable[[str, int], None] = lambda route, status: None
        self.lines = Lines(limits.connections)
        self._transfers = 0

    def route(self, method: str, path: str, handler: Handler) -> None:
        """Serve a path. The handler returns the reply's buffers, or raises one of our errors."""

        async def answer(request: web.Request) -> web.StreamResponse:
            response = await self._answer(request, handler)
            self.observe(f"{method} {path}", response.status)
            return response

        async def say_nothing_yet(request: web.Request) -> None:
            """A body is invited by `Call.arriving`, once it is allowed and has room."""

        self.app.router.add_route(method, PREFIX + path, answer, expect_handler=say_nothing_yet)

    @asynccontextmanager
    async def listening(self, listener: socket.socket) -> AsyncIterator[None]:
        """Serve inside the block, and close the socket after it."""
        runner = web.AppRunner(
            self.app,
            access_log=None,
            read_bufsize=bodies.READ_AHEAD_BYTES,
            auto_decompress=False,
            shutdown_timeout=_STOP_SECONDS / 2,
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

    @asynccontextmanager
    async def transfer(self, caller: bytes, line: Line | None) -> AsyncIterator[Pace]:
        """Hold a body to the least pace, and in a place of any line."""
        rate = self.limits.min_kb_per_second * 1000
        pace = Pace(self.limits.idle_seconds, rate, lambda: self._transfers, bodies.RECORD_BYTES)
        with self.lines.place(line, _CROWDED, Mover(caller, pace)) if line else nullcontext():
            self._transfers += 1
            try:
                async with pace:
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
    async def arriving(
        self, size: int, line: Line | None = None
    ) -> AsyncIterator[tuple[Body, Pace]]:
        """Invite the body, to read inside the block. A large one takes a place in any line."""
        async with self._service.transfer(
            self.caller, line if size > SMALL_BYTES else None
        ) as pace:
            if hdrs.EXPECT in self.request.headers:
                await self.request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                self.request.writer.output_size = 0  # or aiohttp takes the reply for begun
            yield Body(self.request.content, size, pace), pace

    @asynccontextmanager
    async def body(self, limit: int) -> AsyncIterator[memoryview]:
        """Read the whole body, which counts against the budget inside the block."""
        budget, size = self._service.budget, self.size(limit)
        held = size * (size > SMALL_BYTES)
        if held:
            async with self.waiting("the service is taking in other bodies; try again"):
                await budget.take(held)
        try:
            async with self.arriving(size) as (body, _):
                data = await body.read()
            yield data
        finally:
            budget.give(held)

    @asynccontextmanager
    async def waiting(self, reason: str, line: Line = Line.PARTNER) -> AsyncIterator[None]:
        """Wait inside the block for a while, and then tell the caller `reason` and to ask again."""
        try:
            with self._service.lines.place(line, reason):
                async with asyncio.timeout(MAX_WAIT_SECONDS):
                    yield
        except TimeoutError:
            raise BusyError(reason) from None

    async def reply(
        self, size: int, buffers: Iterable[Buffer], line: Line | None = None
    ) -> web.StreamResponse:
        """Send `size` bytes. If they are many, `buffers` is asked in a thread."""
        small = size <= SMALL_BYTES
        response = web.Response(body=b"".join(buffers)) if small else web.StreamResponse()
        if self.request.can_read_body:  # the next request would be taken for the unread body
            response.force_close()
        if small:
            return response
        response.content_length = size
        try:
            async with self._service.transfer(self.caller, line) as pace:
                await response.prepare(self.request)
                await _write_all(response, iter(buffers), pace)
        except FalkorError as error:
            if not response.prepared:
                raise
            if transport := self.request.transport:  # too late for a status
                transport.abort()
            raise ConnectionResetError from error
        rate = self._service.limits.min_kb_per_second * 1000
        self._service.connections.rest(self.descriptor, min(size, _UNFLUSHED_BYTES) / rate)
        return response


async def _write_all(response: web.StreamResponse, buffers: Iterator[Buffer], pace: Pace) -> None:
    loop = asyncio.get_running_loop()
    while (buffer := await pace.spare(loop.run_in_executor(None, next, buffers, None))) is not None:
        for piece in bodies.pieces([buffer]):
            pace.moved(len(piece), queued=True)
            await response.write(piece)

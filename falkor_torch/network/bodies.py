"""Moves bodies in pieces, at a least pace, and within a budget of memory."""

import asyncio
import contextlib
import math
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

import numpy as np
from aiohttp import StreamReader

from falkor_torch.network.refusals import TooSlowError
from falkor_torch.wire import Buffer

T = TypeVar("T")

SMALL_BYTES = 2**16  # a connection's own buffers hold as much
PIECE_BYTES = 2**18
RECORD_BYTES = 2**14  # TLS hands over nothing of a record before it has all of it
_FIRST_SLOW_SECONDS, _LONGEST_SLOW_SECONDS = 10, 300
_TRIAL_SECONDS = 3
_SLOW_BYTES_PER_SECOND = 1e6
READ_AHEAD_BYTES = 2**19  # a stream holds twice this before it stops reading
_BATCH_BYTES = 2**20  # a thread takes so much at a time,
_BATCH_SECONDS = 0.1  # or what has come in so long


class Pace:
    """Gives up on a transfer that stops for `idle_seconds`, or falls that far behind any rate.

    Transfers may all be on one link, so each need reach only its part of the rate. Bytes that
    come in `lump`s get the time for one more at that part.
    """

    def __init__(
        self,
        idle_seconds: float,
        bytes_per_second: float | None = None,
        sharers: Callable[[], int] = lambda: 1,
        lump: int = 0,
    ) -> None:
        self._lump = lump
        self._idle_seconds = idle_seconds
        self._sharers = sharers
        self._least_rate = bytes_per_second
        self._now = asyncio.get_running_loop().time
        self._started = self._now()
        self._due = self._started + idle_seconds if bytes_per_second else math.inf
        self._timeout = asyncio.timeout(None)
        self._bytes = 0
        self._is_running = False
        self._interruption = ""

    @property
    def seconds(self) -> float:
        """How long it has taken so far."""
        return self._now() - self._started

    @property
    def rate(self) -> float:
        """The bytes that it has moved in a second."""
        return self._bytes / self.seconds

    @property
    def is_crawling(self) -> bool:
        """Whether it has had the time to show that it is slow."""
        return self.seconds > _TRIAL_SECONDS and self.rate < _SLOW_BYTES_PER_SECOND

    def moved(self, size: int, *, queued: bool = False) -> None:
        """Note progress. Bytes that are only `queued` get the time to leave."""
        self._bytes += size
        for_a_byte = self._sharers() / self._least_rate if self._least_rate else 0
        self._due += size * for_a_byte
        moment = min(self._due, self._now() + self._idle_seconds + queued * size * for_a_byte)
        moment += self._lump * for_a_byte
        if not 0 <= moment - (self._timeout.when() or 0) < _BATCH_SECONDS / 10:  # timers are dear
            self._expire_at(moment)

    def interrupt(self, reason: str) -> None:
        """End it now."""
        self._expire_at(self._now())
        self._interruption = reason

    def _expire_at(self, moment: float | None) -> None:
        if self._is_running and not (self._interruption or self._timeout.expired()):
            self._timeout.reschedule(moment)

    async def spare(self, work: asyncio.Future[T]) -> T:
        """Wait for this side's own work, such as its disk's, which is no fault of the link's."""
        if work.done():
            return work.result()
        self._expire_at(None)
        before = self._now()
        result = await asyncio.shield(work)
        self._due += self._now() - before
        self.moved(0)
        return result

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._is_running = True
        self.moved(0)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self._is_running = False
        try:
            await self._timeout.__aexit__(kind, None, None)
        except TimeoutError:
            raise TooSlowError(f"a body was cut off: {self._cause()}") from None

    def _cause(self) -> str:
        stall = f"nothing moved for {self._idle_seconds:g} s"
        if self._interruption or not self._least_rate:
            return self._interruption or stall
        return f"{stall}, or it moved at under {self._least_rate / 1000:g} kB/s"


class Slowness:
    """Whether a caller counts as slow: after one hiccup briefly, and each time twice as long."""

    def __init__(self) -> None:
        self._seconds = _FIRST_SLOW_SECONDS
        self._until = 0.0

    def __bool__(self) -> bool:
        return time.monotonic() < self._until

    def note(self) -> None:
        """Note that it has crawled."""
        if not self:
            self._until = time.monotonic() + self._seconds
            self._seconds = min(2 * self._seconds, _LONGEST_SLOW_SECONDS)


class Body:
    """The `size` bytes that are about to arrive."""

    def __init__(self, stream: StreamReader, size: int, pace: Pace) -> None:
        self.size = size
        self._stream = stream
        self._left = size
        self._pace = pace

    async def read(self) -> memoryview:
        """Return them all, in memory that is aligned."""
        buffer = np.empty(self.size, np.uint8).data
        while self._left:
            start, piece = self.size - self._left, await self._next_piece()
            buffer[start : start + len(piece)] = piece
        return buffer

    async def pour(
        self, write: Callable[[list[bytes]], None], claim: Callable[[int], None] = lambda size: None
    ) -> None:
        """Hand them in order to a function in another thread: after a cut, all that have come.

        Reading goes on meanwhile, since the stream drops what it holds when it breaks. `claim` is
        first told the size of each batch, and may raise to stop.
        """
        loop = asyncio.get_running_loop()
        batch: list[bytes] = []
        writing = loop.create_future()
        writing.set_result(None)

        async def write_batch() -> None:
            nonlocal writing
            await self._pace.spare(writing)
            if taken := batch[:]:
                batch.clear()
                claim(sum(map(len, taken)))
                if self.size <= SMALL_BYTES:  # which is not worth a thread
                    write(taken)
                else:
                    writing = loop.run_in_executor(None, write, taken)

        try:
            while self._left:
                await self._gather(batch)
                await write_batch()
        finally:
            await write_batch()
            await self._pace.spare(writing)

    async def _gather(self, batch: list[bytes]) -> None:
        enough = max(self._left - _BATCH_BYTES, 0)
        batch.append(await self._next_piece())
        if self._left > enough:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BATCH_SECONDS):
                    while self._left > enough:
                        batch.append(await self._next_piece())

    async def _next_piece(self) -> bytes:
        piece, _ = await self._stream.readchunk()  # `read` would copy pieces to join them
        if not 0 < len(piece) <= self._left:
            raise ConnectionResetError("the body ended early")
        self._left -= len(piece)
        self._pace.moved(len(piece))
        return piece


def keep_queue_short(connection: socket.socket) -> None:
    """Or a slow link would seem to stand still for minutes, while megabytes wait to leave."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, PIECE_BYTES)


def pieces(buffers: Iterable[Buffer]) -> Iterator[memoryview]:
    """Cut buffers up, as TLS would encrypt a copy of each whole."""
    for buffer in buffers:
        view = memoryview(buffer)
        yield from (view[at : at + PIECE_BYTES] for at in range(0, len(view), PIECE_BYTES))


class MemoryBudget:
    """Bytes that callers take in turn. A body larger than all of it goes through alone."""

    def __init__(self, size: int) -> None:
        self.in_use = 0
        self._size = size
        self._queue: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, size: int) -> None:
        """Wait for `size` bytes."""
        turn = asyncio.get_running_loop().create_future()
        self._queue.append((size, turn))
        self.give(0)
        try:
            await turn
        except asyncio.CancelledError:
            self.give(0 if turn.cancelled() else size)
            raise

    def give(self, size: int) -> None:
        """Return bytes, and wake whoever now fits."""
        self.in_use -= size
        while self._queue and (self._queue[0][1].cancelled() or self._fits(self._queue[0][0])):
            wanted, turn = self._queue.popleft()
            if not turn.cancelled():
                self.in_use += wanted
                turn.set_result(None)

    def _fits(self, size: int) -> bool:
        return self.in_use == 0 or self.in_use + size <= self._size

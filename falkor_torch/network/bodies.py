"""Moves bodies in pieces, at a least pace, and within a budget of memory."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from aiohttp import StreamReader

from falkor_torch.network.refusals import TooSlowError
from falkor_torch.wire import Buffer

PIECE_BYTES = 2**18


class Pace:
    """Gives up on a transfer that stops for `idle_seconds`, or falls that far behind a rate.

    Transfers may all be on one link, so each need reach only its part of the rate.
    """

    def __init__(
        self, idle_seconds: float, bytes_per_second: float, sharers: Callable[[], int] = lambda: 1
    ) -> None:
        self._idle_seconds = idle_seconds
        self._sharers = sharers
        self._rate = bytes_per_second
        self._now = asyncio.get_running_loop().time
        self._due = self._now() + idle_seconds
        self._timeout = asyncio.timeout_at(self._due)

    def moved(self, size: int, *, queued: bool = False) -> None:
        """Note progress. Bytes that are only `queued` get the time to leave."""
        seconds = size * self._sharers() / self._rate
        self._due += seconds
        stall = self._now() + self._idle_seconds + queued * seconds
        if not self._timeout.expired():
            self._timeout.reschedule(min(self._due, stall))

    async def __aenter__(self) -> "Pace":
        await self._timeout.__aenter__()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        try:
            await self._timeout.__aexit__(kind, None, None)
        except TimeoutError:
            raise TooSlowError(
                f"a body stalled for {self._idle_seconds:g} s or moved at under "
                f"{self._rate / 1000:g} kB/s; retry on a better link, or relax the service's limits"
            ) from None


def empty_buffer(size: int) -> memoryview:
    """Return memory that is aligned, lies on huge pages, and costs nothing until it is written."""
    return np.empty(size, np.uint8).data


async def fill(buffer: memoryview, stream: StreamReader, pace: Pace) -> None:
    """Read exactly as much as `buffer` holds."""
    while buffer:
        piece = await stream.read(min(len(buffer), PIECE_BYTES))
        if not piece:
            raise ConnectionResetError("the body ended early")
        buffer[: len(piece)] = piece
        buffer = buffer[len(piece) :]
        pace.moved(len(piece))


def pieces(buffers: Iterable[Buffer]) -> Iterator[memoryview]:
    """Cut buffers up, as TLS would encrypt a copy of each whole."""
    for buffer in buffers:
        view = memoryview(buffer)
        yield from (view[at : at + PIECE_BYTES] for at in range(0, len(view), PIECE_BYTES))


class Budget:
    """Bytes that callers take in turn. A body larger than all of it goes through alone."""

    def __init__(self, size: int) -> None:
        self.in_use = 0
        self._size = size
        self._queue: deque[tuple[int, asyncio.Future[None]]] = deque()

    def has_room(self, size: int) -> bool:
        """Tell whether `take` would not wait."""
        return not self._queue and self._fits(size)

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

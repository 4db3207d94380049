"""Large bodies that go on from the byte at which they broke off. This is the calling side.

A receiver tells, on a GET of the path, how many bytes it has. A PUT or a download names the first
byte that it carries as `offset`.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from typing_extensions import override

from falkor_torch.errors import ProtocolError
from falkor_torch.network import bodies
from falkor_torch.network.remote import Remote
from falkor_torch.network.retries import Policy, retry
from falkor_torch.storage.blobs import Blob
from falkor_torch.wire import Buffer

T = TypeVar("T")

OFFSET_BYTES = 8
_REPORT_SECONDS = 10

_log = logging.getLogger("falkor_torch.progress")
_log.setLevel(_log.level or logging.INFO)


class Progress:
    """Says every few seconds how far something long has come."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._last: tuple[float, int] | None = None

    def note(self, done: int, size: int) -> None:
        """Take the count of bytes."""
        now = time.monotonic()
        since, before = self._last = self._last or (now, done)
        if now - since >= _REPORT_SECONDS:
            self._last = now, done
            # Where logging is not set up, Python shows nothing below a warning.
            level = logging.INFO if _log.hasHandlers() else logging.WARNING
            rate = max(done - before, 0) / (now - since)
            share = f"{done / size:.0%} of {size / 1e6:,.1f} MB"
            _log.log(level, "%s: %s, at %.3g MB/s", self._what, share, rate / 1e6)


class Transfer(ABC, Generic[T]):
    """Keeps what has arrived from one attempt to the next."""

    def __init__(self, remote: Remote, path: str, progress: Progress | None) -> None:
        self._remote = remote
        self._path = path
        self._progress = progress

    @abstractmethod
    def arrived(self) -> int:
        """Count the bytes that are known to have reached the receiver."""

    @abstractmethod
    async def attempt(self) -> T:
        """Move what is left."""

    async def complete(self, policy: Policy) -> T:
        """Go on for as long as a policy allows."""
        return await retry(self.attempt, policy, progress=self.arrived)

    def _path_from(self, offset: int) -> str:
        return f"{self._path}{'&' if '?' in self._path else '?'}offset={offset}"

    def _note(self, done: int, size: int) -> None:
        if self._progress is not None:
            self._progress.note(done, size)


class Sending(Transfer[None]):
    """A body of `size` bytes. `read` runs in a thread, and returns some of them from an offset.

    If it `is_new`, the receiver can have none of it, and is not asked at first.
    """

    def __init__(
        self,
        remote: Remote,
        path: str,
        size: int,
        read: Callable[[int], Buffer],
        progress: Progress | None = None,
        *,
        is_new: bool = False,
    ) -> None:
        super().__init__(remote, path, progress)
        self._is_new = is_new or size <= bodies.SMALL_BYTES
        self._size = size
        self._read = read
        self._thread = ThreadPoolExecutor(1)  # each thread keeps memory that it has used
        self._arrived = self._offset = 0
        self._is_first = True

    @override
    def arrived(self) -> int:
        return self._arrived

    @override
    async def attempt(self) -> None:
        offset, is_first, self._is_first = 0, self._is_first, False
        if not (is_first and self._is_new):
            reply = await self._remote.request("GET", self._path, limit=OFFSET_BYTES)
            if (offset := int.from_bytes(reply, "little")) > self._size:
                raise ProtocolError(f"{self._remote.name} claims more bytes than there are")
            self._arrived, self._offset = self._arrived + max(offset - self._offset, 0), offset
        path, size = self._path_from(offset), self._size - offset
        await self._remote.send(path, size, self._from(offset), ask_first=not is_first)

    async def _from(self, offset: int) -> AsyncIterator[memoryview]:
        """The next bytes are made while the last ones leave."""
        reading = self._read_at(offset)
        try:
            while offset < self._size:
                data = await reading
                reading = self._read_at(offset + len(data))
                for piece in bodies.pieces([data]):
                    yield piece
                    offset += len(piece)
                    self._note(offset, self._size)
        finally:
            if not reading.cancel() and not reading.cancelled():
                reading.exception()  # which the next attempt will meet again

    def _read_at(self, offset: int) -> asyncio.Future[Buffer]:
        loop = asyncio.get_running_loop()
        if offset < self._size and self._size > bodies.SMALL_BYTES:
            return loop.run_in_executor(self._thread, self._read, offset)
        done = loop.create_future()  # it is not worth a thread
        done.set_result(self._read(offset) if offset < self._size else b"")
        return done


class Receiving(Transfer[Blob]):
    """A reply of at most `limit` bytes.

    `into` may already hold its start. Or it is a function, which gives room for so many bytes.
    """

    def __init__(
        self,
        remote: Remote,
        path: str,
        into: Blob | Callable[[int], Blob],
        limit: int,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(remote, path, progress)
        self._into = into
        self._limit = limit

    @override
    def arrived(self) -> int:
        return self._into.size if isinstance(self._into, Blob) else 0

    @override
    async def attempt(self) -> Blob:
        offset = self.arrived()
        path, limit = self._path_from(offset), self._limit - offset
        async with self._remote.reply("GET", path, (), limit) as body:
            size = offset + body.size
            blob = self._into = self._into if isinstance(self._into, Blob) else self._into(size)
            self._limit = size

            def append(pieces: list[bytes]) -> None:
                nonlocal offset
                for piece in pieces:
                    blob.write(piece, offset)
                    offset += len(piece)
                self._note(offset, size)

            await body.pour(append)
        return blob

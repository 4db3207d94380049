"""Accepts a bounded number of TLS connections, and closes those that do nothing."""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from falkor_torch.network.bodies import keep_queue_short

_CROWDED_IDLE_SECONDS = 1.0
_POLL_SECONDS = 0.01
_log = logging.getLogger("falkor_torch")


@dataclass
class _Connection:
    """A socket, and since when no known caller has been using it."""

    socket: socket.socket
    idle_since: float
    draining_until: float = 0  # while a reply may still be on its way out


class Connections:
    """Each connection costs buffers, so further callers wait in the system's queue."""

    def __init__(self, most: int, idle_seconds: float) -> None:
        self._most = most
        self._idle_seconds = idle_seconds
        self._open: dict[int, _Connection] = {}

    async def accept(
        self,
        listener: socket.socket,
        context: ssl.SSLContext,
        protocol: Callable[[], asyncio.BaseProtocol],
    ) -> None:
        """Serve until cancelled."""
        loop = asyncio.get_running_loop()

        async def shake_hands(accepted: socket.socket) -> None:
            with contextlib.suppress(OSError):  # a scanner, or a caller that pins another key
                await loop.connect_accepted_socket(protocol, accepted, ssl=context)

        listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_sweeping())
            while True:
                while len(self._open) >= self._most:
                    await asyncio.sleep(_POLL_SECONDS)
                    self._sweep(_CROWDED_IDLE_SECONDS, spare_draining=False)
                try:
                    accepted, _ = await loop.sock_accept(listener)
                except OSError as error:
                    _log.warning("cannot accept a connection: %s", error.strerror)
                    await asyncio.sleep(1)
                    continue
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_queue_short(accepted)
                tasks.create_task(shake_hands(accepted))
                self._open[accepted.fileno()] = _Connection(accepted, time.monotonic())

    @contextlib.contextmanager
    def in_use(self, descriptor: int) -> Iterator[None]:
        """Keep a connection open during a request."""
        connection = self._open.get(descriptor)
        if connection is not None:
            connection.idle_since, connection.draining_until = float("inf"), 0
        try:
            yield
        finally:
            if connection is not None:
                connection.idle_since = time.monotonic()

    def rest(self, descriptor: int, seconds: float) -> None:
        """Give a reply `seconds` to leave, unless others want the connection: it can be resumed."""
        if connection := self._open.get(descriptor):
            connection.draining_until = time.monotonic() + seconds

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(self._idle_seconds / 4)
            self._sweep(self._idle_seconds, spare_draining=True)

    def _sweep(self, idle_seconds: float, *, spare_draining: bool) -> None:
        oldest = time.monotonic() - idle_seconds
        for descriptor, connection in list(self._open.items()):
            if connection.socket.fileno() < 0:
                del self._open[descriptor]
            elif max(connection.idle_since, spare_draining * connection.draining_until) < oldest:
                with contextlib.suppress(OSError):  # its transport sees the end, and closes it
                    connection.socket.shutdown(socket.SHUT_RDWR)

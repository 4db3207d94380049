"""A loopback link to a service, which can be slow, and can break."""

import contextlib
import math
import socket
import threading
import time
from dataclasses import dataclass

_PIECE_BYTES = 2**14
_BUFFER_BYTES = 2**15  # so that little is in flight


@dataclass
class _Connection:
    caller: socket.socket
    service: socket.socket
    sent: int = 0
    carried: int = 0
    is_frozen: bool = False


class Link:
    """Carries TCP to `target`.

    Attributes:
        sent: The bytes that it has carried from callers.
        received: Those that it has carried to them.
        bytes_per_second: The most for a connection, each way.
        cut_every: It cuts each connection that has carried so many bytes.
        flowing: While this is clear, nothing moves.
        struck: Set by a fault that strikes once.
        mended: While this is clear, it takes no calls.
    """

    def __init__(self, target: str) -> None:
        host, port = target.split(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = self.received = 0
        self.bytes_per_second = self.cut_every = math.inf
        self.flowing, self.struck, self.mended = (threading.Event() for _ in range(3))
        self.flowing.set()
        self.mended.set()
        self._fault = ("", 0)
        self._connections: list[_Connection] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_after(self, size: int) -> None:
        """Cut once, when a caller has sent so many bytes."""
        self._arm("cut", size)

    def stall_after(self, size: int) -> None:
        """Clear `flowing` once a connection has carried so many bytes."""
        self._arm("stall", size)

    def lose_reply_after(self, size: int) -> None:
        """Deliver a request of so many bytes, cut in place of its reply, and clear `mended`."""
        self._arm("lose reply", size)

    def freeze(self) -> None:
        """Let the open connections die unnoticed. New ones work."""
        for connection in self._connections:
            connection.is_frozen = True

    def close(self) -> None:
        """End all connections."""
        self.mended.set()
        self.flowing.set()
        ends = (end for each in self._connections for end in (each.caller, each.service))
        for end in [self._listener, *ends]:
            _hang_up(end)
            end.close()

    def _arm(self, kind: str, size: int) -> None:
        self.struck.clear()
        self._fault = (kind, size)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = _Connection(self._listener.accept()[0], socket.socket())
                connection.service.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
                self._connections.append(connection)
                if not self.mended.is_set() or connection.service.connect_ex(self._target):
                    connection.caller.close()
                    connection.service.close()
                    continue
                for end in (connection.caller, connection.service):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for is_request in (True, False):
                    arguments = connection, is_request
                    threading.Thread(target=self._carry, args=arguments, daemon=True).start()

    def _carry(self, connection: _Connection, is_request: bool) -> None:
        source, sink = (connection.caller, connection.service)[:: 1 if is_request else -1]
        with contextlib.suppress(OSError):
            while (data := source.recv(_PIECE_BYTES)) and not connection.is_frozen:
                connection.sent += len(data) * is_request
                connection.carried += len(data)
                if self._strikes(connection, is_request) or connection.carried > self.cut_every:
                    break
                time.sleep(len(data) / self.bytes_per_second)
                self.flowing.wait()
                sink.sendall(data)
                self.sent += len(data) * is_request
                self.received += len(data) * (not is_request)
        if not connection.is_frozen:
            _hang_up(source)
            _hang_up(sink)
            source.close()  # which resets a caller that is still sending

    def _strikes(self, connection: _Connection, is_request: bool) -> bool:
        """Let any fault strike that is due, and tell whether it ends the connection."""
        kind, size = self._fault
        if kind == "stall" and connection.carried >= size:
            self.flowing.clear()
        elif kind != ("cut" if is_request else "lose reply") or connection.sent < size:
            return False
        elif not is_request:
            self.mended.clear()
        self._fault = ("", 0)
        self.struck.set()
        return kind != "stall"


def _hang_up(end: socket.socket) -> None:
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)

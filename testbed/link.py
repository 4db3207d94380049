"""A loopback link to a service, which a test can break."""

import contextlib
import socket
import threading


class Link:
    """Carries TCP to `target`. Each fault strikes once, when a caller has sent so many bytes."""

    def __init__(self, target):
        host, port = target.split(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.struck = threading.Event()
        self.mended = threading.Event()
        self.mended.set()
        self._fault = None
        self._sockets = []
        self._frozen = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_after(self, size):
        self._arm("cut", size)

    def lose_reply_after(self, size):
        """Deliver the request, cut in place of its reply, and take no calls until `mended`."""
        self._arm("lose reply", size)

    def freeze(self):
        """Let the open connections die unnoticed. New ones work."""
        self._frozen.update(self._sockets)

    def close(self):
        self.mended.set()
        for each in [self._listener, *self._sockets]:
            _hang_up(each)
            each.close()

    def _arm(self, kind, size):
        self.struck.clear()
        self._fault = (kind, size)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, service = self._listener.accept()[0], socket.socket()
                self._sockets += [caller, service]
                if not self.mended.is_set() or service.connect_ex(self._target):
                    caller.close()
                    continue
                sent = [0]
                for end in (caller, service):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in [(caller, service, sent, True), (service, caller, sent, False)]:
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, sent, is_request):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**14)) and source not in self._frozen:
                sent[0] += len(data) * is_request
                kind, size = self._fault or ("", 0)
                if kind == ("cut" if is_request else "lose reply") and sent[0] >= size:
                    self._fault = None
                    if not is_request:
                        self.mended.clear()
                    self.struck.set()
                    break
                sink.sendall(data)
        if source not in self._frozen:
            _hang_up(source)
            _hang_up(sink)
            source.close()  # which resets a caller that is still sending


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)

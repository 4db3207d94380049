"""Where a service listens."""

import ipaddress
import re
import socket
from typing import NamedTuple, Self

from falkor_torch.errors import ArgumentError, NetworkError

_FORM = re.compile(r"(?:https://)?(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]{1,253})):([0-9]{1,5})/?")
_BACKLOG = 65535  # callers wait here while a service is full; the system may allow fewer


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `host:port`, with or without `https://`. An IPv6 host goes in brackets."""
        found = _FORM.fullmatch(text.strip().lower()) if isinstance(text, str) else None
        if not found or not 0 < int(found[3]) < 2**16:
            raise ArgumentError(
                f"{text!r} is not an address; write host:port, such as 'example.org:8443' or "
                "'[::1]:8443'. There is no plain http."
            )
        return cls(found[1] or found[2], int(found[3]))

    @property
    def is_wildcard(self) -> bool:
        """Whether this means every interface, and so is of no use to a caller."""
        try:
            return ipaddress.ip_address(self.host).is_unspecified
        except ValueError:
            return False

    def bind(self) -> socket.socket:
        """Return a listening socket."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server(
                self, family=family, backlog=_BACKLOG, dualstack_ipv6=self.host == "::"
            )
        except OSError as error:
            raise NetworkError(
                f"cannot listen on {self}: {error.strerror}; choose a free port on this machine"
            ) from None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

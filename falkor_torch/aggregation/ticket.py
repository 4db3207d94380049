"""What a server draws before a round, so that it can answer that round only once."""

from dataclasses import dataclass
from typing import Self

from typing_extensions import override

from falkor_torch import wire
from falkor_torch.errors import check_type

TICKET_BYTES = 16


@dataclass(frozen=True, repr=False)
class Ticket(wire.Message):
    """A random value that a round must hold for one server to answer it. It may be made public.

    Attributes:
        server: The server's place in the job's list.
    """

    KIND = wire.Kind.TICKET

    job_digest: bytes
    number: int
    server: int
    value: bytes

    def __post_init__(self) -> None:
        for name, kind in (
            ("job_digest", bytes),
            ("number", int),
            ("server", int),
            ("value", bytes),
        ):
            check_type(f"a ticket's {name}", getattr(self, name), kind)

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.raw(self.job_digest)
        writer.integer(self.number)
        writer.integer(self.server)
        writer.raw(self.value)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        job_digest = reader.raw(wire.DIGEST_BYTES)
        return cls(job_digest, reader.integer(), reader.integer(), reader.raw(TICKET_BYTES))

    def __repr__(self) -> str:
        return f"Ticket(server {self.server}, round {self.number})"

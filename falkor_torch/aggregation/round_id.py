"""How a message says which round it belongs to."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from falkor_torch import labels, wire
from falkor_torch.aggregation.ticket import TICKET_BYTES
from falkor_torch.errors import ArgumentError, ProtocolError, check_type, checked_integer

MAX_NUMBER = 2**63 - 1
MAX_CONTEXT_BYTES = 2**16
MAX_TICKETS = 2**14

KINDS = ("training", "evaluation")
VERSION_1 = "version 1"  # the kind of a round that was opened before there were tickets


@dataclass(frozen=True, repr=False)
class RoundId:
    """The parts of a round's digest.

    Messages carry these and never the digest, or an old round could be passed off under a new
    number.

    Attributes:
        model_hash: Empty for a round with no model.
        tickets: Each server's place and its ticket's value, in rising order.
    """

    job_digest: bytes
    number: int
    context: bytes
    kind: str = KINDS[0]
    model_hash: bytes = b""
    config: bytes = b""
    tickets: tuple[tuple[int, bytes], ...] = ()

    def __post_init__(self) -> None:
        number = checked_integer("the round number", self.number, 0, MAX_NUMBER)
        object.__setattr__(self, "number", number)
        for name, value in (("context", self.context), ("config", self.config)):
            check_type(name, value, bytes)
            checked_integer(f"the size of the {name}", len(value), 0, MAX_CONTEXT_BYTES)
        if len(self.model_hash) not in {0, wire.DIGEST_BYTES}:
            raise ArgumentError("a model's hash has 32 bytes; pass round_.model_hash")
        if any(a >= b for (a, _), (b, _) in itertools.pairwise(self.tickets)):
            raise ArgumentError("a round's tickets repeat a server, or are out of order")
        if any(len(value) != TICKET_BYTES for _, value in self.tickets):
            raise ArgumentError(f"a ticket's value has {TICKET_BYTES} bytes")
        is_bare = not (self.model_hash or self.config or self.tickets)
        if self.kind not in KINDS and not (self.kind == VERSION_1 and is_bare):
            raise ArgumentError(f"a round's kind must be one of {KINDS}")

    @cached_property
    def digest(self) -> bytes:
        """What salts every mask of the round."""
        if self.kind == VERSION_1:
            number = self.number.to_bytes(8, "big")
            return wire.sha256([labels.ROUND_OF_VERSION_1, self.job_digest, number, self.context])
        writer = wire.Writer()
        self.write(writer)
        return wire.sha256([labels.ROUND, *writer.buffers])

    def check_job(self, job_digest: bytes, what: str) -> None:
        """Refuse `what`, which carries this id, if it is of another job."""
        check_same_job(what, self.job_digest, job_digest)

    def check_round(self, expected: "RoundId", what: str) -> None:
        """Refuse `what`, which carries this id, if it is of another round."""
        self.check_job(expected.job_digest, what)
        if self.number != expected.number:
            raise ProtocolError(f"{what} is for round {self.number}, not round {expected.number}")
        if self.tickets != expected.tickets:
            raise ProtocolError(
                f"{what} is for round {self.number} with other tickets; give every party the same"
            )
        if self != expected:
            raise ProtocolError(
                f"{what} is for round {self.number} with another context; "
                "its sender may have been shown another model or config"
            )

    def write(self, writer: wire.Writer) -> None:
        """Write this as a field of a message."""
        writer.raw(self.job_digest)
        writer.integer(self.number)
        writer.blob(self.context)
        writer.text(self.kind)
        writer.blob(self.model_hash)
        writer.blob(self.config)
        writer.integer(len(self.tickets))
        for server, value in self.tickets:
            writer.integer(server)
            writer.raw(value)

    @classmethod
    def read(cls, reader: wire.Reader) -> Self:
        """Read what `write` wrote."""
        job_digest, number, context = reader.raw(wire.DIGEST_BYTES), reader.integer(), reader.blob()
        if reader.version == 1:
            return cls(job_digest, number, context, VERSION_1)
        kind, model_hash, config = reader.text(), reader.blob(), reader.blob()
        tickets = tuple(
            (reader.integer(), reader.raw(TICKET_BYTES)) for _ in range(reader.integer(MAX_TICKETS))
        )
        return cls(job_digest, number, context, kind, model_hash, config, tickets)

    def __repr__(self) -> str:
        return f"round {self.number} of job {self.job_digest.hex()[:16]}"


def check_same_job(what: str, found: bytes, expected: bytes) -> None:
    """Refuse `what` if the two job digests differ."""
    if found != expected:
        raise ProtocolError(
            f"{what} is for job {found.hex()[:16]}, not job {expected.hex()[:16]}; make the job "
            "once, and give every party its to_bytes()"
        )

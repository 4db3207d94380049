"""How a message says which round it belongs to."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from falkor_torch import wire
from falkor_torch.errors import ProtocolError, check_type, checked_integer

MAX_NUMBER = 2**63 - 1
MAX_CONTEXT_BYTES = 2**16


@dataclass(frozen=True, repr=False)
class RoundId:
    """The parts of a round's digest.

    Messages carry these and never the digest, or an old round could be passed off under a new
    number.
    """

    job_digest: bytes
    number: int
    context: bytes

    def __post_init__(self) -> None:
        number = checked_integer("the round number", self.number, 0, MAX_NUMBER)
        object.__setattr__(self, "number", number)
        check_type("context", self.context, bytes)
        checked_integer("the size of the context", len(self.context), 0, MAX_CONTEXT_BYTES)

    @cached_property
    def digest(self) -> bytes:
        """What salts every mask of the round."""
        number = self.number.to_bytes(8, "big")
        return hashlib.sha256(b"falkor/v1/round" + self.job_digest + number + self.context).digest()

    def check_job(self, job_digest: bytes, what: str) -> None:
        """Refuse `what`, which carries this id, if it is of another job."""
        check_same_job(what, self.job_digest, job_digest)

    def check_round(self, expected: "RoundId", what: str) -> None:
        """Refuse `what`, which carries this id, if it is of another round."""
        self.check_job(expected.job_digest, what)
        if self.number != expected.number:
            raise ProtocolError(f"{what} is for round {self.number}, not round {expected.number}")
        if self.context != expected.context:
            raise ProtocolError(
                f"{what} is for round {self.number} with another context; "
                "its sender may have been shown another model or config"
            )

    def write(self, writer: wire.Writer) -> None:
        """Write this as a field of a message."""
        writer.raw(self.job_digest)
        writer.integer(self.number)
        writer.blob(self.context)

    @classmethod
    def read(cls, reader: wire.Reader) -> Self:
        """Read what `write` wrote."""
        job_digest, number = reader.raw(wire.DIGEST_BYTES), reader.integer()
        return cls(job_digest, number, reader.raw(reader.integer(MAX_CONTEXT_BYTES)))

    def __repr__(self) -> str:
        return f"round {self.number} of job {self.job_digest.hex()[:16]}"


def check_same_job(what: str, found: bytes, expected: bytes) -> None:
    """Refuse `what` if the two job digests differ."""
    if found != expected:
        raise ProtocolError(
            f"{what} is for job {found.hex()[:16]}, not job {expected.hex()[:16]}; make the job "
            "once, and give every party its to_bytes()"
        )

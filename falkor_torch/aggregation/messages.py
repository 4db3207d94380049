"""The messages that carry ring words."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch import wire
from falkor_torch.aggregation.cohort import NONCE_BYTES, Cohort
from falkor_torch.aggregation.round_id import RoundId
from falkor_torch.crypto import FINGERPRINT_BYTES
from falkor_torch.encoding.encoder import Starts
from falkor_torch.errors import ProtocolError


class _Vector(wire.Message):
    words: Tensor

    def checked_words(self, length: int) -> Tensor:
        """Return the words, if they are what a job of that length has."""
        words = self.words
        if not isinstance(words, Tensor):
            fault = f"are of type {type(words).__name__}, not a tensor"
        elif words.dtype != torch.int64:
            fault = f"have dtype {words.dtype}, not torch.int64"
        elif words.shape != (length,):
            fault = f"have shape {list(words.shape)}, but the job has [{length}]"
        elif words.layout != torch.strided or not (words.is_cpu or words.is_cuda):
            fault = f"are not dense on a CPU or CUDA device, but {words.layout} on {words.device}"
        else:
            return words.contiguous()
        raise ProtocolError(f"the {self.KIND}'s words {fault}; pass it on as it was made")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Vector) and self.to_buffers() == other.to_buffers()

    __hash__ = None  # type: ignore[assignment]


@dataclass(frozen=True, eq=False, repr=False)
class Upload(_Vector):
    """One client's masked update. It may be made public."""

    KIND = wire.Kind.UPLOAD
    VERSION = 2

    round: RoundId
    client: bytes
    nonce: bytes
    words: Tensor

    def __post_init__(self) -> None:
        if (len(self.client), len(self.nonce)) != (FINGERPRINT_BYTES, NONCE_BYTES):
            raise ProtocolError("an upload's client id and nonce have 16 bytes each")

    @property
    def abstains(self) -> bool:
        """Whether its client had a weight of 0. It then has no words, and is in no cohort."""
        return isinstance(self.words, Tensor) and self.words.shape == (0,)

    @override
    def write(self, writer: wire.Writer) -> None:
        self.round.write(writer)
        writer.raw(self.client + self.nonce)
        writer.words(self.words)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        round_ = RoundId.read(reader)
        return cls(round_, reader.raw(FINGERPRINT_BYTES), reader.raw(NONCE_BYTES), reader.words())

    def __repr__(self) -> str:
        return f"Upload({self.round}, client {self.client.hex()}, {len(self.words):,} words)"


@dataclass(frozen=True, eq=False, repr=False)
class MaskedSum(_Vector):
    """The sum of a cohort's uploads. It may be made public.

    Attributes:
        starts: Its round's copy of the model, if the funnel had that. It is not sent.
    """

    KIND = wire.Kind.MASKED_SUM
    VERSION = 2

    cohort: Cohort
    words: Tensor
    starts: Starts | None = None

    @override
    def write(self, writer: wire.Writer) -> None:
        self.cohort.write(writer)
        writer.words(self.words)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        return cls(Cohort.read(reader), reader.words())

    def __repr__(self) -> str:
        return f"MaskedSum({self.cohort}, {len(self.words):,} words)"


@dataclass(frozen=True, eq=False, repr=False)
class Share(_Vector):
    """One server's part of a round's result. Whoever holds all shares sees that result.

    From `Server.share` it is minus the sum of the server's masks over a cohort, and from
    `Server.release` a share of the step.

    Attributes:
        server: The server's place in the job's list.
    """

    KIND = wire.Kind.SHARE

    server: int
    cohort_digest: bytes
    words: Tensor

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.integer(self.server)
        writer.raw(self.cohort_digest)
        writer.words(self.words)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        return cls(reader.integer(), reader.raw(wire.DIGEST_BYTES), reader.words())

    def __repr__(self) -> str:
        cohort = self.cohort_digest.hex()[:16]
        return f"Share(server {self.server}, cohort {cohort}, {len(self.words):,} words)"

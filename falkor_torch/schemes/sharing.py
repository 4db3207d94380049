"""Shamir's secret sharing, with one or many secrets in each polynomial."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from falkor_torch.errors import ProtocolError
from falkor_torch.ops.seeds import SEED_BYTES
from falkor_torch.parties import PartyId
from falkor_torch.schemes import field
from falkor_torch.schemes.bodies import check_size, pack_words
from falkor_torch.wire import WORD_BYTES, Buffer, words_of

SEED_WORDS = 5
_BYTES_IN_A_WORD = 7  # that always fit below the prime


@dataclass(frozen=True)
class Sharing:
    """A party's share is the value at its id plus 1. The secrets lie at 0, -1, -2 and so on.

    Attributes:
        privacy: How many shares show nothing.
        packing: How many secrets a polynomial holds.
    """

    privacy: int
    packing: int = 1

    @property
    def needed(self) -> int:
        """How many shares give the secret."""
        return self.privacy + self.packing

    def width(self, length: int) -> int:
        """Return how many words a share of so many residues has."""
        return -(-length // self.packing)

    def split(self, secret: Tensor, holders: Sequence[PartyId]) -> dict[PartyId, memoryview]:
        """Share a vector of residues among at least `needed` holders."""
        width = self.width(len(secret))
        free = field.uniform(self.privacy, width)
        padding = secret.new_zeros(self.packing * width - len(secret))
        values = torch.cat([secret, padding, free.view(-1)]).view(-1, width)
        points = [holder + 1 for holder in holders]
        known = [*self._places, *points[: self.privacy]]
        rest = field.interpolate(known, values, points[self.privacy :])
        size = width * WORD_BYTES
        blocks = pack_words(free), pack_words(rest)
        rows = (block[at : at + size] for block in blocks for at in range(0, len(block), size))
        return dict(zip(holders, rows, strict=True))

    def join(self, shares: Mapping[PartyId, Buffer], length: int) -> Tensor:
        """Return the secret, or abort if the shares are too few or any spare one disagrees."""
        if len(shares) < self.needed:
            raise ProtocolError(
                f"a secret needs {self.needed:,} shares and has {len(shares):,}: too many of its "
                "holders dropped out"
            )
        rows = stack(list(shares.values()), self.width(length))
        points = [holder + 1 for holder in shares]
        wanted = [*self._places, *points[self.needed :]]
        values = field.interpolate(points[: self.needed], rows[: self.needed], wanted)
        if not torch.equal(values[self.packing :], rows[self.needed :]):
            raise ProtocolError("the shares of a secret disagree: a client sent a wrong one")
        return values.view(-1)[:length]

    @property
    def _places(self) -> range:
        return range(0, -self.packing, -1)


def stack(shares: Sequence[Buffer], width: int) -> Tensor:
    """Return one or more shares as the rows of a matrix."""
    for share in shares:
        check_size(share, width * WORD_BYTES)
    return words_of(bytearray().join(shares)).view(-1, width)


def seeds_as_residues(*seeds: bytes) -> Tensor:
    """Return `SEED_WORDS` residues for each seed."""
    padded = b"".join(seed.ljust(SEED_WORDS * _BYTES_IN_A_WORD, b"\0") for seed in seeds)
    words = np.zeros((len(seeds) * SEED_WORDS, WORD_BYTES), np.uint8)
    words[:, :_BYTES_IN_A_WORD] = np.frombuffer(padded, np.uint8).reshape(-1, _BYTES_IN_A_WORD)
    return torch.from_numpy(words.view(np.int64).ravel())


def residues_as_seeds(residues: Tensor) -> list[bytes]:
    """Undo `seeds_as_residues`. A wrong share all but surely sets some of the spare bits."""
    words = residues.numpy().view(np.uint8).reshape(-1, WORD_BYTES)
    padded = words[:, :_BYTES_IN_A_WORD].reshape(-1, SEED_WORDS * _BYTES_IN_A_WORD)
    if words[:, _BYTES_IN_A_WORD:].any() or padded[:, SEED_BYTES:].any():
        raise ProtocolError("the shares of a seed give no seed: a client sent a wrong one")
    return [row.tobytes() for row in padded[:, :SEED_BYTES]]

"""A sum is done one piece at a time, and each rank computes a part of every piece."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from falkor_torch import ops, wire
from falkor_torch.distributed.links import subkey, unseal_into

PIECE_WORDS = 2**22  # the most for all ranks together, so that more ranks need no more scratch
_LONGEST_RANGE = 2**19  # words; longer ones are no faster, and leave holes in the heap
_SHORTEST_RANGE = 4096  # words; below this, key schedules would be much of each rank's work


@dataclass(frozen=True)
class Piece:
    """Some words of a sum. A rank takes a range of a long piece, or some streams of a short one."""

    start: int
    size: int
    ranks: int

    @property
    def part_words(self) -> int:
        """Every rank's part has this one size, as collectives require."""
        return -(-self.size // self.ranks) if self._by_range else self.size

    @property
    def part_bytes(self) -> int:
        """The size of a part before it is sealed."""
        return self.part_words * wire.WORD_BYTES

    def part(self, rank: int, keys: Tensor, ivs: Tensor) -> Tensor:
        """Compute a rank's part, on the device of the keys."""
        if not self._by_range:
            keys, ivs = (rows.tensor_split(self.ranks)[rank] for rows in (keys, ivs))
        return ops.mask_sum(keys, ivs, self.part_words, offset=self._first_word(rank))

    def key(self, rank: int, sum_key: bytes) -> bytes:
        """Return the key that seals a rank's part, which then opens in no other place."""
        return subkey(sum_key, b"part", self.start, self.size, self.ranks, rank)

    def add(self, total: Tensor, rank: int, part: Tensor) -> None:
        """Add a rank's part to its place in the whole sum."""
        place = total[self._first_word(rank) : self.start + self.size][: self.part_words]
        place += part[: len(place)].to(total.device)

    def add_sealed(self, total: Tensor, rank: int, sealed: Tensor, sum_key: bytes) -> None:
        """Open a rank's part, and add it."""
        part = torch.empty(self.part_words, dtype=torch.int64, device="cpu")
        unseal_into(part, sealed, self.key(rank, sum_key))
        self.add(total, rank, part)

    @property
    def _by_range(self) -> bool:
        return self.size >= _SHORTEST_RANGE * self.ranks

    def _first_word(self, rank: int) -> int:
        return self.start + (rank * self.part_words if self._by_range else 0)


def pieces(n: int, ranks: int) -> Iterator[Piece]:
    """Cut a sum up. Even one of no words has a piece, so that every rank must answer."""
    size = max(min(PIECE_WORDS, _LONGEST_RANGE * ranks), _SHORTEST_RANGE * ranks)
    for start in range(0, max(n, 1), size):
        yield Piece(start, min(size, n - start), ranks)


def zero_total(keys: Tensor, ivs: Tensor, n: int) -> Tensor:
    """Check a request and allocate its result, before any rank is kept waiting."""
    ops.mask_sum(keys, ivs, 0)  # for the kernel's own checks
    return ops.zero_words(n, keys.device)

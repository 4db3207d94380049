"""Each rank's part of a sum, and how it is sealed for the links."""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from falkor_torch import ops, wire
from falkor_torch.crypto import sealing
from falkor_torch.errors import ProtocolError, checked_integer

_MAX_WORDS = 2**32  # GCM seals up to 64 GB
_SHORTEST_RANGE = 4096  # words; below this, key schedules would be much of each rank's work


@dataclass(frozen=True)
class Split:
    """Who computes what: a range of a long sum, or some of the streams of a short one."""

    streams: int
    n: int
    ranks: int

    def words(self, rank: int) -> slice:
        """Return the words that a rank adds to."""
        return self._portion(self.n, rank) if self._by_range else slice(0, self.n)

    def sealed_part(self, rank: int, keys: Tensor, ivs: Tensor, key: bytes) -> Tensor:
        """Every rank's part has one size, as collectives require."""
        rows = slice(None) if self._by_range else self._portion(self.streams, rank)
        start, size = self.words(rank).start, self.words(0).stop
        part = ops.mask_sum(keys[rows], ivs[rows], size, offset=start)
        return sealed(part, subkey(key, rank.to_bytes(8)))

    def join(self, parts: list[Tensor], key: bytes) -> Tensor:
        """Open every rank's part, and add them up."""
        total = ops.zero_words(self.n, "cpu")
        for rank, part in enumerate(parts):
            place = total[self.words(rank)]
            place += opened(part, subkey(key, rank.to_bytes(8))).view(torch.int64)[: len(place)]
        return total

    @property
    def _by_range(self) -> bool:
        return self.n >= _SHORTEST_RANGE * self.ranks

    def _portion(self, count: int, rank: int) -> slice:
        size = -(-count // self.ranks)
        return slice(rank * size, (rank + 1) * size)


def checked_request(keys: Tensor, ivs: Tensor, n: int) -> int:
    """Return `n`, if the ranks can compute this sum."""
    ops.mask_sum(keys, ivs, 0)  # the kernel's own checks, before any rank is kept waiting
    return checked_integer("n", n, 0, _MAX_WORDS)


@contextmanager
def reporting_loss() -> Iterator[None]:
    """Turn torch.distributed's errors into ours."""
    try:
        yield
    except RuntimeError as error:
        raise ProtocolError(
            "a rank of the mask sum has died or cannot be reached; see its log, and restart "
            f"every rank. torch.distributed says: {error}"
        ) from error


def subkey(key: bytes, purpose: bytes) -> bytes:
    """Derive a key for one purpose."""
    return hmac.digest(key, purpose, "sha256")


def room_to_seal(size: int) -> Tensor:
    """Return a buffer for `size` bytes and their seal."""
    return torch.empty(size + sealing.SEAL_BYTES, dtype=torch.uint8, device="cpu")


def sealed(tensor: Tensor, key: bytes) -> Tensor:
    """Return a sealed copy."""
    buffer = room_to_seal(tensor.nbytes)
    sealing.seal_into(key, wire.bytes_of(tensor), b"", wire.bytes_of(buffer))
    return buffer


def opened(buffer: Tensor, key: bytes) -> Tensor:
    """Return the bytes that were sealed."""
    plain = buffer.new_empty(len(buffer) - sealing.SEAL_BYTES)
    try:
        sealing.unseal_into(key, wire.bytes_of(buffer), b"", wire.bytes_of(plain))
    except ProtocolError:
        raise ProtocolError(
            "a message between the ranks was damaged, or they have different secrets; "
            "give every rank the same one"
        ) from None
    return plain

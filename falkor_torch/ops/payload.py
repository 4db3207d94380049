"""Single passes over a range of words, which starts at `position` in its vector."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

from falkor_torch.ops.registry import define

_mask_update = define(
    "mask_update(Tensor[] update, Tensor[] starts, Tensor keys, Tensor ivs, int position, int n,"
    " int weight, int fraction_bits, int limit, int? lane_limit, int seed, float factor)"
    " -> (Tensor, int, int, int)"
)
_fold = define("fold(Tensor words, Tensor(a!)? total, int position) -> Tensor")
_open_mean = define(
    "open_mean(Tensor[] parts, Tensor(a!)[] means, Tensor[] starts, int position,"
    " int fraction_bits, bool compact, int weight, int clients) -> (int, int)"
)
_CHECKSUMS = struct.Struct("<qq")
CHECKSUMS_BYTES = _CHECKSUMS.size


class Checksums(NamedTuple):
    """The sum of some words, and their sum weighted by position from 1, mod 2^64.

    Those of ranges add up to those of the whole, and those of vectors to those of their sum.
    """

    plain: int = 0
    weighted: int = 0

    def plus(self, *others: tuple[int, int]) -> "Checksums":
        """Add up."""
        plain, weighted = self
        for more_plain, more_weighted in others:
            plain, weighted = plain + more_plain, weighted + more_weighted
        return Checksums(signed(plain), signed(weighted))

    def to_bytes(self) -> bytes:
        """Return them as two words."""
        return _CHECKSUMS.pack(*self)

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> Self:
        """Read two words."""
        return cls(*_CHECKSUMS.unpack(data))


class Scaling(NamedTuple):
    """How a client's numbers become words.

    Attributes:
        limit: The largest magnitude of a word.
        lane_limit: If set, floats are rounded at random, as `seed` decides, and go two to a word.
            It takes the place of `limit` for them, and is in units of 2^-32.
        factor: What floats are multiplied by, if they take a whole word.
    """

    weight: int
    fraction_bits: int
    limit: int
    lane_limit: int | None = None
    seed: int = 0
    factor: float = 1.0


def signed(value: int) -> int:
    """Return the int64 that equals an integer mod 2^64."""
    return (value + 2**63) % 2**64 - 2**63


def mask_update(
    update: Sequence[Tensor],
    starts: Sequence[Tensor],
    masks: tuple[Tensor, Tensor],
    position: int,
    n: int,
    scaling: Scaling,
) -> tuple[Tensor, Checksums, int | None]:
    """Encode tensors, pad them with zeros to `n` words, and add the streams of keys and IVs.

    It runs on the device of `masks`, from an even `position`. A tensor whose entry of `starts` is
    not empty is first subtracted from it, in float64.

    Returns:
        The words, the checksums that they had unmasked, and the index of the first tensor with a
        word that is beyond the limit or not a number.
    """
    words, plain, weighted, refused = _mask_update(update, starts, *masks, position, n, *scaling)
    return words, Checksums(plain, weighted), None if refused < 0 else refused


def fold(words: Tensor, total: Tensor | None = None, position: int = 0) -> Checksums:
    """Return the checksums of `words`, and in the same pass add the words to `total`."""
    return Checksums(*_fold(words, total, position).tolist())


def open_mean(
    parts: Sequence[Tensor],
    means: Sequence[Tensor],
    starts: Sequence[Tensor],
    position: int,
    *,
    fraction_bits: int,
    compact: bool,
    weight: int,
    clients: int,
) -> Checksums:
    """Add up `parts`, write the sum divided by `weight` to `means`, and return its checksums.

    All are on the CPU. A mean whose entry of `starts` is not empty is subtracted from it before it
    is rounded. Words beyond those of the means are left out.
    """
    arguments = position, fraction_bits, compact, weight, clients
    return Checksums(*_open_mean(parts, means, starts, *arguments))

"""Single passes over a masked vector: the numbers of an update, then a trailer."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from falkor_torch.ops.registry import define

TRAILER_WORDS = 4  # the weight, the constant 1, and two checksums

_mask_update = define(
    "mask_update(Tensor[] update, Tensor[] starts, Tensor keys, Tensor ivs, int weight,"
    " int fraction_bits, int limit, int? lane_limit, int seed, float factor) -> (Tensor, Tensor)"
)
_fold = define("fold(Tensor words, Tensor(a!)? total) -> Tensor")
_open_mean = define(
    "open_mean(Tensor[] parts, Tensor(a!)[] means, Tensor[] starts, int fraction_bits,"
    " bool compact) -> (int, int, bool)"
)


class Opened(NamedTuple):
    """What the trailer of an unmasked sum says, and whether the checksums hold."""

    weight: int
    clients: int
    intact: bool


def mask_update(
    update: Sequence[Tensor],
    masks: tuple[Tensor, Tensor],
    *,
    weight: int,
    fraction_bits: int,
    limit: int,
    lane_limit: int | None = None,
    factor: float = 1.0,
    starts: Sequence[Tensor] = (),
) -> tuple[Tensor, list[int]]:
    """Encode and mask tensors on the device of `masks`, which are keys and IVs.

    With a `lane_limit`, floats are rounded at random and go two to a word. It takes the place of
    `limit` for them, and is in units of 2^-32. Without one, floats are multiplied by `factor`.
    A tensor whose entry of `starts` is not empty is first subtracted from it, in float64.

    Returns:
        The words, and for each tensor whether one of its words is beyond `limit` or not a number.
    """
    rounding = secrets.randbits(32)
    with torch.no_grad():
        words, refused = _mask_update(
            update, starts, *masks, weight, fraction_bits, limit, lane_limit, rounding, factor
        )
    return words, refused.tolist()


def fold(words: Tensor, total: Tensor | None = None) -> tuple[int, int]:
    """Return two checksums of `words`, and in the same pass add the words to `total`."""
    plain, weighted = _fold(words, total).tolist()
    return plain, weighted


def open_mean(
    parts: Sequence[Tensor],
    means: Sequence[Tensor],
    fraction_bits: int,
    *,
    compact: bool = False,
    starts: Sequence[Tensor] = (),
) -> Opened:
    """Add up `parts`, and write the sum divided by its weight to `means`. All are on the CPU.

    A mean whose entry of `starts` is not empty is subtracted from it before it is rounded.
    """
    return Opened(*_open_mean(parts, means, starts, fraction_bits, compact))

"""Small random integers, as a function of a seed. Use each secret seed for one call only."""

import math
from decimal import Context, Decimal, localcontext
from functools import cache
from itertools import accumulate

from torch import Tensor

from falkor_torch.errors import ArgumentError, checked_integer
from falkor_torch.ops import lattice as native
from falkor_torch.ops.cipher import cpu_tensor
from falkor_torch.ops.seeds import expand

_TAIL_DEVIATIONS = 6
_WIDEST_DEVIATION = 64  # every draw reads the whole table
_CERTAINTY = 2**63


def words(seed: bytes, count: int) -> Tensor:
    """Return int64[count], uniform over all 64 bits."""
    return expand([seed], count)


def ternary(seed: bytes, count: int) -> Tensor:
    """Return int64[count], uniform over -1, 0 and 1."""
    return _look_up(seed, count, (_CERTAINTY // 3,))


def gaussian(seed: bytes, count: int, deviation: float) -> Tensor:
    """Return int64[count] from the discrete Gaussian, cut off past `gaussian_bound`."""
    return _look_up(seed, count, _gaussian_thresholds(deviation))


def gaussian_bound(deviation: float) -> int:
    """Return the largest magnitude that `gaussian` draws: six deviations."""
    if not 1 <= deviation <= _WIDEST_DEVIATION:
        raise ArgumentError(f"deviation must be from 1 to {_WIDEST_DEVIATION}, not {deviation}")
    return math.floor(_TAIL_DEVIATIONS * deviation)


@cache
def _gaussian_thresholds(deviation: float) -> tuple[int, ...]:
    magnitudes = range(gaussian_bound(deviation) + 1)
    with localcontext(Context(prec=28, traps=[])):  # the caller's may be far coarser
        variance = Decimal(deviation) ** 2
        weights = [(2 if k else 1) * (-k * k / variance / 2).exp() for k in magnitudes]
        *partial_sums, total = accumulate(weights)
        return tuple(int(_CERTAINTY * partial / total) for partial in partial_sums)


def _look_up(seed: bytes, count: int, thresholds: tuple[int, ...]) -> Tensor:
    count = checked_integer("count", count, 0, 2**40)
    out = native.empty(count + -count % 8)
    native.sample_small(cpu_tensor("seed", seed), thresholds, out)
    return out[:count]

"""Times a part of a sum of masks, where the whole would take too long."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

from torch import Tensor

from benchmarks.measure import best_times

MaskSum = Callable[[Tensor, Tensor, int], object]


class Timing(NamedTuple):
    """The time for the whole work, and the fraction of it that was run."""

    seconds: float
    fraction: float

    @classmethod
    def scaled_up(cls, seconds: float, fraction: float) -> Self:
        """Start from the time that the fraction took."""
        return cls(seconds / fraction, fraction)


def on_fewer_clients(
    calls: list[MaskSum], keys: Tensor, ivs: Tensor, n: int, *, most_words: int, repeats: int
) -> list[Timing]:
    """Time CPU calls on as many whole streams as fit in `most_words`, and at least one."""
    few = min(len(keys), max(most_words // n, 1))
    times = best_times(
        *(partial(call, keys[:few], ivs[:few], n) for call in calls), repeats=repeats
    )
    return [Timing.scaled_up(seconds, few / len(keys)) for seconds in times]

"""Differential privacy: clients clip, and every server adds noise of its own."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from falkor_torch.encoding import Codec, Layout, Section
from falkor_torch.errors import (
    ArgumentError,
    BudgetError,
    ProtocolError,
    checked_integer,
    checked_number,
    settle_number,
)
from falkor_torch.ops.noise import discrete_gaussian
from falkor_torch.tensors import Source, change_of, extreme, pieces_of

_DEVIATIONS_RESERVED = 12  # noise passes that with probability 4e-33
_FLOAT_SLACK = 1 + 2.0**-30  # covers rounding in float64
_SUMMING_SLACK = 1 + 2.0**-32  # the part of that for adding up squares in another order
_NORM_BLOCK = 2**16  # so that it is widened in the cache
_GPU_NORM_BLOCK = 2**23
_ORDERS = 1 + np.geomspace(1e-6, 1e9, 20_000)  # of Rényi divergence; any gives a valid bound


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Hides whether any one client's update was zero, for as long as one server is honest.

    Every client counts once, whatever weight it gives, and a weight of 0 sends zeros.

    Attributes:
        clip_norm: Clients scale a longer update down to this L2 norm, taken over all its tensors.
        noise_multiplier: Each server adds noise of this many clip norms to each value of the sum.
        rounds: The budget: how many rounds may be opened. A job with a coordinator must have one.
    """

    clip_norm: float
    noise_multiplier: float
    rounds: int | None = None

    def __post_init__(self) -> None:
        settle_number(self, "clip_norm", 1e-18, 1e18)
        settle_number(self, "noise_multiplier", 1e-18, 1e18)
        if self.rounds is not None:
            object.__setattr__(self, "rounds", checked_integer("rounds", self.rounds, 1, 2**63))

    @classmethod
    def for_budget(cls, *, epsilon: float, delta: float, rounds: int, clip_norm: float) -> Self:
        """Return the least noise with which so many rounds spend at most `epsilon`."""
        rho = largest_rho(epsilon, delta) / checked_integer("rounds", rounds, 1, 2**63)
        noise_multiplier = math.sqrt(1 / (2 * rho)) * _FLOAT_SLACK
        return cls(clip_norm=clip_norm, noise_multiplier=noise_multiplier, rounds=rounds)

    def check_budget(self, spent: int) -> None:
        """Refuse another round after so many."""
        if self.rounds is not None and spent >= self.rounds:
            raise BudgetError(
                f"the job's privacy budget of {self.rounds:,} rounds is spent, so the job is over"
            )

    def rho(self, rounds: int) -> float:
        """Return the zero-concentrated privacy that so many opened rounds spend."""
        return checked_integer("rounds", rounds, 0, 2**63) / (2 * self.noise_multiplier**2)

    def epsilon(self, rounds: int, delta: float) -> float:
        """Return the ε that so many opened rounds spend, for a δ between 0 and 1."""
        rho = self.rho(rounds)
        bounds = _ORDERS * rho + _conversion_terms(delta)
        return max(float(bounds.min()), 0.0) if rho else 0.0

    def sigma(self, layout: Layout, fraction_bits: int) -> int:
        """Return the deviation of one server's noise, in units of the encoding."""
        sensitivity = self._clipped(fraction_bits) + math.sqrt(layout.numbers)  # for the rounding
        return math.ceil(self.noise_multiplier * sensitivity)

    def largest_sum(self, layout: Layout, fraction_bits: int, clients: int, servers: int) -> float:
        """Return a bound on any value of a noisy sum, in units of the encoding."""
        noise = _DEVIATIONS_RESERVED * self.sigma(layout, fraction_bits) * math.sqrt(servers)
        return clients * (self._clipped(fraction_bits) + 1) + noise

    def check_job(self, layout: Layout, fraction_bits: int, clients: int, servers: int) -> None:
        """Refuse a job whose tensors take no noise, or whose noisy sum could overflow."""
        for name, _, dtype in layout.entries:
            if not (dtype.is_floating_point or dtype.is_complex):
                raise ArgumentError(
                    f"{name!r} has dtype {dtype}, and privacy= covers only floats; leave it out "
                    "of the template, as with dict(model.named_parameters())"
                )
        if self.largest_sum(layout, fraction_bits, clients, servers) >= 2.0**62:
            raise ArgumentError(
                "the noisy sum could overflow; lower clip_norm, noise_multiplier, max_clients or "
                "Encoding(fraction_bits=)"
            )

    def clipping_factor(self, tensors: Sequence[Source], starts: Sequence[Source | None]) -> float:
        """Return what to multiply an update by. With a NaN it is 1, and the encoding refuses."""
        norm = math.sqrt(sum_of_squares(tensors, starts))
        return self.clip_norm / norm if self.clip_norm < norm < math.inf else 1.0

    def covers(self, squares: float, factor: float) -> bool:
        """Tell whether numbers with this sum of squares are within the clip, once multiplied."""
        return factor * math.sqrt(squares) <= self.clip_norm * _SUMMING_SLACK

    def noise(self, key: bytes, codec: Codec, section: Section) -> Tensor:
        """Return a range of the noise that a key stands for, on the CPU."""
        sigma = self.sigma(codec.layout, codec.fraction_bits)
        return discrete_gaussian(key, sigma, section.length, section.start)

    def refusal_of(self, name: str, mean: Tensor) -> ProtocolError | None:
        """Return the error for a mean that the noise has pushed beyond its dtype."""
        most = torch.finfo(mean.dtype).max
        if most < 2.0**62 and not abs(extreme(mean)) < most:  # some saturate, some give NaN
            return ProtocolError(
                f"with its noise, the mean of {name!r} is beyond {mean.dtype}; "
                "lower clip_norm, or make the template torch.float32"
            )
        return None

    def _clipped(self, fraction_bits: int) -> float:
        return math.ldexp(self.clip_norm, fraction_bits) * _FLOAT_SLACK


def largest_rho(epsilon: float, delta: float) -> float:
    """Return the most zero-concentrated privacy that stays within an ε and a δ."""
    epsilon = checked_number("epsilon", epsilon, 1e-6, 1e18)
    return float(((epsilon - _conversion_terms(delta)) / _ORDERS).max())


def _conversion_terms(delta: float) -> NDArray[np.float64]:
    """What Canonne, Kamath and Steinke's conversion adds to the Rényi privacy of each order."""
    delta = checked_number("delta", delta, 1e-300, 1 - 1e-9)
    terms: NDArray[np.float64] = np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1)
    return terms


def sum_of_squares(tensors: Sequence[Source], starts: Sequence[Source | None]) -> float:
    """Add up the squares of tensors or, if there are starts, of what they differ from those by."""
    squares = []
    for tensor, start in itertools.zip_longest(tensors, starts):
        length = _GPU_NORM_BLOCK if tensor.is_cuda else _NORM_BLOCK
        before = () if start is None else pieces_of(start, length)
        for pair in itertools.zip_longest(pieces_of(tensor, length), before):
            change = change_of(*pair).reshape(-1)
            squares.append(float(torch.dot(change, change)))
    return sum(squares)

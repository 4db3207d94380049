"""Differential privacy: clients clip, and every server adds noise of its own."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from falkor_torch import ops
from falkor_torch.encoding import Layout, StateDict
from falkor_torch.errors import ArgumentError, ProtocolError, checked_integer
from falkor_torch.mpc.optimizers import extreme, real_view
from falkor_torch.mpc.release import checked_number, settle_number
from falkor_torch.ops.noise import discrete_gaussian

_DEVIATIONS_RESERVED = 12  # noise passes that with probability 4e-33
_FLOAT_SLACK = 1 + 2.0**-30  # covers the rounding of a client's norm in float64
_NORM_BLOCK = 2**16
_ORDERS = 1 + np.geomspace(1e-6, 1e9, 20_000)  # of Rényi divergence; any gives a valid bound


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Hides whether any one client's update was zero, for as long as one server is honest.

    Every client counts once, whatever weight it gives, and a weight of 0 sends zeros.

    Attributes:
        clip_norm: Clients scale a longer update down to this L2 norm, taken over all its tensors.
        noise_multiplier: Each server adds noise of this many clip norms to each value of the sum.
    """

    clip_norm: float
    noise_multiplier: float

    def __post_init__(self) -> None:
        settle_number(self, "clip_norm", 1e-18, 1e18)
        settle_number(self, "noise_multiplier", 1e-18, 1e18)

    def rho(self, rounds: int) -> float:
        """Return the zero-concentrated privacy that so many opened rounds spend."""
        return checked_integer("rounds", rounds, 0, 2**63) / (2 * self.noise_multiplier**2)

    def epsilon(self, rounds: int, delta: float) -> float:
        """Return the ε that so many opened rounds spend, for a δ between 0 and 1."""
        delta, rho = checked_number("delta", delta, 1e-300, 1 - 1e-9), self.rho(rounds)
        # Canonne, Kamath and Steinke's conversion from Rényi privacy.
        bounds = _ORDERS * rho + np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1)
        return max(float(bounds.min()), 0.0) if rho else 0.0

    def sigma(self, layout: Layout, fraction_bits: int) -> int:
        """Return the deviation of one server's noise, in units of the encoding."""
        sensitivity = self._clipped(fraction_bits) + math.sqrt(layout.words)  # for the rounding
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

    def clipping_factor(self, tensors: Iterable[Tensor]) -> float:
        """Return what to multiply an update by. With a NaN it is 1, and the encoding refuses."""
        norm = math.sqrt(sum(map(_sum_of_squares, tensors)))
        return self.clip_norm / norm if self.clip_norm < norm < math.inf else 1.0

    def add_noise(self, share: Tensor, key: bytes, layout: Layout, fraction_bits: int) -> None:
        """Add the noise that a key stands for to a share, and keep its checksums true."""
        noise = discrete_gaussian(key, self.sigma(layout, fraction_bits), layout.words)
        checksums = ops.fold(noise.to(share.device), share[: layout.words])
        share[-len(checksums) :] += share.new_tensor(checksums)

    def check_mean(self, mean: StateDict) -> None:
        """Refuse a mean that the noise has pushed beyond its dtype."""
        for name, tensor in mean.items():
            most = torch.finfo(tensor.dtype).max
            if most < 2.0**62 and not abs(extreme(tensor)) < most:  # some saturate, some give NaN
                raise ProtocolError(
                    f"with its noise, the mean of {name!r} is beyond {tensor.dtype}; "
                    "lower clip_norm, or make the template torch.float32"
                )

    def _clipped(self, fraction_bits: int) -> float:
        return math.ldexp(self.clip_norm, fraction_bits) * _FLOAT_SLACK


def _sum_of_squares(tensor: Tensor) -> float:
    values = real_view(tensor.detach().resolve_conj()).reshape(-1)
    blocks = values.split(_NORM_BLOCK) if values.is_cpu else [values]  # widened in the cache
    return sum(float(torch.dot(wide, wide)) for wide in map(Tensor.double, blocks))

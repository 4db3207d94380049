"""The scale of the compact encoding, which puts two floats in each word."""

import math
import numbers
import struct
from dataclasses import dataclass
from typing import Self

from falkor_torch import wire
from falkor_torch.errors import ArgumentError, ProtocolError, checked_integer

LANE_BITS = 32
MAX_WEIGHT = 2**38
_LARGEST_SUM = 2**31 - 1
_BOUNDS = 1e-20, 1e20
_FEWEST_STEPS = 256  # from 0 to the bound
_SLACK = 129 / 128  # a value clamped to the bound may round up, by most in bfloat16
_BOUND_FIELD = struct.Struct("<d")


@dataclass(frozen=True)
class Lanes:
    """What must fit in half a word: a float up to `bound`, times a weight up to `max_weight`."""

    bound: float
    max_weight: int

    def __post_init__(self) -> None:
        bound: object = self.bound
        if not isinstance(bound, numbers.Real):
            raise ArgumentError(f"bound must be a float, not {type(bound).__name__}")
        low, high = _BOUNDS
        if not low <= self.bound <= high:
            raise ArgumentError(
                f"bound must be from {low} to {high}, not {bound}; "
                "give the largest magnitude that a float in an update may have"
            )
        max_weight = checked_integer("max_weight", self.max_weight, 1, MAX_WEIGHT)
        object.__setattr__(self, "bound", float(bound))
        object.__setattr__(self, "max_weight", max_weight)

    def fraction_bits(self, max_clients: int) -> int:
        """Return the most with which no cohort overflows a lane. It may be negative."""
        room, largest = _LARGEST_SUM // max_clients, self._largest(self.max_weight)
        bits = room.bit_length() - math.frexp(largest)[1]
        bits -= math.ldexp(largest, bits) > room
        step = 2.0**-bits / self.max_weight
        if step > min(self.bound / _FEWEST_STEPS, 1):
            cure = "max_clients or the bound" if self.bound > _FEWEST_STEPS else "max_clients"
            raise ArgumentError(
                f"with bound {self.bound:g} and max_clients {max_clients:,}, the compact encoding "
                f"would round values to steps of {step:.3g} or more; lower {cure}, or use the "
                "default Encoding()"
            )
        return bits

    def check_precision(self, fraction_bits: int, clients: int, weight: int) -> None:
        """Refuse a mean that is mostly rounding, as when weights are far below `max_weight`."""
        error = math.sqrt(clients) * 2.0**-fraction_bits / weight
        if error > self.bound / _FEWEST_STEPS:
            raise ProtocolError(
                f"the clients' weights add up to only {weight:,}, so the mean "
                f"would be off by about {error:.2g}; pass weights nearer the job's max_weight of "
                f"{self.max_weight:,}, or make a job with a lower one"
            )

    def limit(self, weight: int, fraction_bits: int) -> int:
        """Return the largest lane that a client of this weight may send, in units of 2^-32."""
        return math.floor(math.ldexp(self._largest(weight), fraction_bits + LANE_BITS))

    def write(self, writer: wire.Writer) -> None:
        """Write this as a field of a message."""
        writer.raw(_BOUND_FIELD.pack(self.bound))
        writer.integer(self.max_weight)

    @classmethod
    def read(cls, reader: wire.Reader) -> Self:
        """Read what `write` wrote."""
        (bound,) = _BOUND_FIELD.unpack(reader.raw(_BOUND_FIELD.size))
        return cls(bound, reader.integer())

    def _largest(self, weight: int) -> float:
        return self.bound * _SLACK * weight

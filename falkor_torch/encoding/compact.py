"""The compact encoding, which puts two floats in each word, one in each lane."""

import math
import numbers
import secrets
import struct
from dataclasses import dataclass
from typing import Self

from typing_extensions import override

from falkor_torch import ops, wire
from falkor_torch.encoding.fixed_point import Encoding
from falkor_torch.errors import ArgumentError, EncodingError, ProtocolError, checked_integer

LANE_BITS = 32
MAX_WEIGHT = 2**38
_LARGEST_SUM = 2**31 - 1
_BOUNDS = 1e-20, 1e20
_FEWEST_STEPS = 256  # from 0 to the bound
_SLACK = 129 / 128  # a value clamped to the bound may round up, by most in bfloat16
_BOUND_FIELD = struct.Struct("<d")


@dataclass(frozen=True, repr=False)
class CompactEncoding(Encoding):
    """What must fit in half a word: a float up to `bound`, times a weight up to `max_weight`."""

    BITS = LANE_BITS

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

    @override
    def scale_bits(self, max_clients: int) -> int:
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

    @override
    def scaling(self, weight: int, max_clients: int, factor: float = 1.0) -> ops.Scaling:
        scaling = super().scaling(weight, max_clients, factor)
        if scaling.weight > self.max_weight:
            raise EncodingError(
                f"the weight {scaling.weight:,} is above the job's max_weight of "
                f"{self.max_weight:,}; lower it, or make a job with a larger max_weight"
            )
        largest = math.ldexp(self._largest(scaling.weight), scaling.fraction_bits + LANE_BITS)
        return scaling._replace(lane_limit=math.floor(largest), seed=secrets.randbits(32))

    @override
    def check_precision(self, max_clients: int, clients: int, weight: int) -> None:
        error = math.sqrt(clients) * 2.0 ** -self.scale_bits(max_clients) / weight
        if error > self.bound / _FEWEST_STEPS:
            raise ProtocolError(
                f"the clients' weights add up to only {weight:,}, so the mean "
                f"would be off by about {error:.2g}; pass weights nearer the job's max_weight of "
                f"{self.max_weight:,}, or make a job with a lower one"
            )

    @override
    def describe_misfit(self, value: float, weight: int, max_clients: int) -> str:
        if not isinstance(value, float):
            return super().describe_misfit(value, weight, max_clients)
        return (
            f"beyond the job's bound of ±{self.bound:g}; send smaller values, as by giving each "
            "round its model=, or make a job with a larger bound. If these are no trained models, "
            'make it with updates="changes"'
        )

    @override
    def write(self, writer: wire.Writer) -> None:
        super().write(writer)
        writer.raw(_BOUND_FIELD.pack(self.bound))
        writer.integer(self.max_weight)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        (bound,) = _BOUND_FIELD.unpack(reader.raw(_BOUND_FIELD.size))
        return cls(bound, reader.integer())

    def _largest(self, weight: int) -> float:
        return self.bound * _SLACK * weight

    def __repr__(self) -> str:
        return f"Encoding.compact(bound={self.bound}, max_weight={self.max_weight})"

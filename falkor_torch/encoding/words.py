"""The default encoding, which gives each number a word."""

from dataclasses import dataclass
from typing import Self

from typing_extensions import override

from falkor_torch import wire
from falkor_torch.encoding.fixed_point import SUM_BITS, Encoding
from falkor_torch.errors import checked_integer


@dataclass(frozen=True, repr=False)
class WordEncoding(Encoding):
    """What `Encoding(fraction_bits=)` makes."""

    BITS = 64

    fraction_bits: int = 24

    def __post_init__(self) -> None:
        bits = checked_integer("fraction_bits", self.fraction_bits, 0, SUM_BITS - 2)
        object.__setattr__(self, "fraction_bits", bits)

    @override
    def scale_bits(self, max_clients: int) -> int:
        return self.fraction_bits

    @override
    def write(self, writer: wire.Writer) -> None:
        super().write(writer)
        writer.integer(self.fraction_bits)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        return cls(reader.integer())

    def __repr__(self) -> str:
        return f"Encoding(fraction_bits={self.fraction_bits})"

"""What the two encodings have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from falkor_torch import ops, wire
from falkor_torch.errors import EncodingError, checked_integer

if TYPE_CHECKING:
    from falkor_torch.encoding.compact import CompactEncoding

SUM_BITS = 62


class Encoding:
    """Fixed point: a float x of weight w is sent as round(w * x * 2^fraction_bits).

    The mean is then off by at most 2^-(fraction_bits + 1), before it is rounded to its dtype.
    Integers are sent exactly. Nothing is clipped: `max_clients * w * |x|` must stay below
    2^(62 - fraction_bits), or the client raises.

    As with `pathlib.Path`, calling this class gives a subclass: a `WordEncoding`.
    """

    BITS: ClassVar[int]  # that a float takes

    def __new__(cls, *arguments: object, **options: object) -> Encoding:  # noqa: D102
        from falkor_torch.encoding.words import WordEncoding

        return object.__new__(WordEncoding if cls is Encoding else cls)

    if TYPE_CHECKING:

        def __init__(self, fraction_bits: int = 24) -> None: ...

    @staticmethod
    def compact(*, bound: float, max_weight: int) -> CompactEncoding:
        """Send 32 bits for each float, so that an upload is the size of a float32 model.

        Floats are rounded up or down at random, without bias, in steps of at most about
        `max_clients * max_weight * bound / 2^30` divided by the client's weight. So keep all three
        close to the truth. Integers are still sent exactly, and nothing is clipped.

        Args:
            bound: The largest magnitude of any float in an update. A client raises beyond it.
            max_weight: The largest weight of one client.
        """
        from falkor_torch.encoding.compact import CompactEncoding

        return CompactEncoding(bound, max_weight)

    def scale_bits(self, max_clients: int) -> int:
        """Return the f for which a job's floats are scaled by 2^f, or refuse a useless scale."""
        raise NotImplementedError

    def scaling(self, weight: int, max_clients: int, factor: float = 1.0) -> ops.Scaling:
        """Return how one upload is encoded, or refuse its weight."""
        limit = (2**SUM_BITS - 1) // max_clients
        weight = checked_integer("weight", weight, 0, limit, EncodingError)
        return ops.Scaling(weight, self.scale_bits(max_clients), limit, factor=factor)

    def check_precision(self, max_clients: int, clients: int, weight: int) -> None:
        """Refuse a mean of floats that is mostly rounding."""

    def describe_misfit(self, value: float, weight: int, max_clients: int) -> str:
        """Say why a finite value does not fit, and what to do."""
        is_float = isinstance(value, float)
        bits = SUM_BITS - self.scale_bits(max_clients) * is_float
        cure = " or Encoding(fraction_bits=)" if is_float else " or the value"
        return (
            f"but with weight {weight:,} and max_clients {max_clients:,} a value must stay within "
            f"±{2**bits / max_clients / max(weight, 1):.6g}, or the sum could overflow; lower the "
            f"weights, the job's max_clients{cure}"
        )

    def write(self, writer: wire.Writer) -> None:
        """Write this as a field of a message. A subclass adds its own terms."""
        writer.integer(self.BITS)

    @classmethod
    def read(cls, reader: wire.Reader) -> Encoding:
        """Read what `write` wrote."""
        bits = reader.integer()
        for kind in cls.__subclasses__():
            if bits == kind.BITS:
                return kind.read(reader)
        raise EncodingError(f"no encoding has {bits} bits a value")

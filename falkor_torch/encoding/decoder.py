"""A sum whose masks cancel as a mean, a section at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from falkor_torch import ops
from falkor_torch.encoding.codec import Codec, Piece, read_pieces
from falkor_torch.encoding.encoder import Starts
from falkor_torch.encoding.sections import Section, Trailer
from falkor_torch.errors import IntegrityError, ProtocolError

_UNKNOWN = -1


class Decoder:
    """Takes the sections in order, each as parts to add up. Only the last proves the others right.

    With the `starts` that the vectors were masked with, it gives the mean of the tensors again.

    Attributes:
        weight: The sum of the weights, which must be known before the first section.
        checksums: Of the sections so far. A new decoder that is given them can go on from there.
    """

    def __init__(self, codec: Codec, clients: int, starts: Starts = ()) -> None:
        self.codec = codec
        self.clients = clients
        self.weight = _UNKNOWN
        self.checksums = ops.Checksums()
        self._starts = starts

    def mean(
        self, sections: Sequence[Section], parts_of: Callable[[Section], Sequence[Tensor]]
    ) -> dict[str, Tensor]:
        """Decode all sections into tensors on the CPU."""
        mean = self.codec.layout.empty()
        if len(sections) > 1:
            self.count(parts_of(self.codec.counts))
        tensors = list(mean.values())
        for section in sections:
            pieces = self.codec.pieces(section)
            self._decode(section, parts_of(section), pieces, read_pieces(pieces, tensors))
        return mean

    def count(self, parts: Sequence[Tensor]) -> None:
        """Learn the weight from the codec's `counts`. One section has it all by itself."""
        self._settle_weight(*torch.stack([part.cpu() for part in parts]).sum(0).tolist())

    def decode(self, section: Section, parts: Sequence[Tensor]) -> list[tuple[Piece, Tensor]]:
        """Return the mean's numbers in the next section, on the CPU."""
        pieces, entries = self.codec.pieces(section), self.codec.layout.entries
        means = [
            torch.empty(stop - start, dtype=entries[entry].dtype.to_real(), device="cpu")
            for entry, start, stop, _ in pieces
        ]
        self._decode(section, parts, pieces, means)
        return list(zip(pieces, means, strict=True))

    def _decode(
        self, section: Section, parts: Sequence[Tensor], pieces: list[Piece], means: list[Tensor]
    ) -> None:
        codec = self.codec
        if parts[0].is_cuda:  # so that one vector crosses the bus
            parts = [sum((part.to(parts[0].device) for part in parts[1:]), parts[0])]
        parts = [part if part.is_cpu else part.cpu() for part in parts]
        trailer = Trailer.of_sum(parts) if section.stop == codec.whole.stop else None
        if trailer is not None:
            self._settle_weight(trailer.weight, trailer.clients)
        assert self.weight != _UNKNOWN, "count() comes first"
        found = ops.open_mean(
            parts,
            means,
            [start.cpu() for start in read_pieces(pieces, self._starts)],
            section.start,
            fraction_bits=codec.fraction_bits,
            compact=codec.floats_in_a_word > 1,
            weight=self.weight,
            clients=self.clients,
        )
        self.checksums = self.checksums.plus(found)
        if trailer is not None:
            self._check(trailer)

    def _settle_weight(self, weight: int, clients: int) -> None:
        if clients != self.clients or weight < 0 or self.weight not in {_UNKNOWN, weight}:
            raise failed_check()
        self.weight = weight

    def _check(self, trailer: Trailer) -> None:
        codec, weight = self.codec, trailer.weight
        if not trailer.holds_for(codec.payload.stop, self.checksums, self.clients):
            raise failed_check()
        if weight == 0:
            raise ProtocolError(
                "every client gave a weight of 0, so there is no mean; run a new round in which "
                "at least one has a positive weight"
            )
        if codec.has_floats:
            codec.encoding.check_precision(codec.max_clients, self.clients, weight)


def failed_check() -> IntegrityError:
    """Return the error for a sum whose trailer is wrong."""
    return IntegrityError(
        "the unmasked sum failed its check: an upload, the sum or a share was damaged, or "
        "a mask was made with another key. Run a new round."
    )

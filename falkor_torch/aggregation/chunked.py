"""An upload that is made a chunk at a time, as often as a link needs it.

Two plaintexts under one stream give away their difference. The update stays in its owner's hands
meanwhile, so each chunk must be the one that first left, or it does not leave.
"""

import threading

from torch import Tensor

from falkor_torch import ops, wire
from falkor_torch.aggregation.privacy import sum_of_squares
from falkor_torch.aggregation.round import Round
from falkor_torch.crypto.sightings import Sightings
from falkor_torch.encoding.encoder import Encoder, Reading
from falkor_torch.errors import EncodingError, checked_integer
from falkor_torch.tensors import real_view


class UpdateChangedError(EncodingError):
    """The tensors have changed since `begin`, so this upload cannot go on."""

    def __init__(self) -> None:
        super().__init__(
            "the update changed while it was being sent; leave its tensors alone until then, or "
            "hand in a copy"
        )


class ChunkedUpload:
    """From `Client.begin`, which has checked the whole update. Threads may share it.

    Attributes:
        round: The id of its round.
        client: Its client's id.
        nonce: As an `Upload` has it.
        sections: The words that each chunk has. One that abstains has none.
    """

    def __init__(self, round_: Round, client: bytes, nonce: bytes, encoder: Encoder | None) -> None:
        self.round, self.client, self.nonce = round_.id, client, nonce
        self.sections = () if encoder is None else round_.job.sections
        self._privacy = round_.job.privacy
        self._encoder = encoder
        self._sent = Sightings()
        self._masked_checksums: dict[int, ops.Checksums] = {}
        self._squares = 0.0
        self._lock = threading.Lock()
        self._only_chunk: Tensor | None = None
        if encoder is not None and len(self.sections) == 1:  # making it checks it
            self._only_chunk = encoder.whole().cpu()
        elif encoder is not None:
            self._checksums = [encoder.check(section) for section in self.sections]

    @property
    def abstains(self) -> bool:
        """Whether its client had a weight of 0."""
        return not self.sections

    def chunk(self, index: int) -> Tensor:
        """Return the masked words of one of the `sections`, on the CPU.

        Raises:
            EncodingError: The update has changed. Begin again, which draws new masks.
        """
        index = checked_integer("the chunk's index", index, 0, len(self.sections) - 1)
        with self._lock:
            words = self._make(index) if self._only_chunk is None else self._only_chunk.clone()
            if index not in self._masked_checksums:
                self._masked_checksums[index] = ops.fold(words, position=self.sections[index].start)
        return words

    def checksums(self) -> ops.Checksums:
        """Return those of all the masked words, by which a receiver can tell that it has them."""
        for index in range(len(self.sections)):
            if index not in self._masked_checksums:
                self.chunk(index)
        return ops.Checksums().plus(*self._masked_checksums.values())

    def _make(self, index: int) -> Tensor:
        encoder, squares = self._encoder, self._squares
        assert encoder is not None
        reading = encoder.read(self.sections[index])
        if self._privacy is not None and index not in self._masked_checksums:
            reading = _frozen(reading)
            squares += sum_of_squares(reading.numbers, reading.starts)
            if not self._privacy.covers(squares, encoder.scaling.factor):
                raise UpdateChangedError
        try:
            words, checksums = encoder.mask(reading)
        except EncodingError:
            raise UpdateChangedError from None
        if index == len(self.sections) - 1:
            encoder.trailer(self._checksums).add_to(words)
        words = words.cpu()
        if checksums != self._checksums[index] or not self._sent.agrees(
            index, wire.bytes_of(words)
        ):
            raise UpdateChangedError
        self._squares = squares
        return words

    def __repr__(self) -> str:
        return f"ChunkedUpload({self.round}, client {self.client.hex()})"


def _frozen(reading: Reading) -> Reading:
    """What is measured must be what is sent. Both sides become real, so that they cut alike."""
    return reading._replace(
        numbers=[real_view(each.detach().resolve_conj()).clone() for each in reading.numbers],
        starts=[real_view(each) for each in reading.starts],
    )

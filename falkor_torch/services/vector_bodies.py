"""An upload or a masked sum on its way: its words, their checksums, and for a sum its cohort."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from torch import Tensor

from falkor_torch import ops, wire
from falkor_torch.encoding import Section
from falkor_torch.ops.payload import CHECKSUMS_BYTES


class VectorBody:
    """Makes its bytes on demand, a section at a time."""

    def __init__(
        self,
        sections: Sequence[Section],
        chunk: Callable[[int], Tensor],
        checksums: Callable[[], ops.Checksums],
        tail: bytes = b"",
    ) -> None:
        self._sections = sections
        self._chunk = chunk
        self._checksums = checksums
        self._tail = tail
        self._end_of_words = sections[-1].stop * wire.WORD_BYTES
        self.size = tail_offset(sections[-1].stop) + len(tail)

    def read(self, offset: int) -> wire.Buffer:
        """Return the bytes from an offset to the end of its section, or of the body."""
        if offset >= self._end_of_words:
            return (self._checksums().to_bytes() + self._tail)[offset - self._end_of_words :]
        word = offset // wire.WORD_BYTES
        index = bisect_right(self._sections, word, key=lambda section: section.stop)
        first_byte = self._sections[index].start * wire.WORD_BYTES
        return wire.bytes_of(self._chunk(index))[offset - first_byte :]


def tail_offset(words: int) -> int:
    """Return where the checksums of so many words end, which is the size of an upload."""
    return words * wire.WORD_BYTES + CHECKSUMS_BYTES

"""The ranges in which a vector moves, and the trailer that ends it.

A vector is its payload, which stands for the tensors, and then the trailer.
"""

import functools
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

from falkor_torch import ops

SECTION_WORDS = 2**20  # even, as a mask starts at a block of two words
COUNT_WORDS = 2  # the weight, and 1 from each client
CHECKSUM_WORDS = 2  # of all that comes before them
TRAILER_WORDS = COUNT_WORDS + CHECKSUM_WORDS


class Section(NamedTuple):
    """The words from `start` up to `stop`."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        """How many words it has."""
        return self.stop - self.start

    def of(self, words: Tensor, position: int = 0) -> Tensor:
        """Return its view of some words that start at `position`."""
        return words[self.start - position : self.stop - position]

    def within(self, other: "Section") -> "Section":
        """Return what both have, which may be nothing."""
        start = max(self.start, other.start)
        return Section(start, max(start, min(self.stop, other.stop)))


def sections_of(payload_words: int) -> tuple[Section, ...]:
    """Cut a vector up. The last section has the whole trailer."""
    starts = range(0, max(payload_words, 1), SECTION_WORDS)
    return tuple(map(Section, starts, [*starts[1:], payload_words + TRAILER_WORDS]))


def sections_touching(sections: Sequence[Section], words: Section) -> Sequence[Section]:
    """Return those of a vector's sections that have any of some words."""
    first = bisect_right(sections, words.start, key=lambda each: each.stop)
    return sections[first : bisect_left(sections, words.stop, key=lambda each: each.start)]


class Trailer(NamedTuple):
    """The last words of an unmasked vector, or what is to be added to them."""

    weight: int
    clients: int
    checksums: ops.Checksums

    @classmethod
    def after(cls, payload_words: int, payload: ops.Checksums, weight: int, clients: int) -> Self:
        """Return the trailer for a payload with these checksums."""
        weighted = (payload_words + 1) * weight + (payload_words + 2) * clients
        return cls(weight, clients, payload.plus((weight + clients, weighted)))

    @classmethod
    def of_sum(cls, parts: Sequence[Tensor]) -> Self:
        """Add up the trailers that some vectors on the CPU end in."""
        ends = [part.numpy()[-TRAILER_WORDS:] for part in parts]
        weight, clients, *checksums = functools.reduce(operator.add, ends).tolist()
        return cls(weight, clients, ops.Checksums(*checksums))

    def holds_for(self, payload_words: int, payload: ops.Checksums, clients: int) -> bool:
        """Tell whether this is the trailer of a sum of so many clients, with such a payload."""
        return self == self.after(payload_words, payload, self.weight, clients)

    def words(self) -> list[int]:
        """Return them in their order."""
        return [self.weight, self.clients, *self.checksums]

    def add_to(self, words: Tensor) -> None:
        """Add this to the end of a vector."""
        if words.is_cpu:  # where numpy takes a third of the time
            words.numpy()[-TRAILER_WORDS:] += self.words()
        else:
            words[-TRAILER_WORDS:].add_(words.new_tensor(self.words()))


def add_to_payload(vector: Tensor, words: Tensor) -> None:
    """Add words to the start of a whole vector, masked or not, and keep its checksums true."""
    Trailer(0, 0, ops.fold(words, vector[: len(words)])).add_to(vector)

"""Where each tensor of a layout lies among the words of a vector."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from falkor_torch.encoding.fixed_point import Encoding
from falkor_torch.encoding.layout import Layout
from falkor_torch.encoding.sections import COUNT_WORDS, TRAILER_WORDS, Section, sections_of
from falkor_torch.tensors import Source, numbers_of

_WORD_BITS = 64
_NOTHING = torch.empty(0, device="cpu")


class Piece(NamedTuple):
    """The numbers from `start` up to `stop` of the layout's entry at `entry`."""

    entry: int
    start: int
    stop: int
    is_whole: bool


class Codec:
    """A layout under an encoding, for sums of up to `max_clients`.

    Attributes:
        whole: All words of a vector.
        payload: Those that stand for tensors.
        counts: The trailer's weight and count, without which no word can be decoded.
    """

    def __init__(self, layout: Layout, encoding: Encoding, max_clients: int) -> None:
        self.layout = layout
        self.encoding = encoding
        self.max_clients = max_clients
        self.fraction_bits = encoding.scale_bits(max_clients)
        self.floats_in_a_word = _WORD_BITS // encoding.BITS
        self._numbers = [entry.numbers for entry in layout.entries]
        self._in_a_word = [self.floats_in_a_word if e.has_fractions else 1 for e in layout.entries]
        self.has_floats = any(entry.has_fractions for entry in layout.entries)
        lengths = (-(-n // each) for n, each in zip(self._numbers, self._in_a_word, strict=True))
        self._positions = list(itertools.accumulate(lengths, initial=0))
        self.payload = Section(0, self._positions[-1])
        self.counts = Section(self.payload.stop, self.payload.stop + COUNT_WORDS)
        self.whole = Section(0, self.payload.stop + TRAILER_WORDS)

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        """The ranges in which a vector moves. A small one has just one."""
        return sections_of(self.payload.stop)

    def pieces(self, section: Section) -> list[Piece]:
        """Return the numbers that a section stands for."""
        return self._all_pieces if section == self.whole else self._pieces(section)

    @cached_property
    def _all_pieces(self) -> list[Piece]:
        return self._pieces(self.whole)

    def _pieces(self, section: Section) -> list[Piece]:
        first = bisect_right(self._positions, section.start) - 1
        end = min(bisect_left(self._positions, section.stop), len(self._numbers))
        pieces = []
        for entry in range(first, end):
            numbers, in_a_word = self._numbers[entry], self._in_a_word[entry]
            start = max(section.start - self._positions[entry], 0) * in_a_word
            stop = min((section.stop - self._positions[entry]) * in_a_word, numbers)
            if numbers:
                pieces.append(Piece(entry, start, stop, stop - start == numbers))
        return pieces


def read_pieces(pieces: Sequence[Piece], tensors: Sequence[Source | None]) -> list[Tensor]:
    """Return each piece's numbers from a layout's tensors, or nothing if there are none."""
    if not tensors:
        return []
    return [  # the kernels take any strides
        tensor
        if isinstance(tensor := tensors[entry], Tensor) and is_whole
        else _read(tensor, start, stop)
        for entry, start, stop, is_whole in pieces
    ]


def _read(tensor: Source | None, start: int, stop: int) -> Tensor:
    return _NOTHING if tensor is None else numbers_of(tensor, start, stop)

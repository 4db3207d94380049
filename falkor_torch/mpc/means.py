"""Division of a whole model by its secret total weight, a block at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from falkor_torch.errors import ProtocolError
from falkor_torch.mpc.arithmetic import lift, mask, multiply, truncate
from falkor_torch.mpc.comparison import reveal_all_negative
from falkor_torch.mpc.division import divide
from falkor_torch.mpc.session import Session
from falkor_torch.mpc.shared import Masked, Shared, constant
from falkor_torch.parties import Program

BLOCK = 2**16  # values. It bounds memory, and is part of the format of a stored state.
_SCALE = 63  # the most at which 1 / weight can multiply any sum


@dataclass(frozen=True)
class Reciprocal:
    """1 / weight as a rounded part and the rest, so that large weights lose no precision."""

    rounded: Masked
    rest: Masked

    @classmethod
    def of(cls, session: Session, weight_word: Tensor) -> "Program[Reciprocal]":
        """Invert the total weight. The servers learn only that it is not 0."""
        weight = yield from lift(session, weight_word, 0)
        if not (yield from reveal_all_negative(session, [-weight])):
            raise ProtocolError(
                "every client gave a weight of 0, so there is no mean; run a new round in which "
                "at least one has a positive weight"
            )
        one = constant(1, 0, session.leads)
        exact = yield from divide(session, one, weight, lowest=1, bound=1.01)
        rounded = yield from truncate(session, exact, _SCALE)
        return cls(*(yield from mask(session, rounded, (exact - rounded).within(2.0**-_SCALE))))

    def mean(self, session: Session, words: Tensor, scale: int) -> Program[Shared]:
        """Divide shares mod 2^64 of sums."""
        (sums,) = yield from mask(session, (yield from lift(session, words, scale)))
        most = yield from multiply(session, sums, self.rounded)
        rest = yield from multiply(session, sums, self.rest)
        return most + (yield from truncate(session, rest, most.scale))


def blocks(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    """Cut vectors, taken end to end, into blocks of nearly equal length."""
    parts = list(parts)
    total = sum(map(len, parts))
    length = math.ceil(total / max(math.ceil(total / BLOCK), 1))
    pieces, room = [], length
    for part in parts:
        while len(part):
            pieces.append(part[:room])
            part, room = part[room:], room - len(pieces[-1])
            if room == 0:
                yield torch.cat(pieces)
                pieces, room = [], length
    if pieces:
        yield torch.cat(pieces)

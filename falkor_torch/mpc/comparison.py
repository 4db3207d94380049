"""Signs, and what follows from them, as programs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from falkor_torch.mpc.arithmetic import check_room, mask, truncate
from falkor_torch.mpc.session import Session, ShareKind
from falkor_torch.mpc.shared import Masked, Shared, constant
from falkor_torch.ops import wide
from falkor_torch.parties import Program

_MOST_AT_ONCE = 2**19  # elements, which keeps messages small


@dataclass(frozen=True, eq=False)
class Bit(Shared):
    """A shared 0 or 1, as a public `flip` xor a shared `coin` that the dealer knows.

    That is flip + sign * coin, where the sign is 1 - 2 * flip.
    """

    flip: Tensor = field(repr=False)
    sign: Tensor = field(repr=False)
    coin: Tensor = field(repr=False)


def is_negative(session: Session, x: Shared) -> Program[Bit]:
    """Return 1 where x < 0. With a bound of 2^126 or more, that is the top bit in the ring."""
    (masked,) = yield from mask(session, x)
    return (yield from is_below(session, masked, 0, top=min(x.bits, wide.BITS - 1)))


def is_below(session: Session, x: Masked, limit: int, *, top: int, low: int = 0) -> Program[Bit]:
    """Compare the integers with a public one from which they differ by less than 2^top.

    Bits below `low` are ignored, so an integer within 2^low below the limit may give 0.
    """
    opened = wide.sum_terms([(1, x.opened), (-limit,)], x.shape)
    public, secret = yield from _planes(session, opened, x.mask, low, top + 1)
    sign = secret[-1] ^ (yield from _borrow(session, public[:-1], secret[:-1]))
    return (yield from _as_number(session, sign ^ public[-1] if session.leads else sign, x.shape))


def times_bit(session: Session, value: Shared, bit: Bit) -> Program[Shared]:
    """Multiply by a bit of the same shape, which needs no opening of its own."""
    (x,) = yield from mask(session, value)
    masks = yield from session.deal(
        x.shape, lambda: wide.sum_terms([(1, x.mask, bit.coin)], x.shape)
    )
    if session.deals:
        return x.within(x.bound)  # with no mask, as the servers' product has none
    # The mask times the bit is flip * mask + sign * mask * coin.
    terms = (1, x.opened, bit.words), (-1, bit.flip, x.mask), (-1, bit.sign, masks)
    return session.shared(wide.sum_terms(terms, x.shape), x.scale, x.bound)


def round_exactly(session: Session, value: Shared, scale: int) -> Program[Shared]:
    """Round to the nearest at a lower scale. Unlike a truncation, it depends on no mask."""
    check_room(value)
    (x,) = yield from mask(session, value + 2.0 ** -(scale + 1))
    rounded = yield from truncate(session, x, scale)
    public, secret = yield from _planes(session, x.opened, x.mask, 0, x.scale - scale)
    excess = yield from _as_number(session, (yield from _borrow(session, public, secret)), x.shape)
    return rounded - excess.doubled(-scale)


def inside(x: Shared, limit: Shared | float) -> list[Shared]:
    """Return values that are all negative just if |x| < limit, even where x has wrapped."""
    return [x - limit, -x - limit]


def reveal_all_negative(session: Session, values: Sequence[Shared]) -> Program[bool]:
    """Show the servers whether every element has its top bit set, and nothing else.

    The dealer gets True.
    """
    others = constant(0, 0, session.leads)
    for block in torch.cat([value.words.view(-1, 2) for value in values]).split(_MOST_AT_ONCE):
        negative = yield from is_negative(session, session.shared(block, 0, 2.0**wide.BITS))
        others += (1 - negative).sum()
    (any_others,) = yield from session.open((yield from is_negative(session, -others)))
    return not any_others.any()


def _planes(
    session: Session, opened: Tensor, r: Tensor, first: int, end: int
) -> Program[tuple[Tensor, Tensor]]:
    """Return bits of what was opened, and shares of the same bits of its mask."""
    shape = (end - first, -(-r[..., 0].numel() // 64))
    secret = yield from session.deal(shape, lambda: wide.planes(r, first, end), ShareKind.BITS)
    return secret if session.deals else wide.planes(opened, first, end), secret


def _borrow(session: Session, public: Tensor, secret: Tensor) -> Program[Tensor]:
    """Return shares of [public < secret], from planes that start at the lowest bit."""
    less = secret & ~public
    equal = secret ^ ~public if session.leads else secret
    runs = torch.stack([less, equal])
    while (count := runs.shape[1]) > 1:
        lower, upper = runs[:, 0 : count - 1 : 2], runs[:, 1::2]
        merged = yield from _and(session, upper[1:], lower)
        merged[0] ^= upper[0]
        runs = torch.cat([merged, runs[:, -1:]], 1) if count % 2 else merged
    return runs[0, 0]


def _and(session: Session, one: Tensor, each: Tensor) -> Program[Tensor]:
    """And one row of shared bits with each of several."""
    rows = torch.cat([one, each])
    masks = session.random(rows.shape, ShareKind.BITS)
    opened = yield from session.open_bits(rows.bitwise_xor_(masks))
    both = yield from session.deal(each.shape, lambda: masks[:1] & masks[1:], ShareKind.BITS)
    return both ^ (opened[:1] & each) ^ (masks[:1] & opened[1:])


def _as_number(session: Session, plane: Tensor, shape: wide.Shape) -> Program[Bit]:
    coins = session.random(plane.shape, ShareKind.BITS)
    flip = wide.from_plane((yield from session.open_bits(plane ^ coins)), shape)
    coin = yield from session.deal(shape, lambda: wide.from_plane(coins, shape))
    sign = flip if session.deals else wide.sum_terms([(1,), (-2, flip)], shape)
    terms: tuple[wide.Term, ...] = ((1, sign, coin), *[(1, flip)] * session.leads)
    return Bit(terms, shape, 0, 1, session.leads, flip, sign, coin)

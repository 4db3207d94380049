"""Products, truncation and the lift, as programs."""

import math

from torch import Tensor
from torch.nn.functional import pad

from falkor_torch.errors import ArgumentError
from falkor_torch.mpc.session import Session
from falkor_torch.mpc.shared import MAX_BITS, Masked, Shared
from falkor_torch.ops import wide
from falkor_torch.parties import Program

_WORD_BITS = 64
_LARGEST_SUM = math.nextafter(2.0**62, 0)


def mask(session: Session, *values: Shared) -> Program[list[Masked]]:
    """Open x + r for each value that is not masked yet, in one round."""
    fresh = [x for x in dict.fromkeys(values) if not isinstance(x, Masked)]
    masks = [session.random(x.shape) for x in fresh]
    sums = [x + session.shared(r, x.scale, 0) for x, r in zip(fresh, masks, strict=True)]
    masked: dict[Shared, Masked] = {}
    for x, r, c in zip(fresh, masks, (yield from session.open(*sums)), strict=True):
        terms = ((1, c), (-1, r)) if session.leads else ((-1, r),)
        masked[x] = Masked(terms, x.shape, x.scale, x.bound, x.leads, c, r)
    return [x if isinstance(x, Masked) else masked[x] for x in values]


def multiply(session: Session, left: Shared, right: Shared) -> Program[Shared]:
    """Multiply element by element, exactly: the scales add up. Either may be a scalar."""
    x, y = yield from mask(session, left, right)
    shape = max(x.shape, y.shape, key=len)
    masks = yield from session.deal(shape, lambda: wide.sum_terms([(1, x.mask, y.mask)], shape))
    terms: list[wide.Term] = [(1, masks), (-2 if x is y else -1, x.opened, y.mask)]
    if x is not y:
        terms.append((-1, x.mask, y.opened))
    if session.leads:
        terms.append((1, x.opened, y.opened))
    return Shared(tuple(terms), shape, x.scale + y.scale, x.bound * y.bound, x.leads)


def matmul(session: Session, left: Shared, right: Shared) -> Program[Shared]:
    """Multiply two matrices, exactly."""
    x, y = yield from mask(session, left, right)
    (rows, inner), (_, columns) = x.shape, y.shape
    masks = yield from session.deal((rows, columns), lambda: wide.matmul(x.mask, y.mask))
    terms: list[wide.Term] = [(1, masks)]
    if not session.deals:
        terms += (1, wide.matmul(x.opened, y.words)), (-1, wide.matmul(x.mask, y.opened))
    bound = inner * x.bound * y.bound
    return Shared(tuple(terms), (rows, columns), x.scale + y.scale, bound, x.leads)


def truncate(session: Session, value: Shared, scale: int) -> Program[Shared]:
    """Round down or up to a scale, without bias. It never fails, and leaves exact values alone."""
    if scale >= value.scale:
        return value.at_scale(scale)
    check_room(value)
    (x,) = yield from mask(session, value)
    dropped = x.scale - scale

    # What was opened is also r + (x - 2^126) for the r below, and the last term is in (-2^127, 0).
    # So that sum wrapped just if it has its top bit and r has not.
    r = wide.sum_terms([(1, x.mask), (1 << MAX_BITS,)], x.shape) if session.deals else x.mask
    wrap = 1 << (wide.BITS - dropped)
    r_high = yield from session.deal(x.shape, lambda: wide.shift_right(r, dropped))
    may_wrap = yield from session.deal(
        x.shape, lambda: wide.sum_terms([(wrap,), (-wrap, _top_bit(r))], x.shape)
    )
    terms: list[wide.Term] = [(-1, r_high), (-1, may_wrap, _top_bit(x.opened))]
    if session.leads:
        terms += (1, wide.shift_right(x.opened, dropped)), (wrap // 4,)
    return Shared(tuple(terms), x.shape, scale, x.bound + 2.0**-scale, x.leads)


def lift(session: Session, words: Tensor, scale: int) -> Program[Shared]:
    """Turn shares mod 2^64, of integers below 2^62 in size, into shares mod 2^128."""
    # As high words they are shares of x * 2^64, and dropping zeros is exact.
    high = pad(words.unsqueeze(-1), (1, 0))
    bound = math.ldexp(_LARGEST_SUM, -scale)
    return (yield from truncate(session, session.shared(high, scale + _WORD_BITS, bound), scale))


def check_room(x: Shared) -> None:
    """Refuse a value that may have wrapped."""
    if x.bits > MAX_BITS:
        raise ArgumentError(
            f"a shared value of up to {x.bound:.3g} at scale {x.scale} needs {x.bits} bits, "
            f"and {MAX_BITS} is the most; truncate its factors first"
        )


def _top_bit(x: Tensor) -> Tensor:
    return wide.shift_right(x, wide.BITS - 1)

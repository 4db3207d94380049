"""Division by a secret, or by its square root, as programs.

Both bring the divisor near 1 with a secret power of two, take a quadratic guess, and do three
Newton steps. Each step's scales are as high as its largest product allows.
"""

import math

from falkor_torch.mpc.arithmetic import mask, multiply, truncate
from falkor_torch.mpc.comparison import is_below, times_bit
from falkor_torch.mpc.session import Session
from falkor_torch.mpc.shared import MAX_BITS, Masked, Shared, bits_of
from falkor_torch.parties import Program

_COMPARED_BELOW_LIMIT = 4  # bits; ignoring the rest widens a normalised range by 1/16

# Least relative error, by rising power: 1.3% from 1/u on [15/32, 1], 2.7% from 1/√u on [15/64, 1].
_RECIPROCAL_GUESS = (4.3814035, -6.1679007, 2.7996145)
_INVERSE_ROOT_GUESS = (2.7159638, -3.4224469, 1.7338459)
_GUESS_SCALE = 10
_LEAST_FACTOR_SCALE, _MOST_FACTOR_SCALE = 48, 56


def divide(
    session: Session, numerator: Shared, x: Shared, *, lowest: float, bound: float
) -> Program[Shared]:
    """Return numerator / x to 48 bits, given that x >= lowest and a bound on the result."""
    u, numerator = yield from normalize(session, x, numerator, lowest=lowest, bound=bound)
    (u,) = yield from mask(session, (yield from truncate(session, u, 56)))
    y = yield from _guess(session, u, _RECIPROCAL_GUESS)
    for _ in range(3):
        (y,) = yield from mask(session, (yield from truncate(session, y.within(2.2), 30)))
        square = yield from multiply(session, y, y)
        y = y * 2 - (yield from multiply(session, u, square))
    return (yield from _scale_by(session, numerator, y.within(2.2), bound))


def divide_by_root(
    session: Session, numerator: Shared, x: Shared, *, lowest: float, bound: float
) -> Program[Shared]:
    """Return numerator / √x to 37 bits, given that x >= lowest and a bound on the result."""
    u, numerator = yield from normalize(session, x, numerator, lowest=lowest, bound=bound, root=2)
    (u,) = yield from mask(session, (yield from truncate(session, u, 44)))
    y = yield from _guess(session, u, _INVERSE_ROOT_GUESS)
    for _ in range(3):
        (y,) = yield from mask(session, (yield from truncate(session, y.within(2.2), 26)))
        square, product = (yield from multiply(session, y, y)), (yield from multiply(session, u, y))
        y = (y * 3 - (yield from multiply(session, product, square))).doubled(-1)
    return (yield from _scale_by(session, numerator, y.within(2.2), bound))


def normalize(
    session: Session, x: Shared, other: Shared, *, lowest: float, bound: float, root: int = 1
) -> Program[tuple[Shared, Shared]]:
    """Return x * p^root and other * p exactly, for a secret power of two p. Their shapes are equal.

    The first is in [15/16 * 2^-root, 1) if x >= lowest. `bound` is a bound on the second.
    """
    exponent = -(-bits_of(x.bound) // root) * root
    top = x.scale + exponent
    span = exponent - math.floor(math.log2(lowest))
    while span > root:
        span = -(-span // (2 * root)) * root
        masked, other = yield from mask(session, x, other)
        low = max(top - span - _COMPARED_BELOW_LIMIT, 0)
        small = yield from is_below(session, masked, 1 << (top - span), top=top, low=low)
        x = masked + (yield from times_bit(session, masked, small)) * (2**span - 1)
        other += (yield from times_bit(session, other, small)) * (2 ** (span // root) - 1)
    return x.doubled(-exponent).within(1), other.doubled(-exponent // root).within(bound)


def _guess(session: Session, u: Masked, coefficients: tuple[float, ...]) -> Program[Shared]:
    constant, linear, quadratic = (round(math.ldexp(c, _GUESS_SCALE)) for c in coefficients)
    square = yield from multiply(session, u, u)
    return (square * quadratic + u * linear + constant).doubled(-_GUESS_SCALE)


def _scale_by(session: Session, x: Shared, factor: Shared, bound: float) -> Program[Shared]:
    """Multiply, with as little dropped from each as leaves room for the product."""
    room = MAX_BITS - 1 - bits_of(bound)
    scale = max(_LEAST_FACTOR_SCALE, min(_MOST_FACTOR_SCALE, room - x.scale))
    x = yield from truncate(session, x, min(x.scale, room - scale))
    product = yield from multiply(session, x, (yield from truncate(session, factor, scale)))
    return product.within(bound)

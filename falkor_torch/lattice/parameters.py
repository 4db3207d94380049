"""Rings that keep 128 bits of security, by the 2024 guidelines for homomorphic encryption."""

import math
from collections.abc import Callable

from falkor_torch.errors import ArgumentError
from falkor_torch.lattice.primes import MOST_BITS, primes_below
from falkor_torch.lattice.ring import Ring
from falkor_torch.lattice.samplers import gaussian_bound

DEVIATION = 3.2  # of the errors that the guidelines assume
ERROR_BOUND = gaussian_bound(DEVIATION)

# The most bits of Q at each degree, for ternary secrets and a classical attacker, from
# "Security Guidelines for Implementing Homomorphic Encryption" (eprint.iacr.org/2024/463).
SECURE_BITS = {4096: 106, 8192: 214, 16384: 430}


def secure_ring(least: Callable[[int], int], last_primes: tuple[int, ...] = ()) -> Ring:
    """Return the smallest ring within the guidelines' table whose modulus is large enough.

    Args:
        least: For a degree, what the product of the primes to be chosen must exceed.
        last_primes: Further primes, which the ring ends with.
    """
    for degree, most in SECURE_BITS.items():
        bits = least(degree).bit_length() + 1  # as the primes lie a little below powers of two
        needed = bits + math.prod(last_primes).bit_length() * bool(last_primes)
        if needed <= most:
            return Ring(degree, _primes_of(bits, last_primes))
    raise ArgumentError(
        f"this needs a modulus of {needed:,} bits, and only {most} are secure; "
        "use fewer clients or rounds, or smaller values"
    )


def _primes_of(bits: int, last_primes: tuple[int, ...]) -> tuple[int, ...]:
    count = -(-bits // MOST_BITS)
    primes = last_primes
    for i in range(count):
        unused = (prime for prime in primes_below((bits + i) // count) if prime not in primes)
        primes = (next(unused), *primes)
    return primes

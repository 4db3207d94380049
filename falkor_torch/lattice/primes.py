"""The primes that the kernels take: below 2^62, and 1 mod 2^32."""

from collections.abc import Iterator
from functools import cache

PRIME = 0x3FFFFFEE00000001  # the largest
MOST_BITS = 62
_STEP = 2**32
_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)  # together they expose all below 2^64


@cache
def is_usable(number: int) -> bool:
    """Tell whether a number is such a prime, by Miller and Rabin's test."""
    if not (1 < number < 2**MOST_BITS and number % _STEP == 1):
        return False
    twos = ((number - 1) & -(number - 1)).bit_length() - 1
    odd = (number - 1) >> twos
    return all(
        pow(witness, odd, number) == 1
        or any(pow(witness, odd << i, number) == number - 1 for i in range(twos))
        for witness in _WITNESSES
    )


def primes_below(bits: int) -> Iterator[int]:
    """Yield those below 2^bits, the largest first."""
    return filter(is_usable, range(2**bits - _STEP + 1, 1, -_STEP))

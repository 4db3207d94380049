"""The ring Z_Q[X] / (X^n + 1), where Q is a product of word-sized primes."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from falkor_torch.errors import ArgumentError, checked_integer
from falkor_torch.lattice import samplers
from falkor_torch.lattice.primes import is_usable
from falkor_torch.ops import lattice as native
from falkor_torch.ops.cipher import cpu_tensor

MOST_PRIMES = 8
_MOST_BLOCKS = 2**40


@dataclass(frozen=True)
class Ring:
    """Arithmetic on batches of polynomials, with no branch on their contents.

    A batch is a contiguous CPU tensor, int64[blocks, primes, degree], of residues below their
    primes. It holds either coefficients or, as the factors of `multiply` must, transformed values.
    A method that ends in an underscore changes its first argument, and returns it.

    Attributes:
        degree: n, a power of two.
        primes: Distinct ones from `primes_below`.
    """

    degree: int
    primes: tuple[int, ...]

    def __post_init__(self) -> None:
        if checked_integer("degree", self.degree, 8, 2**20).bit_count() != 1:
            raise ArgumentError(f"degree must be a power of two, not {self.degree:,}")
        object.__setattr__(self, "primes", tuple(self.primes))
        checked_integer("the number of primes", len(self.primes), 1, MOST_PRIMES)
        if len(set(self.primes)) != len(self.primes) or not all(map(is_usable, self.primes)):
            raise ArgumentError(f"a ring takes distinct primes of primes_below, not {self.primes}")

    @property
    def modulus(self) -> int:
        """Q."""
        return math.prod(self.primes)

    def blocks(self, length: int) -> int:
        """Return how many polynomials hold `length` coefficients."""
        return -(-length // self.degree)

    def empty(self, blocks: int) -> Tensor:
        """Return an unfilled batch."""
        blocks = checked_integer("blocks", blocks, 0, _MOST_BLOCKS)
        return native.empty(blocks, len(self.primes), self.degree)

    def zeros(self, blocks: int) -> Tensor:
        """Return a batch of zeros."""
        return self.empty(blocks).zero_()

    def uniform(self, seed: bytes, blocks: int, *, first: int = 0) -> Tensor:
        """Expand 32 bytes into uniform polynomials, numbered from `first`.

        They are as uniform in values as in coefficients, so a factor needs no transform.
        """
        out = self.empty(blocks)
        native.sample_uniform(self.primes, self.degree, cpu_tensor("seed", seed), first, out)
        return out

    def ternary(self, seed: bytes, blocks: int = 1) -> Tensor:
        """Expand 32 bytes into the values of polynomials whose coefficients are -1, 0 or 1."""
        return self.transform_(self.lift(samplers.ternary(seed, blocks * self.degree)))

    def lift(self, integers: Tensor) -> Tensor:
        """Return the polynomials that have these signed coefficients, and then zeros."""
        return self.add_scaled_(self.zeros(self.blocks(integers.numel())), integers)

    def centre(self, batch: Tensor) -> Tensor:
        """Return the residues as signed integers of the least magnitude, in the same shape."""
        primes = torch.tensor(self.primes, device="cpu")[:, None]
        excess = ((primes >> 1) - batch).bitwise_right_shift_(63).bitwise_and_(primes)
        return torch.sub(batch, excess, out=excess)

    def transform_(self, batch: Tensor) -> Tensor:
        """Turn coefficients into values."""
        native.transform(self.primes, self.degree, _tables(self), batch)
        return batch

    def multiply(self, *factors: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the coefficients of a * b, or of a * b + c * d and so on, from their values.

        A factor with one polynomial goes with every block. `out` may be a or b, if it is as long.
        """
        if out is None:
            longest = max((factor.numel() for factor in factors), default=0)
            out = self.empty(longest // (len(self.primes) * self.degree))
        native.multiply(self.primes, self.degree, _tables(self), factors, out)
        return out

    def add_(self, total: Tensor, part: Tensor) -> Tensor:
        """Add a batch. One that is not reduced raises, and leaves `total` spoilt."""
        return self._accumulate(total, part, subtract=False)

    def subtract_(self, total: Tensor, part: Tensor) -> Tensor:
        """Subtract a batch. One that is not reduced raises, and leaves `total` spoilt."""
        return self._accumulate(total, part, subtract=True)

    def add_scaled_(self, total: Tensor, integers: Tensor, factor: int = 1) -> Tensor:
        """Add any int64 numbers, times any integer, to the first coefficients."""
        integers = integers.reshape(-1).contiguous()
        if (missing := total.numel() // len(self.primes) - len(integers)) > 0:
            integers = torch.nn.functional.pad(integers, (0, missing))
        residues = [factor % prime for prime in self.primes]
        native.add_scaled(self.primes, self.degree, total, integers, residues)
        return total

    def add_error_(self, total: Tensor, seed: bytes, deviation: float) -> Tensor:
        """Add a discrete Gaussian to every coefficient. Use a new secret seed each time."""
        count = total.numel() // len(self.primes)
        return self.add_scaled_(total, samplers.gaussian(seed, count, deviation))

    def add_fraction_(self, total: Tensor, integers: Tensor, bits: int) -> Tensor:
        """Add floor(Q m / 2^bits) for each integer m, which `to_bits` turns back into m."""
        size = 2 ** checked_integer("bits", bits, 1, 63)
        # Q m is 0 modulo Q, which leaves only the remainder of the division to take off.
        remainders = (integers * (self.modulus % size)).bitwise_and_(size - 1)
        return self.add_scaled_(total, remainders, -pow(size, -1, self.modulus))

    def to_bits(self, batch: Tensor, bits: int, *, nearest: bool = True) -> Tensor:
        """Return a vector of x 2^bits / Q mod 2^bits, rounded exactly: to nearest, or else down."""
        return self._rescale(batch, checked_integer("bits", bits, 1, 64), nearest)

    def to_last_prime(self, batch: Tensor) -> Tensor:
        """Return a vector of x t / Q mod t for the last prime t, rounded exactly to nearest."""
        return self._rescale(batch, 0, nearest=True)

    def _accumulate(self, total: Tensor, part: Tensor, subtract: bool) -> Tensor:
        if not native.accumulate(self.primes, self.degree, total, part, subtract):
            raise ArgumentError("a polynomial has a residue that is not below its prime")
        return total

    def _rescale(self, batch: Tensor, bits: int, nearest: bool) -> Tensor:
        out = native.empty(batch.numel() // len(self.primes))
        native.rescale(self.primes, self.degree, batch, bits, nearest, out)
        return out


@cache
def _tables(ring: Ring) -> Tensor:
    tables = ring.empty(native.TABLE_ROWS)
    native.fill_tables(ring.primes, ring.degree, tables)
    return tables

"""Fixed-point numbers that are shared mod 2^128, and all that needs no message."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from falkor_torch.ops import wide

MAX_BITS = wide.BITS - 2  # of a magnitude that can be truncated or compared
_MANTISSA_BITS = 53


def bits_of(bound: float) -> int:
    """Return the least b for which `bound` is below 2^b."""
    return math.frexp(bound)[1]


@dataclass(frozen=True, eq=False)
class Shared:
    """One party's share of the integers round(x * 2^scale).

    It is kept as a sum of terms, so that a whole linear expression takes one pass over memory, and
    none if its words are never asked for. The dealer's means nothing.

    Attributes:
        bound: A public limit on |x|.
        leads: Whether this is the one server that adds public values.
    """

    terms: tuple[wide.Term, ...] = field(repr=False)
    shape: wide.Shape
    scale: int
    bound: float
    leads: bool

    @cached_property
    def words(self) -> Tensor:
        """The share itself."""
        return wide.sum_terms(self.terms, self.shape)

    @property
    def bits(self) -> int:
        """The size of the integers' magnitudes."""
        return self.scale + bits_of(self.bound)

    def within(self, bound: float) -> "Shared":
        """Take a bound that mathematics gives, in place of the one that was tracked."""
        return Shared(self._terms_times(1), self.shape, self.scale, bound, self.leads)

    def doubled(self, times: int) -> "Shared":
        """Return x * 2^times, exactly."""
        bound = math.ldexp(self.bound, times)
        return Shared(self.terms, self.shape, self.scale - times, bound, self.leads)

    def at_scale(self, scale: int) -> "Shared":
        """Append zeros, to reach a scale that is no lower."""
        terms = self._terms_times(1 << (scale - self.scale))
        return Shared(terms, self.shape, scale, self.bound, self.leads)

    def times(self, factor: float) -> "Shared":
        """Multiply by a public number, of which as many bits are kept as there is room for."""
        shift = min(_MANTISSA_BITS, MAX_BITS - 1 - self.bits) - bits_of(factor)
        terms = self._terms_times(round(math.ldexp(factor, shift)))
        return Shared(terms, self.shape, self.scale + shift, self.bound * abs(factor), self.leads)

    def rearranged(self, arrange: Callable[[Tensor], Tensor]) -> "Shared":
        """Select or move elements, with a function that leaves the last dimension alone."""
        return self._of(arrange(self.words).contiguous(), self.bound)

    def sum(self) -> "Shared":
        """Add up all elements."""
        count = math.prod(self.shape)
        total = wide.matmul(wide.sum_terms([(1,)], (1, count)), self.words.view(count, 1, 2))
        return self._of(total.view(2), self.bound * count)

    def __add__(self, other: "Shared | float") -> "Shared":
        if not isinstance(other, Shared):
            other = constant(other, self.scale, self.leads)
        scale, shape = max(self.scale, other.scale), max(self.shape, other.shape, key=len)
        terms = self.at_scale(scale).terms + other.at_scale(scale).terms
        return Shared(terms, shape, scale, self.bound + other.bound, self.leads)

    def __mul__(self, factor: int) -> "Shared":
        bound = self.bound * abs(factor)
        return Shared(self._terms_times(factor), self.shape, self.scale, bound, self.leads)

    def __neg__(self) -> "Shared":
        return self * -1

    def __sub__(self, other: "Shared | float") -> "Shared":
        return self + -other

    def __rsub__(self, other: float) -> "Shared":
        return -self + other

    def _terms_times(self, factor: int) -> tuple[wide.Term, ...]:
        terms = ((1, self.words),) if "words" in vars(self) else self.terms  # if already added up
        return tuple((term[0] * factor, *term[1:]) for term in terms)

    def _of(self, words: Tensor, bound: float) -> "Shared":
        return Shared(((1, words),), tuple(words.shape[:-1]), self.scale, bound, self.leads)


@dataclass(frozen=True, eq=False)
class Masked(Shared):
    """A shared x for which x + r has been opened, with r uniform and known to the dealer.

    Products and truncations of such values need no further message between the servers.
    """

    opened: Tensor = field(repr=False)
    mask: Tensor = field(repr=False)


def constant(value: float, scale: int, leads: bool) -> Shared:
    """Share a public number."""
    return Shared(((round(math.ldexp(value, scale)) * leads,),), (), scale, abs(value), leads)

"""What a release computes from, beside its share of the sum."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from falkor_torch.encoding import Layout


@dataclass(frozen=True)
class Inputs:
    """What a job fixes about its sums. Every party's program follows from this alone.

    Attributes:
        noisy_bound: For a job with noise, a bound on every value of the mean.
    """

    layout: Layout
    fraction_bits: int
    noisy_bound: float | None = None


class Memory(Protocol):
    """A server's shares of what a release carries from step to step, and of its output."""

    @property
    def steps(self) -> int:
        """How many steps came before this one."""

    def read(self, name: str, block: int) -> Tensor | None:
        """Return the words that the last step wrote, if there was one."""

    def write(self, name: str, block: int, words: Tensor) -> None:
        """Keep words for the next step. They count only once this one is complete."""


OUTPUT = "output"  # the name in `Memory` whose blocks, in order, are the output

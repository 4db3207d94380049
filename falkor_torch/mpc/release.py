"""What a job can ask its servers to compute in place of the mean."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, Protocol

from torch import Tensor

from falkor_torch.encoding import Layout, StateDict
from falkor_torch.errors import ArgumentError
from falkor_torch.mpc.session import Session
from falkor_torch.parties import Program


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


@dataclass(frozen=True, kw_only=True)
class Release(ABC):
    """A function of the sum, which the servers compute on their shares."""

    HAS_STATE: ClassVar[bool] = False  # whether a step depends on earlier ones

    @abstractmethod
    def check_job(self, inputs: Inputs) -> None:
        """Refuse a job that this cannot serve."""

    def check_resolution(self, step: float) -> None:  # noqa: B027
        """Refuse an encoding whose rounding, to multiples of `step`, this would magnify."""

    def check_update(self, inputs: Inputs, update: StateDict) -> None:  # noqa: B027
        """On a client, refuse values whose excess no server could see."""

    @abstractmethod
    def outputs(self, layout: Layout) -> int:
        """Return how many numbers mod 2^128 are released."""

    @abstractmethod
    def compute(
        self, session: Session, inputs: Inputs, words: Tensor, clients: int, memory: Memory
    ) -> Program[None]:
        """Turn a share mod 2^64 of a sum and its trailer into a share of the output."""

    @abstractmethod
    def decode(self, layout: Layout, output: Tensor) -> dict[str, Tensor]:
        """Return the step that an opened output stands for."""


def checked_number(name: str, value: object, low: float, high: float) -> float:
    """Return `value` as a float, if it is a number from `low` to `high`."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise ArgumentError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= value <= high:  # type: ignore[operator]
        raise ArgumentError(f"{name} must be from {low:.10g} to {high:.10g}, not {value}")
    return float(value)


def settle_number(owner: object, name: str, low: float, high: float) -> None:
    """Do the same for a field of a frozen dataclass."""
    object.__setattr__(owner, name, checked_number(name, getattr(owner, name), low, high))

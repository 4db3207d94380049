"""What a job can ask its servers to compute in place of the mean."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from typing_extensions import override

from falkor_torch.aggregation import Job
from falkor_torch.aggregation.output import OutputTerms
from falkor_torch.encoding import Layout
from falkor_torch.mpc.inputs import Inputs, Memory
from falkor_torch.mpc.session import Session
from falkor_torch.mpc.step import Step
from falkor_torch.parties import Program
from falkor_torch.tensors import Source


@dataclass(frozen=True, kw_only=True)
class Release(OutputTerms):
    """A function of the sum, which the servers compute on their shares."""

    HAS_STATE: ClassVar[bool] = False  # whether a step depends on earlier ones

    @override
    def output_of(self, job: Job) -> Step:
        return Step(job, self)

    @abstractmethod
    def check_job(self, inputs: Inputs) -> None:
        """Refuse a job that this cannot serve."""

    def check_resolution(self, step: float) -> None:
        """Refuse an encoding whose rounding, to multiples of `step`, this would magnify."""

    def check_update(self, inputs: Inputs, update: Mapping[str, Source]) -> None:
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

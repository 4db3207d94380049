"""What a round reveals."""

from torch import Tensor
from typing_extensions import override


class Result:
    """A `MeanResult` or, for a job with `release=`, a `StepResult`.

    Attributes:
        tensors: The mean or the step.
        clients: How many clients were counted.
    """

    def __init__(self, tensors: dict[str, Tensor], clients: int) -> None:
        self.tensors = tensors
        self.clients = clients

    @property
    def mean(self) -> dict[str, Tensor]:
        """The weighted mean, with the template's keys, shapes and dtypes."""
        raise AttributeError("this job hides the mean; use result.step")

    @property
    def weight(self) -> int:
        """The sum of the weights."""
        raise AttributeError("this job hides the total weight; use result.clients")

    @property
    def step(self) -> dict[str, Tensor]:
        """What to subtract from the model."""
        raise AttributeError("only a job with release= has a step; use result.mean")


class MeanResult(Result):
    """The mean and its weight."""

    def __init__(self, mean: dict[str, Tensor], clients: int, weight: int) -> None:
        super().__init__(mean, clients)
        self._weight = weight

    @property
    @override
    def mean(self) -> dict[str, Tensor]:
        return self.tensors

    @property
    @override
    def weight(self) -> int:
        return self._weight

    def __repr__(self) -> str:
        return f"Result(weight={self.weight}, clients={self.clients})"


class StepResult(Result):
    """A step, and nothing of the mean behind it."""

    @property
    @override
    def step(self) -> dict[str, Tensor]:
        return self.tensors

    def __repr__(self) -> str:
        return f"Result(clients={self.clients})"

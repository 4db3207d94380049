"""The last step of a round."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.messages import MaskedSum, Share
from falkor_torch.aggregation.release import open_step
from falkor_torch.aggregation.round import Round
from falkor_torch.encoding import StateDict
from falkor_torch.errors import ArgumentError, ProtocolError, check_type

T = TypeVar("T")


class Result:
    """What a round reveals: the mean and its weight or, for a job with `release=`, only a step.

    Attributes:
        clients: How many clients were counted.
    """

    def __init__(
        self,
        mean: dict[str, Tensor] | None,
        weight: int | None,
        clients: int,
        step: dict[str, Tensor] | None = None,
    ) -> None:
        self._mean, self._weight, self._step = mean, weight, step
        self.clients = clients

    @property
    def mean(self) -> dict[str, Tensor]:
        """The weighted mean, with the template's keys, shapes and dtypes."""
        return _revealed(self._mean, "this job hides the mean; use result.step")

    @property
    def weight(self) -> int:
        """The sum of the weights."""
        return _revealed(self._weight, "this job hides the total weight; use result.clients")

    @property
    def step(self) -> dict[str, Tensor]:
        """What to subtract from the model."""
        return _revealed(self._step, "only a job with release= has a step; use result.mean")

    def __repr__(self) -> str:
        weight = "" if self._weight is None else f"weight={self._weight}, "
        return f"Result({weight}clients={self.clients})"


def reconstruct(
    job: Job, total: MaskedSum, shares: Iterable[Share], *, model: StateDict | Round | None = None
) -> Result:
    """Unmask a sum with one share from each server, in any order.

    For a job that works on shares, they are what the servers' `release` programs returned.
    The result is on the device of `total`.

    If the round's model was taken off the updates, give it, or the round, as `model`. A sum that
    comes straight from a funnel has its round's copy, which is then used.

    Raises:
        ProtocolError: A share is missing, repeated or for another cohort, or all weights were 0.
        IntegrityError: The unmasked sum fails its check.
    """
    check_type("job", job, Job)
    check_type("total", total, MaskedSum)
    check_type("shares", shares, Iterable)
    total.cohort.round.check_job(job.digest, "the masked sum")
    masked = total.checked_words(job.words)
    parts, servers = [], []
    for share in shares:
        check_type("each share", share, Share)
        if share.cohort_digest != total.cohort.digest:
            raise ProtocolError(
                f"the share of server {share.server} is for another cohort or round; "
                "ask every server for share(total.cohort)"
            )
        servers.append(share.server)
        parts.append(share.checked_words(job.share_words))
    if sorted(servers) != list(range(len(job.servers))):
        raise ProtocolError(
            f"a round needs one share from each of servers 0 to {len(job.servers) - 1}, "
            f"but these are from {sorted(servers)}"
        )
    if job.works_on_shares:
        step = _moved(open_step(job, parts), masked.device)
        return Result(None, None, len(total.cohort), step)
    mean, weight = job.encoding.open(
        job.layout,
        [masked, *parts],
        len(total.cohort),
        max_clients=job.max_clients,
        starts=_starts(job, total, model),
    )
    if job.privacy is not None:
        job.privacy.check_mean(mean)
        if job.updates == "models":
            _clamp_variances(mean)
    return Result(_moved(mean, masked.device), weight, len(total.cohort))


def _starts(job: Job, total: MaskedSum, model: StateDict | Round | None) -> tuple[Tensor, ...]:
    round_, starts = total.cohort.round, total.starts
    if starts is None and model is not None and round_.model_hash and job.updates == "models":
        given = model if isinstance(model, Round) else job.round(round_.number, model=model)
        if given.job != job or given.model_hash != round_.model_hash:
            raise ArgumentError(
                f"model= is not the model that round {round_.number} started from. If that has "
                "been trained in place since, pass the round, which has a copy: model=round_"
            )
        starts = given.starts
    return Round(job, round_, starts).checked_starts()


def _clamp_variances(model: dict[str, Tensor]) -> None:
    """Noise can make one negative, and the model would then give NaN."""
    for name, tensor in model.items():
        if name.endswith("running_var") and tensor.is_floating_point():
            tensor.copy_(tensor.double().clamp_(min=0))


def _moved(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    tensors.update({name: tensor.to(device) for name, tensor in tensors.items()})
    return tensors


def _revealed(value: T | None, refusal: str) -> T:
    if value is None:
        raise AttributeError(refusal)
    return value

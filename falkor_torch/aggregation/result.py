"""The last step of a round."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.vectors import MaskedSum, Share
from falkor_torch.errors import ProtocolError, check_type


@dataclass(frozen=True, eq=False)
class Result:
    """What a round reveals.

    Attributes:
        mean: The weighted mean, with the template's keys, shapes and dtypes.
        weight: The sum of the weights.
        clients: How many clients were counted.
    """

    mean: dict[str, Tensor] = field(repr=False)
    weight: int
    clients: int


def reconstruct(job: Job, total: MaskedSum, shares: Iterable[Share]) -> Result:
    """Unmask a sum with one share from each server, in any order.

    The mean is on the device of `total`.

    Raises:
        ProtocolError: A share is missing, repeated or for another cohort, or all weights were 0.
        IntegrityError: The unmasked sum fails its check.
    """
    check_type("job", job, Job)
    check_type("total", total, MaskedSum)
    check_type("shares", shares, Iterable)
    total.cohort.round.check_job(job.digest, "the masked sum")
    parts = [total.checked_words(job.words)]
    servers = []
    for share in shares:
        check_type("each share", share, Share)
        if share.cohort_digest != total.cohort.digest:
            raise ProtocolError(
                f"the share of server {share.server} is for another cohort or round; "
                "ask every server for share(total.cohort)"
            )
        servers.append(share.server)
        parts.append(share.checked_words(job.words))
    if sorted(servers) != list(range(len(job.servers))):
        raise ProtocolError(
            f"a round needs one share from each of servers 0 to {len(job.servers) - 1}, "
            f"but these are from {sorted(servers)}"
        )
    mean, weight = job.encoding.open(
        job.layout, parts, len(total.cohort), max_clients=job.max_clients
    )
    mean.update({name: tensor.to(total.words.device) for name, tensor in mean.items()})
    return Result(mean, weight, len(total.cohort))

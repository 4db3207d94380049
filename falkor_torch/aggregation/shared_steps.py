"""The steps of a round that belong to no role, and that every driver of one shares."""

from collections.abc import Iterable

import torch
from torch import Tensor

from falkor_torch import ops
from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.messages import MaskedSum, Share
from falkor_torch.aggregation.output import joint_output, words_of_shares
from falkor_torch.aggregation.result import Result
from falkor_torch.aggregation.round import Round
from falkor_torch.encoding import Model
from falkor_torch.encoding.decoder import failed_check
from falkor_torch.encoding.sections import Section, Trailer
from falkor_torch.errors import check_type
from falkor_torch.parties import Program


def reconstruct(
    job: Job, total: MaskedSum, shares: Iterable[Share], *, model: Model | Round | None = None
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
    parts = words_of_shares(job, total, shares)
    return moved(job.output.open(total, parts, model), total.words.device)


def open_sum(job: Job, total: MaskedSum, shares: Iterable[Share]) -> Tensor:
    """Unmask a sum in place, check it, and return its payload without decoding it."""
    words, payload = total.words, job.codec.payload
    for share in words_of_shares(job, total, shares):
        words.add_(share)
    trailer, checksums = Trailer.of_sum([words[payload.stop :].cpu()]), ops.fold(payload.of(words))
    if not trailer.holds_for(payload.stop, checksums, len(total.cohort)):
        raise failed_check()
    return payload.of(words)


def open_section(section: Section, total: MaskedSum, shares: Iterable[Share]) -> Tensor:
    """Return some unmasked words of a sum that `reconstruct` has checked."""
    return sum((section.of(share.words) for share in shares), section.of(total.words))


def deal(job: Job) -> Program[None]:
    """Return the dealer's program for one release, in which it is party `len(job.servers)`.

    It draws new seeds on each run and keeps nothing. All that it receives is the last server's
    word to start and to go on, so it must be kept from seeing what servers send each other.
    """
    check_type("job", job, Job)
    return joint_output(job).deal()


def moved(result: Result, device: torch.device) -> Result:
    """Put a result from the CPU on a device."""
    if device.type != "cpu":
        result.tensors.update({name: each.to(device) for name, each in result.tensors.items()})
    return result

"""What makes a client drop out, and what it sends when its numbers do not fit the job.

The ServerApp sets a job's range, by its `max_clients`, its dtypes and the model that is taken off.
If a client dropped out beyond that range, the ServerApp could search for its count or its values.
So it drops out only at limits that no job moves, and otherwise spoils the round.
"""

import math
import secrets

import torch
from flwr.app import Message

from falkor_torch.aggregation import Client, Job, Round, Upload
from falkor_torch.aggregation.cohort import NONCE_BYTES
from falkor_torch.encoding import CompactEncoding, Encoding, StateDict
from falkor_torch.errors import EncodingError, ProtocolError
from falkor_torch.flower import agreement, arrays, metrics
from falkor_torch.flower.log import logger
from falkor_torch.tensors import change_of, extreme

FOREIGN_JOB = "the job is not one that FalkorStrategy makes"
_DIVERGED = 2.0**40


def check_job(job: Job, encoding: Encoding) -> None:
    """Refuse a job without noise that could round all but one client away."""
    first, *model = job.layout.entries
    is_narrow = any(dtype != arrays.widened(dtype) for _, _, dtype in model)
    if first != metrics.ENTRY or is_narrow or job.release is not None:
        raise ProtocolError(FOREIGN_JOB)
    if job.encoding != (own := encoding if model else Encoding()):
        raise ProtocolError(
            f"the job has {job.encoding}, but this client takes only {own}; its operator can "
            "set falkor-fraction-bits, or falkor-bound with falkor-max-weight"
        )


def check_weight(weight: int, encoding: Encoding) -> None:
    """Refuse a weight above the node's own `falkor-max-weight`."""
    if isinstance(encoding, CompactEncoding) and weight > encoding.max_weight:
        raise EncodingError(
            f"the weight {weight:,} is above this client's falkor-max-weight of "
            f"{encoding.max_weight:,}; raise that on every client and in the encoding"
        )


def check_not_diverged(update: StateDict, instruction: Message) -> None:
    """Refuse floats that no sound training gives. They must not have been cast to the job's."""
    floats = {name: each for name, each in update.items() if arrays.is_float(each.dtype)}
    extremes = {name: abs(extreme(each)) for name, each in floats.items()}
    beyond = [name for name, size in extremes.items() if not size <= _DIVERGED]  # or NaN
    if beyond and _starts_near_the_limit(instruction):  # so that a small change would cross it
        beyond = [name for name in beyond if not math.isfinite(extremes[name])]
    if beyond:
        raise EncodingError(
            f"{beyond[0]!r} reaches {extremes[beyond[0]]:g}; find out why training diverged"
        )


def mask_or_spoil(client: Client, round_: Round, update: StateDict, weight: int) -> Upload:
    """Mask an update. Beyond the job's range, send random words, which look just the same."""
    client.job.layout.arrange(update)  # wrong keys, shapes or dtypes tell of no value
    try:
        return client.mask(round_, update, weight)
    except EncodingError as error:
        logger.error(
            "Falkor: this client's numbers do not fit the job, so it sends random words, and round "
            "%d will fail its check: %s. A job's max_clients is the number sampled. To change the "
            "strategy's encoding=, set falkor-fraction-bits or falkor-bound on every client.",
            *(round_.number, error),
        )
    words = torch.from_numpy(agreement.random_words(client.job.words))
    return Upload(round_.id, client.id, secrets.token_bytes(NONCE_BYTES), words)


def _starts_near_the_limit(instruction: Message) -> bool:
    for record in instruction.content.array_records.values():
        for name, array in record.items():
            try:
                sizes = change_of(arrays.view(name, array)).double().abs()
            except Exception:  # the app may be able to read it all the same
                return True
            if (sizes.isfinite() & (sizes > _DIVERGED / 2)).any():
                return True
    return False

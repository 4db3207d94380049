"""The longest that each body may be."""

from falkor_torch.aggregation import Job
from falkor_torch.aggregation.cohort import MEMBER_BYTES
from falkor_torch.services.vector_bodies import tail_offset

SMALL = 2**13  # an enrolment, a short message, or the fields around a vector
TREE = 2**23  # a message that lists funnels
CLIENTS = 2**30  # a list of clients, or a plan with one: 50 million of them


def round_terms(job: Job) -> int:
    """Return the limit for something small that has a ticket of each server."""
    return SMALL + 32 * len(job.servers)


def cohort(job: Job) -> int:
    """Return the limit for a cohort."""
    return round_terms(job) + MEMBER_BYTES * job.max_clients


def share(job: Job) -> int:
    """Return the limit for a share."""
    return SMALL + 8 * job.share_words


def masked_sum(job: Job) -> int:
    """Return the limit for a masked sum."""
    return tail_offset(job.words) + cohort(job)


def model(job: Job) -> int:
    """Return the limit for a global model or a result. A model may have more than is trained."""
    return 2**32 + 16 * job.words

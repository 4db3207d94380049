"""A window is the few sections of each share that the root fetches at a time."""

from collections.abc import Sequence

from falkor_torch.aggregation.job import Job
from falkor_torch.encoding import Section

WINDOW_SECTIONS = 4


def window_from(job: Job, first: int) -> Sequence[Section]:
    """Return the window that starts with a section. Past the last, it is empty."""
    return job.sections[first : first + WINDOW_SECTIONS]


def window_words(job: Job) -> int:
    """Return how far apart the windows start."""
    return WINDOW_SECTIONS * job.sections[0].length

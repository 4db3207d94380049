"""The memory, disk and traffic that a deployed job asks of each party."""

from typing import NamedTuple

from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.windows import window_words
from falkor_torch.storage.blobs import IN_MEMORY_BYTES
from falkor_torch.wire import WORD_BYTES

WORKING_MEMORY = 512 * 10**6  # whatever the model's size
LEAST_STAGED = 2  # vectors, so that one can arrive while another is added up


class Needs(NamedTuple):
    """In bytes, and traffic for one round.

    Attributes:
        memory: Above that of the idle process, and of any model of its own.
        for_each_client: More traffic, in and out, for each client that it serves.
    """

    memory: int
    disk: int
    received: int
    sent: int
    for_each_client: tuple[int, int] = (0, 0)


def needs_of(job: Job, model: int | None = None) -> dict[str, Needs]:
    """Return each role's needs, for rounds whose model has so many bytes: by default, the job's."""
    model = job.layout.nbytes if model is None else model
    vector, share, result = job.words * WORD_BYTES, job.share_words * WORD_BYTES, job.layout.nbytes
    servers = len(job.servers)
    funnel_disk = (2 + LEAST_STAGED) * vector + 2 * model  # the last round's model, and the next's
    window = window_words(job) * WORD_BYTES
    root_disk = funnel_disk + 2 * result + 2 * servers * min(window, share)
    needs = {
        "client": Needs(WORKING_MEMORY, 2 * _on_disk(model), model, vector),
        "coordinator": Needs(WORKING_MEMORY, 2 * _on_disk(result), result, model),
        "root": Needs(WORKING_MEMORY, root_disk, model + servers * share, result, (vector, model)),
        "funnel": Needs(WORKING_MEMORY, funnel_disk, model, vector, (vector, model)),
        "server": Needs(WORKING_MEMORY, 0, 0, share),
    }
    if job.works_on_shares:  # which holds whole vectors
        needs["root"] = needs["root"]._replace(
            memory=WORKING_MEMORY + (2 * servers + 2) * share, sent=result + servers * vector
        )
        memory = WORKING_MEMORY + 2 * vector + 2 * share
        needs["server"] = Needs(memory, job.output.stored_bytes + vector, vector, share)
    return needs


def _on_disk(copy: int) -> int:
    return copy if copy > IN_MEMORY_BYTES else 0

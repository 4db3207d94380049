"""A round that ends in work on shares: the servers' program, the dealer's, and the opening.

A server's output is two words for each number released, then the name of the run that computed it,
and then two checksums.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from falkor_torch import ops
from falkor_torch.aggregation.cohort import Cohort
from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.messages import Share
from falkor_torch.aggregation.step_store import NO_RUN, RUN_BYTES, Attempt
from falkor_torch.errors import ArgumentError, IntegrityError, ProtocolError, check_type
from falkor_torch.mpc import Release
from falkor_torch.mpc.release import OUTPUT, Memory
from falkor_torch.mpc.session import DealerSession, ServerSession, Session, ShareKind, exchange
from falkor_torch.ops import wide
from falkor_torch.parties import Program

STATE_IS_LOST = (
    "the servers hold the optimiser's state of different rounds, or have lost the latest, as when "
    "a store is lost or restored from a backup; put the newest store back, or start a new job"
)
_CHECKSUMS = 2


def release_of(job: Job) -> Release:
    """Return what a job's servers compute on their shares, or refuse a job that opens its mean."""
    check_type("job", job, Job)
    if job.release is None:
        raise ArgumentError(
            "this job releases the mean, which takes no dealer and no work on shares; "
            "use server.share(total.cohort), or make a job with release="
        )
    return job.release


def deal(job: Job) -> Program[None]:
    """Return the dealer's program for one release, in which it is party `len(job.servers)`.

    It draws new seeds on each run and keeps nothing. All that it receives is the last server's
    word to start and to go on, so it must be kept from seeing what servers send each other.
    """
    release_of(job)
    no_words = torch.zeros((), dtype=torch.int64, device="cpu").expand(job.words)
    return DealerSession.run(
        len(job.servers), lambda session: _compute(session, job, no_words, 0, _NoMemory())
    )


def serve(
    job: Job,
    me: int,
    cohort: Cohort,
    total_digest: bytes,
    attempt: Callable[[], Attempt],
    share_of_sum: Callable[[], Tensor],
) -> Program[Share]:
    """Run one server's part, or find that it has been run already, and return its output."""
    state, servers, number = attempt(), len(job.servers), cohort.round.number
    run = yield from _agree(me, servers, total_digest, state, release_of(job).HAS_STATE)
    if number < state.progress.finished_round:
        raise ProtocolError(
            f"round {number} is older than round {state.progress.finished_round}, which is the "
            "last that was released and the only one that is kept; use a higher round number"
        )
    if number == state.progress.finished_round:
        yield from ServerSession.dismiss_dealer(me, servers)
    else:
        state.begin(run)
        session = yield from ServerSession.start(me, servers)
        yield from _compute(session, job, share_of_sum(), len(cohort), state)
        state.make_ready(number)
        yield from exchange("ready", me, servers, b"")
        state.finish()
    return Share(me, cohort.digest, _output(job, state))


def open_step(job: Job, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Add up the servers' outputs, and decode the step on the CPU."""
    outputs = [output.cpu() for output in outputs]
    for output in outputs:
        if list(ops.fold(output[:-_CHECKSUMS])) != output[-_CHECKSUMS:].tolist():
            raise IntegrityError("a server's output is damaged; ask for the release again")
    if len({tuple(output[-ops.TRAILER_WORDS : -_CHECKSUMS].tolist()) for output in outputs}) > 1:
        raise IntegrityError("the servers' outputs are from different runs; ask them all again")
    numbers = ShareKind.WIDE.add([output[: -ops.TRAILER_WORDS].view(-1, 2) for output in outputs])
    return release_of(job).decode(job.layout, numbers)


def _agree(
    me: int, servers: int, total_digest: bytes, state: Attempt, has_state: bool
) -> Program[bytes]:
    """Bring all servers to the same last step, and name a new run."""
    progress = state.progress
    mine = state.id + progress.finished + progress.ready + total_digest
    reports = yield from exchange("state", me, servers, mine)
    attempts, finished, ready = (
        [report[i * RUN_BYTES : (i + 1) * RUN_BYTES] for report in reports] for i in range(3)
    )
    if not all(report.endswith(total_digest) for report in reports):
        raise ProtocolError("the servers were given different totals; run a new round")
    pairs = list(zip(finished, ready, strict=True))
    # A run counts once any server has finished it, and every other then has it at least ready.
    latest = [run for run in set(finished) if all(run in pair for pair in pairs)]
    latest = [run for run in latest if run != NO_RUN or len(set(finished)) == 1]
    if len(latest) != 1:
        if has_state:
            raise ProtocolError(STATE_IS_LOST)
        state.forget()
    elif latest != [progress.finished]:
        state.finish()
    return hashlib.sha256(b"".join(attempts)).digest()[:RUN_BYTES]


def _compute(
    session: Session, job: Job, words: Tensor, clients: int, memory: Memory
) -> Program[None]:
    yield from _check_sum(session, words, clients)
    yield from release_of(job).compute(session, job.inputs, words, clients, memory)


def _check_sum(session: Session, words: Tensor, clients: int) -> Program[None]:
    """Open only how far the count and the checksums are from what they should be."""
    residuals = words[-1 - _CHECKSUMS :].clone()
    if not session.deals:
        residuals -= words.new_tensor([clients * session.leads, *ops.fold(words[:-_CHECKSUMS])])
    zero = yield from session.deal(residuals.shape, lambda: wide.sum_terms([], residuals.shape))
    hidden = ShareKind.WIDE.add([pad(residuals.unsqueeze(-1), (1, 0)), zero])
    (opened,) = yield from session.open(session.shared(hidden, 0, 0))
    if opened.any():
        raise IntegrityError(
            "the shared sum failed its check: an upload or the sum was damaged, a mask was made "
            "with another key, or the servers have different dealers. Run a new round."
        )


def _output(job: Job, state: Attempt) -> Tensor:
    words = torch.empty(job.share_words, dtype=torch.int64, device="cpu")
    left, numbers = words[: -ops.TRAILER_WORDS], itertools.count()
    while len(left) and (block := state.read(OUTPUT, next(numbers))) is not None:
        left[: len(block)] = block
        left = left[len(block) :]
    run = np.frombuffer(state.progress.finished, np.int64)
    words[-ops.TRAILER_WORDS : -_CHECKSUMS] = words.new_tensor(run)
    words[-_CHECKSUMS:] = words.new_tensor(ops.fold(words[:-_CHECKSUMS]))
    return words


class _NoMemory:
    """The dealer's: what it deals does not depend on the state."""

    steps = 0

    def read(self, name: str, block: int) -> None:
        return None

    def write(self, name: str, block: int, words: Tensor) -> None:
        pass

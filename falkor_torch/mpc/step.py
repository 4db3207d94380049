"""A round that ends in work on shares: the servers' program, the dealer's, and the opening.

A server's output is two words for each number released, then the name of the run that computed it,
and then two checksums.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import override

from falkor_torch import ops, wire
from falkor_torch.aggregation import Cohort, Job, MaskedSum, Result, Round, Server, Share
from falkor_torch.aggregation.output import JointOutput
from falkor_torch.aggregation.result import StepResult
from falkor_torch.aggregation.store import Store
from falkor_torch.encoding import Model
from falkor_torch.encoding.encoder import Starts
from falkor_torch.encoding.sections import CHECKSUM_WORDS
from falkor_torch.errors import IntegrityError, ProtocolError
from falkor_torch.mpc.inputs import OUTPUT, Inputs, Memory
from falkor_torch.mpc.session import DealerSession, ServerSession, Session, ShareKind, exchange
from falkor_torch.mpc.step_store import NO_RUN, RUN_BYTES, Attempt
from falkor_torch.ops import wide
from falkor_torch.parties import Program, run_together
from falkor_torch.tensors import Change, Source

if TYPE_CHECKING:
    from falkor_torch.mpc.release import Release

_STATE_IS_LOST = (
    "the servers hold the optimiser's state of different rounds, or have lost the latest, as when "
    "a store is lost or restored from a backup; put the newest store back, or start a new job"
)
_ENDING_WORDS = RUN_BYTES // wire.WORD_BYTES + CHECKSUM_WORDS
_MOMENTS = 2
_RUNS_IN_THE_STORE = 2  # the last, and the one under way


class Step(JointOutput):
    """A job's release, as its output."""

    def __init__(self, job: Job, release: Release) -> None:
        super().__init__(job)
        self._release = release
        self._inputs = _inputs_of(job)
        release.check_job(self._inputs)
        if job.version > 1:  # a stored job has to open
            release.check_resolution(2.0**-job.codec.fraction_bits)
        self.has_state = release.HAS_STATE
        self.share_words = 2 * release.outputs(job.layout) + _ENDING_WORDS
        vectors = _RUNS_IN_THE_STORE * (1 + _MOMENTS * self.has_state)
        self.stored_bytes = vectors * self.share_words * wire.WORD_BYTES

    @override
    def check_update(self, tensors: Sequence[Source], starts: Starts) -> None:
        changes = {
            entry.name: tensor if start is None else Change(tensor, start)
            for entry, tensor, start in itertools.zip_longest(
                self.job.layout.entries, tensors, starts
            )
        }
        self._release.check_update(self._inputs, changes)

    @override
    def check_state(self, last_step: int, needed: int) -> None:
        if last_step < needed:
            raise ProtocolError(_STATE_IS_LOST)

    @override
    def deal(self) -> Program[None]:
        no_words = torch.zeros((), dtype=torch.int64, device="cpu").expand(self.job.words)
        return DealerSession.run(
            len(self.job.servers), lambda session: self._compute(session, no_words, 0, _NoMemory())
        )

    @override
    def serve(
        self, me: int, cohort: Cohort, request: bytes, store: Store, share: Callable[[], Tensor]
    ) -> Program[Share]:
        state = Attempt(store.database, store.owner)
        servers, number = len(self.job.servers), cohort.round.number
        run = yield from _agree(me, servers, request, state, self.has_state)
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
            yield from self._compute(session, share(), len(cohort), state)
            state.make_ready(number)
            yield from exchange("ready", me, servers, b"")
            state.finish()
        return Share(me, cohort.digest, _output(self.share_words, state))

    @override
    def ask(self, servers: Sequence[Server], total: MaskedSum) -> Callable[[], Result]:
        programs: list[Program[Any]] = [*(server.release(total) for server in servers), self.deal()]

        def finish() -> Result:
            *shares, _ = run_together(dict(enumerate(programs))).values()
            return self.open(total, [share.words for share in shares], None)

        return finish

    @override
    def open(
        self, total: MaskedSum, shares: Sequence[Tensor], model: Model | Round | None
    ) -> Result:
        outputs = [share.cpu() for share in shares]
        for output in outputs:
            if list(ops.fold(output[:-CHECKSUM_WORDS])) != output[-CHECKSUM_WORDS:].tolist():
                raise IntegrityError("a server's output is damaged; ask for the release again")
        if len({tuple(each[-_ENDING_WORDS:-CHECKSUM_WORDS].tolist()) for each in outputs}) > 1:
            raise IntegrityError("the servers' outputs are from different runs; ask them all again")
        numbers = ShareKind.WIDE.add([output[:-_ENDING_WORDS].view(-1, 2) for output in outputs])
        return StepResult(self._release.decode(self.job.layout, numbers), len(total.cohort))

    def _compute(
        self, session: Session, words: Tensor, clients: int, memory: Memory
    ) -> Program[None]:
        yield from _check_sum(session, words, clients)
        yield from self._release.compute(session, self._inputs, words, clients, memory)


def _inputs_of(job: Job) -> Inputs:
    bits, fewest = job.codec.fraction_bits, job.min_clients
    if job.privacy is None:
        return Inputs(job.layout, bits)
    largest = job.privacy.largest_sum(job.layout, bits, fewest, len(job.servers))
    return Inputs(job.layout, bits, largest / fewest / 2**bits)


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
            raise ProtocolError(_STATE_IS_LOST)
        state.forget()
    elif latest != [progress.finished]:
        state.finish()
    return hashlib.sha256(b"".join(attempts)).digest()[:RUN_BYTES]


def _check_sum(session: Session, words: Tensor, clients: int) -> Program[None]:
    """Open only how far the count and the checksums are from what they should be."""
    residuals = words[-1 - CHECKSUM_WORDS :].clone()
    if not session.deals:
        residuals -= words.new_tensor([clients * session.leads, *ops.fold(words[:-CHECKSUM_WORDS])])
    zero = yield from session.deal(residuals.shape, lambda: wide.sum_terms([], residuals.shape))
    hidden = ShareKind.WIDE.add([pad(residuals.unsqueeze(-1), (1, 0)), zero])
    (opened,) = yield from session.open(session.shared(hidden, 0, 0))
    if opened.any():
        raise IntegrityError(
            "the shared sum failed its check: an upload or the sum was damaged, a mask was made "
            "with another key, or the servers have different dealers. Run a new round."
        )


def _output(length: int, state: Attempt) -> Tensor:
    words = torch.empty(length, dtype=torch.int64, device="cpu")
    left, numbers = words[:-_ENDING_WORDS], itertools.count()
    while len(left) and (block := state.read(OUTPUT, next(numbers))) is not None:
        left[: len(block)] = block
        left = left[len(block) :]
    words[-_ENDING_WORDS:-CHECKSUM_WORDS] = wire.words_of(state.progress.finished)
    words[-CHECKSUM_WORDS:] = words.new_tensor(ops.fold(words[:-CHECKSUM_WORDS]))
    return words


class _NoMemory:
    """The dealer's: what it deals does not depend on the state."""

    steps = 0

    def read(self, name: str, block: int) -> None:
        return None

    def write(self, name: str, block: int, words: Tensor) -> None:
        pass

"""What a job's sums become. The mean is one output, and `mpc` adds steps on shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

from torch import Tensor

from falkor_torch.aggregation.cohort import Cohort
from falkor_torch.aggregation.messages import MaskedSum, Share
from falkor_torch.aggregation.result import Result
from falkor_torch.aggregation.round import Round
from falkor_torch.encoding import Model
from falkor_torch.encoding.encoder import Starts
from falkor_torch.errors import ArgumentError, ProtocolError, check_type
from falkor_torch.parties import Program
from falkor_torch.tensors import Source

if TYPE_CHECKING:
    from falkor_torch.aggregation.job import Job
    from falkor_torch.aggregation.server import Server
    from falkor_torch.aggregation.store import Store

Updates: TypeAlias = Literal["models", "changes"]


class Output(ABC):
    """Chosen once, when its job is made.

    Attributes:
        share_words: The length of what each server hands out.
        has_state: Whether servers carry something from one round to the next.
        stored_bytes: The most disk that each needs for it.
    """

    share_words: int
    has_state = False
    stored_bytes = 0

    def __init__(self, job: Job) -> None:
        self.job = job

    def check_update(self, tensors: Sequence[Source], starts: Starts) -> None:  # noqa: B027
        """On a client, refuse values that the encoding takes and this output would not."""

    @abstractmethod
    def open(
        self, total: MaskedSum, shares: Sequence[Tensor], model: Model | Round | None
    ) -> Result:
        """Return the result, on the CPU, from the words of every server's share."""

    @abstractmethod
    def ask(self, servers: Sequence[Server], total: MaskedSum) -> Callable[[], Result]:
        """Commit servers in this process to a total, and return what then computes its result."""


class JointOutput(Output):
    """An output that the servers compute together, with a dealer. The sum stays hidden."""

    @abstractmethod
    def deal(self) -> Program[None]:
        """Return the dealer's program."""

    @abstractmethod
    def serve(
        self, me: int, cohort: Cohort, request: bytes, store: Store, share: Callable[[], Tensor]
    ) -> Program[Share]:
        """Return the program of a server that has committed to `request`, and has a `share`."""

    @abstractmethod
    def check_state(self, last_step: int, needed: int) -> None:
        """Refuse to go on from a step before the `needed` one. Both are numbers of rounds."""


class OutputTerms(ABC):
    """What a job takes as `release=`: a dataclass, whose fields the job stores."""

    UPDATES: ClassVar[Updates | None] = None  # what clients hand in, if there is no choice

    @abstractmethod
    def output_of(self, job: Job) -> JointOutput:
        """Return the output, or refuse a job that it cannot serve."""


def joint_output(job: Job) -> JointOutput:
    """Return what a job's servers compute on their shares, or refuse a job that opens its mean."""
    if not isinstance(job.output, JointOutput):
        raise ArgumentError(
            "this job releases the mean, which takes no dealer and no work on shares; "
            "use server.share(total.cohort), or make a job with release="
        )
    return job.output


def words_of_shares(job: Job, total: MaskedSum, shares: Iterable[Share]) -> list[Tensor]:
    """Return the words of one share from each server, all for this total."""
    check_type("total", total, MaskedSum)
    check_type("shares", shares, Iterable)
    total.cohort.round.check_job(job.digest, "the masked sum")
    total.checked_words(job.words)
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
    return parts

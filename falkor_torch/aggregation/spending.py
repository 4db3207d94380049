"""A client's own account of its privacy. No server sees every round, and a server can forget."""

import contextlib
import math
import os
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from typing_extensions import override

from falkor_torch import wire
from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.privacy import largest_rho
from falkor_torch.aggregation.round import Round
from falkor_torch.crypto import Identity
from falkor_torch.errors import ArgumentError, BudgetError, ProtocolError, StoreError
from falkor_torch.storage import files

_ENTRY = struct.Struct("<32s32sd")
_ROUNDING = 1 + 1e-12
_LOCK = threading.Lock()  # not an attribute, so that a client can be pickled


class Spent(NamedTuple):
    """The zero-concentrated privacy that one round cost."""

    job_digest: bytes
    round_digest: bytes
    rho: float


@dataclass(frozen=True, repr=False)
class SpentRounds(wire.Message):
    """The file of a `Spending`."""

    KIND = wire.Kind.SPENT_ROUNDS
    HASHED_SINCE = 1

    rounds: tuple[Spent, ...] = ()

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.integer(len(self.rounds))
        writer.raw(b"".join(_ENTRY.pack(*each) for each in self.rounds))

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        entries = _ENTRY.iter_unpack(reader.take(reader.integer() * _ENTRY.size))
        return cls(tuple(map(Spent._make, entries)))


class Spending:
    """The rounds with privacy that a client has sent anything to, in all its jobs.

    Args:
        path: A file that processes may share. With None the account lives in memory.
        epsilon: With `delta`, the operator's limit for all jobs together. Without one, all
            together stay within the budget of the job at hand.
        delta: See `epsilon`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        epsilon: float | None = None,
        delta: float | None = None,
    ) -> None:
        if (epsilon is None) != (delta is None):
            raise ArgumentError("a limit on privacy needs both an epsilon and a delta")
        if not isinstance(path, str | os.PathLike | None):
            raise ArgumentError("a client's spending is kept in a file; give its path")
        self._limit = None if epsilon is None or delta is None else largest_rho(epsilon, delta)
        self._path = None if path is None else Path(path).expanduser().resolve()
        self._spent = SpentRounds()

    @classmethod
    def beside(
        cls,
        key_path: str | os.PathLike[str],
        identity: Identity,
        epsilon: float | None = None,
        delta: float | None = None,
    ) -> Self:
        """Keep the account in the folder of a key file, under a name that a renamed key keeps."""
        return cls(Path(key_path).parent / f"{identity.id.hex()}.spent", epsilon, delta)

    @property
    def rho(self) -> float:
        """All that has been spent."""
        with self._locked():
            return math.fsum(each.rho for each in self._spent.rounds)

    def check_job(self, job: Job) -> None:
        """Refuse a job that nothing would ever stop."""
        if job.privacy is None and self._limit is not None:
            raise BudgetError(
                "this client has a limit on its epsilon, and the job adds no noise; ask for a job "
                "with privacy=, or remove the limit"
            )
        if job.privacy is not None and job.privacy.rounds is None and self._limit is None:
            raise ArgumentError(
                "the job's privacy has no budget of rounds, so its root could run any number; "
                "give this client a limit of its own, with epsilon= and delta="
            )

    def check(self, round_: Round) -> None:
        """Raise `BudgetError` if a round would pass the job's budget or the operator's limit."""
        with self._locked():
            self._cost_of(round_)

    def add(self, round_: Round) -> None:
        """Do the same, and put the round on the disk. The same round again costs nothing."""
        with self._locked():
            if cost := self._cost_of(round_):
                spent = SpentRounds((*self._spent.rounds, cost))
                if self._path is not None:
                    files.write_whole(self._path, spent.to_buffers(), replace=True)
                self._spent = spent

    def _cost_of(self, round_: Round) -> Spent | None:
        job, spent = round_.job, self._spent.rounds
        self.check_job(job)
        if job.privacy is None or any(each.round_digest == round_.digest for each in spent):
            return None
        job.privacy.check_budget(sum(each.job_digest == job.digest for each in spent))
        cost = Spent(job.digest, round_.digest, job.privacy.rho(1))
        limit = job.privacy.rho(job.privacy.rounds or 0) if self._limit is None else self._limit
        if not math.fsum(each.rho for each in (*spent, cost)) <= limit * _ROUNDING:
            whose = "the job's budget" if self._limit is None else "its operator's limit"
            raise BudgetError(
                f"one more round would take this client's privacy, over all its jobs, past "
                f"{whose}; it takes part again only if its operator sets a larger epsilon"
            )
        return cost

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with _LOCK, contextlib.ExitStack() as held:
                if self._path is not None:
                    held.enter_context(files.locked(self._path.parent))
                    self._read(self._path)
                yield
        except OSError as error:
            raise StoreError(
                f"cannot keep this client's spent privacy in {self._path}: {error.strerror}; "
                "make that folder writable, or name another file with spending="
            ) from None

    def _read(self, path: Path) -> None:
        try:
            stored = SpentRounds.from_bytes(path.read_bytes()).rounds
        except FileNotFoundError:
            stored = ()
        except ProtocolError as error:
            raise StoreError(
                f"{path} holds the privacy that this client has spent, and it takes part in no "
                f"round until that can be read: {error}"
            ) from None
        self._spent = SpentRounds(tuple(dict.fromkeys((*stored, *self._spent.rounds))))

"""A server's shares of its last step and of the optimiser's state, and of the step under way.

A step is first made ready on the disk, and is finished only once it is known to be ready at every
server. So after a crash, either no server has finished it or all can.
"""

import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from falkor_torch import wire
from falkor_torch.errors import ProtocolError, StoreError
from falkor_torch.storage.database import Database

RUN_BYTES = 16
NO_RUN = bytes(RUN_BYTES)

_MINE = "job = ?1 AND server = ?2"


class Progress(NamedTuple):
    """How far a server has come. A run is one joint computation of a step, named at random."""

    steps: int = 0
    finished: bytes = NO_RUN
    finished_round: int = -1
    ready: bytes = NO_RUN
    ready_round: int = -1


class Attempt:
    """One try at a release. Making another stops this one, in whichever process it is.

    It is the `Memory` of the release's program.
    """

    def __init__(self, database: Database, owner: tuple[bytes, bytes]) -> None:
        self.id = secrets.token_bytes(RUN_BYTES)
        self._database, self._owner = database, owner
        self._run = NO_RUN
        with database.transaction():
            row = self._execute(f"SELECT {', '.join(Progress._fields)} FROM steps WHERE {_MINE}")
            self._record(Progress(*row[0]) if row else Progress())

    @property
    def steps(self) -> int:
        """How many steps are finished."""
        return self.progress.steps

    def begin(self, run: bytes) -> None:
        """Start a run, and drop any that no server has finished."""
        self._run = run
        with self._transaction():
            self._keep_only(self.progress._replace(ready=NO_RUN, ready_round=-1))

    def forget(self) -> None:
        """Drop all runs, as if there had been no step."""
        with self._transaction():
            self._keep_only(Progress())

    def read(self, name: str, block: int) -> Tensor | None:
        """Return words of the last finished run, if there is one."""
        if self.progress.finished == NO_RUN:
            return None
        with self._transaction():
            rows = self._execute(
                f"SELECT checksum, words FROM step_blocks WHERE {_MINE}"
                " AND run = ?3 AND name = ?4 AND block = ?5",
                *(self.progress.finished, name, block),
            )
        for checksum, data in rows:
            if zlib.crc32(data) == checksum:
                return wire.words_of(data)
        raise StoreError("the optimiser's state in this server's store is damaged; start a new job")

    def write(self, name: str, block: int, words: Tensor) -> None:
        """Keep words of this run."""
        data = wire.bytes_of(words)
        with self._transaction():
            self._execute(
                "INSERT INTO step_blocks VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)",
                *(self._run, name, block, zlib.crc32(data), data),
            )

    def make_ready(self, round_number: int) -> None:
        """Record that this run's words are all on the disk."""
        with self._transaction():
            self._record(self.progress._replace(ready=self._run, ready_round=round_number))

    def finish(self) -> None:
        """Make the ready run the last step."""
        with self._transaction():
            self._keep_only(
                Progress(self.steps + 1, self.progress.ready, self.progress.ready_round)
            )

    def _keep_only(self, progress: Progress) -> None:
        self._record(progress)
        self._execute(f"DELETE FROM step_blocks WHERE {_MINE} AND run != ?3", progress.finished)

    def _record(self, progress: Progress) -> None:
        self._execute(
            "REPLACE INTO steps VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)", self.id, *progress
        )
        self.progress = progress

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._database.transaction():
            if self._execute(f"SELECT attempt FROM steps WHERE {_MINE}") != [(self.id,)]:
                raise ProtocolError("a newer release has started on this server; use its result")
            yield

    def _execute(self, statement: str, *values: object) -> list[tuple[Any, ...]]:
        return self._database.execute(statement, *self._owner, *values).fetchall()

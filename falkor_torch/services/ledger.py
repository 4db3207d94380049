"""A funnel's round on the disk.

The sum is written whole, to two files in turn, and an SQLite commit then says which one counts and
who is in it. So the disk holds two vectors however many clients there are, and a crash at any point
leaves the last commit.
"""

import fcntl
import os
import shutil
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from falkor_torch import files, ops
from falkor_torch.aggregation import Cohort, Funnel, Job, MaskedSum, Upload
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.cohort import MEMBER_BYTES
from falkor_torch.database import Database, Schema
from falkor_torch.errors import FalkorError, ProtocolError, StoreError
from falkor_torch.network.refusals import GoneError
from falkor_torch.services.notices import NO_ROUND, Phase, Plan
from falkor_torch.wire import Buffer

_SCHEMA = Schema(
    b"FLKF",
    [
        (
            "CREATE TABLE owner (job BLOB NOT NULL, funnel BLOB NOT NULL, token BLOB NOT NULL)",
            "CREATE TABLE plan (json BLOB NOT NULL)",
            "CREATE TABLE phase (phase TEXT NOT NULL, detail TEXT NOT NULL)",
            "CREATE TABLE commits (serial INTEGER PRIMARY KEY, checksums BLOB NOT NULL)",
            "CREATE TABLE members (child BLOB, members BLOB NOT NULL)",
            "CREATE TABLE published (round INTEGER NOT NULL, clients BLOB NOT NULL)",
        ),
        (),  # the seal
    ],
    if_lost="delete its folder, and lose the open round",
)
_CHECKSUMS = struct.Struct("<qq")


class ChildSum(NamedTuple):
    """What a child hands in."""

    child: bytes
    total: MaskedSum


class Ledger:
    """One thread at a time may call its methods. Its attributes show only what is on the disk.

    Attributes:
        clients: How many are in the sum.
        children: Those whose sums are in it.
        token: Tells this store from that of a second funnel with the same identity.
        published: The round of the result file, and the clients that are in that result.
    """

    def __init__(self, folder: Path, job: Job, funnel: bytes) -> None:
        self.model_file = folder / "model"
        self.result_file = folder / "result"
        self._folder = folder
        self._job = job
        self._id = funnel
        self._funnel: Funnel | None = None
        self._serial = 0
        self.children: frozenset[bytes] = frozenset()
        with self._reporting_errors(), ExitStack() as held:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(folder, os.O_RDONLY)
            held.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(f"another funnel is using {folder}; give each its own") from None
            self._database = Database(folder / "funnel.sqlite", _SCHEMA)
            held.callback(self._database.close)
            self.token = self._claim()
            for draft in folder.glob(".unfinished-*"):
                shutil.rmtree(draft)
            for serial in (0, 1):
                self._sum_file(serial).touch(mode=0o600)
            files.sync_folder(folder)
            files.sync_folder(folder.parent)
            self._load()
            self._held = held.pop_all()

    def nonce_of(self, client: bytes) -> bytes | None:
        """Return the nonce of a client's upload. Any thread may ask, unless that is in `add`."""
        funnel = self._funnel
        return None if funnel is None else funnel.nonce_of(client)

    def begin(self, plan: Plan, model: Buffer) -> None:
        """Open a round in place of the last."""
        with self._reporting_errors():
            files.write_whole(self.model_file, [model], replace=True)
        self._funnel = None
        with self._database.transaction():
            for table in ("plan", "phase", "commits", "members"):
                self._database.execute(f"DELETE FROM {table}")
            self._database.execute("INSERT INTO plan VALUES (?)", plan.to_bytes())
            self._database.execute("INSERT INTO phase VALUES (?, '')", Phase.OPEN)
        self._load()

    def enter(self, phase: Phase, detail: str = "") -> None:
        """Move the round on."""
        with self._database.transaction():
            self._database.execute("DELETE FROM phase")
            self._database.execute("INSERT INTO phase VALUES (?, ?)", phase, detail)
        self.phase, self.detail = phase, detail

    def add(self, group: Sequence[Upload | ChildSum]) -> list[FalkorError | None]:
        """Add a group with one commit, and return why each was refused, if it was.

        Raises:
            StoreError: The commit failed, and the sum is as it was.
        """
        funnel = self._intact_funnel()
        outcomes: list[FalkorError | None] = []
        rows = []
        for item in group:
            try:
                rows += self._fold(funnel, item)
                outcomes.append(None)
            except ProtocolError as error:
                outcomes.append(error)
        try:
            if rows:
                self._commit(funnel, rows)
        except StoreError:
            self._funnel = None  # it has more than the disk does
            raise
        return outcomes

    def total(self) -> MaskedSum:
        """Close the sum."""
        return self._intact_funnel().close()

    def publish(self, result: Iterable[Buffer], cohort: Cohort) -> None:
        """Keep a result in place of the last."""
        with self._reporting_errors():
            files.write_whole(self.result_file, result, replace=True)
        number, clients = cohort.round.number, ClientSet(cohort.ids().tobytes())
        with self._database.transaction():
            self._database.execute("DELETE FROM published")
            self._database.execute("INSERT INTO published VALUES (?, ?)", number, clients.packed)
        self.published = number, clients

    def recover(self) -> None:
        """Read the sum back, if a commit has failed."""
        if self._funnel is None:
            self._load()

    def close(self) -> None:
        """Release the folder."""
        self._held.close()

    def _fold(self, funnel: Funnel, item: Upload | ChildSum) -> list[tuple[bytes | None, bytes]]:
        if isinstance(item, ChildSum):
            funnel.merge(item.total)
            return [(item.child, item.total.cohort.members)]
        before = funnel.clients
        if before >= self._room and funnel.nonce_of(item.client) is None:
            raise GoneError(f"round {self.plan.number} is full; take part in the next one")
        funnel.add(item)
        return [(None, item.client + item.nonce)] * (funnel.clients - before)

    def _commit(self, funnel: Funnel, rows: list[tuple[bytes | None, bytes]]) -> None:
        serial = self._serial + 1
        with self._reporting_errors(), self._sum_file(serial).open("r+b") as file:
            file.write(funnel.words.numpy().data)
            file.flush()
            os.fdatasync(file.fileno())
        checksums = _CHECKSUMS.pack(*ops.fold(funnel.words))
        with self._database.transaction():
            self._database.execute("DELETE FROM commits")
            self._database.execute("INSERT INTO commits VALUES (?, ?)", serial, checksums)
            for row in rows:
                self._database.execute("INSERT INTO members VALUES (?, ?)", *row)
        self._serial, self.clients = serial, funnel.clients
        self.children |= {child for child, _ in rows if child is not None}

    def _intact_funnel(self) -> Funnel:
        self.recover()
        if self._funnel is None:
            raise GoneError("no round has been opened")
        return self._funnel

    def _load(self) -> None:
        with self._database.reporting_errors():
            plans, phases, commits, rows, published = (
                self._database.execute(f"SELECT * FROM {table}").fetchall()
                for table in ("plan", "phase", "commits", "members", "published")
            )
        number, clients = published[0] if published else (NO_ROUND, b"")
        self.published = number, ClientSet(clients)
        plan = Plan.from_bytes(plans[0][0]) if plans else Plan()
        self._serial = commits[0][0] if commits else 0
        self._room = plan.room_at(self._id, self._job.max_clients)
        funnel = None
        if plan.number != NO_ROUND:
            funnel = Funnel(self._job.round(plan.number, plan.context))
            if commits:
                members = np.frombuffer(b"".join(row[1] for row in rows), f"S{MEMBER_BYTES}")
                cohort = Cohort(funnel.round.id, np.sort(members).tobytes())
                funnel.merge(MaskedSum(cohort, self._read_sum(commits[0][1])))
        self.clients = 0 if funnel is None else funnel.clients
        self.children = frozenset(child for child, _ in rows if child is not None)
        self.phase, self.detail = (
            (Phase(phases[0][0]), phases[0][1]) if phases else (Phase.IDLE, "")
        )
        self.plan, self._funnel = plan, funnel

    def _read_sum(self, checksums: bytes) -> torch.Tensor:
        path, words = self._sum_file(self._serial), ops.zero_words(self._job.words, "cpu")
        with self._reporting_errors(), path.open("rb") as file:
            file.readinto(words.numpy().data)
        if _CHECKSUMS.pack(*ops.fold(words)) != checksums:
            raise StoreError(f"{path} is damaged; delete {self._folder}, and lose its open round")
        return words

    def _claim(self) -> bytes:
        owner = (self._job.digest, self._id)
        with self._database.transaction():
            found = self._database.execute("SELECT * FROM owner").fetchone()
            if found is None:
                found = (*owner, os.urandom(16))
                self._database.execute("INSERT INTO owner VALUES (?, ?, ?)", *found)
        if found[:2] != owner:
            raise StoreError(f"{self._folder} is of another job or funnel; name a new folder")
        return bytes(found[2])

    def _sum_file(self, serial: int) -> Path:
        return self._folder / f"sum-{serial % 2}"

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot use the funnel's store {self._folder}: {error.strerror}. Check the path, "
                "its permissions and the free space."
            ) from error

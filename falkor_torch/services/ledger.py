"""A funnel's round on the disk.

The sum is written whole, to two files in turn, and an SQLite commit then says which one counts and
who is in it. So the disk holds two vectors however many clients there are, and a crash at any point
leaves the last commit.
"""

import fcntl
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from falkor_torch import ops, wire
from falkor_torch.aggregation import Cohort, Funnel, Job, MaskedSum, Upload
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.cohort import MEMBER_BYTES
from falkor_torch.aggregation.round_id import MAX_NUMBER
from falkor_torch.errors import FalkorError, ProtocolError, StoreError
from falkor_torch.network.refusals import BusyError, ForbiddenError, GoneError, MovedOnError
from falkor_torch.services.checked_files import CheckedFiles, DamagedError
from falkor_torch.services.notices import NO_ROUND, Phase, Places, Plan, Receipt
from falkor_torch.services.receipts import Receipts
from falkor_torch.services.store_schema import schema
from falkor_torch.storage import files
from falkor_torch.storage.database import Database
from falkor_torch.wire import Buffer

_CHECKSUMS = struct.Struct("<qq")
NOT_A_READER = "a result is only for the coordinator, and the clients admitted to its round"
_ROUND_TABLES = ("plan", "phase", "commits", "members", "abstentions", "places")
_LOADED_TABLES = ("plan", "phase", "commits", "members", "abstentions", "published", "receipts")


class ChildSum(NamedTuple):
    """What a child hands in."""

    child: bytes
    total: MaskedSum


class Publication(NamedTuple):
    """The result file's round, the clients that were admitted to it, and its hash."""

    number: int = NO_ROUND
    readers: ClientSet = ClientSet()
    digest: bytes = b""


class Ledger:
    """One thread at a time may call its methods. Its attributes show only what is on the disk.

    Attributes:
        clients: How many are in the sum.
        abstentions: The nonces of the clients that have abstained here.
        children: Those whose sums are in it.
        token: Tells this store from that of a second funnel with the same identity.
        published: What the result file is.
    """

    def __init__(self, folder: Path, job: Job, funnel: bytes) -> None:
        self.model_file = folder / "model"
        self.result_file = folder / "result"
        self._folder = folder
        self._job = job
        self._id = funnel
        self._funnel: Funnel | None = None
        self._serial = 0
        self.plan = Plan()
        self.abstentions: dict[bytes, bytes] = {}
        self._cure = f"delete the folder {folder}, and lose its open round"
        self._files = CheckedFiles()
        self.children: frozenset[bytes] = frozenset()
        with self._reporting_errors(), ExitStack() as held:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(folder, os.O_RDONLY)
            held.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(f"another funnel is using {folder}; give each its own") from None
            with self._reporting_damage():
                tables = schema(self.result_file, job.max_clients, self._cure)
                self._database = Database(folder / "funnel.sqlite", tables)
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

    @property
    def is_loaded(self) -> bool:
        """Whether a round's sum is in memory."""
        return self._funnel is not None

    def nonce_of(self, client: bytes) -> bytes | None:
        """Return the nonce of a client's upload. Any thread may ask, unless that is in `add`."""
        funnel = self._funnel
        if funnel is None and self.plan.number != NO_ROUND:
            raise BusyError("the funnel is reading its store")
        return self.abstentions.get(client) or (None if funnel is None else funnel.nonce_of(client))

    def receipt(self, client: bytes, number: int) -> Receipt:
        """Tell whether a round, which takes no more uploads or sums, has a client."""
        if number != self.plan.number:
            return self._receipts.of(client, number)
        self.recover()
        return Receipt(nonce=self.nonce_of(client))

    def begin(self, plan: Plan, model: Buffer) -> None:
        """Open a round in place of the last."""
        with self._reporting_errors():
            files.write_whole(self.model_file, [model], replace=True)
        self._funnel = None
        with self._database.transaction():
            self._keep_receipts(plan.number)
            for table in _ROUND_TABLES:
                self._database.execute(f"DELETE FROM {table}")
            self._database.execute("INSERT INTO plan VALUES (?)", plan.to_bytes())
            self._database.execute("INSERT INTO phase VALUES (?, '')", Phase.OPEN)
        self._load()

    def check_room(self, size: int) -> None:
        """Raise `StoreError` unless the store would take a commit and `size` more bytes."""
        with self._reporting_errors(), tempfile.TemporaryFile(dir=self._folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            self.enter(self.phase, self.detail)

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
        rows: list[tuple[bytes | None, bytes]] = []
        abstentions: dict[bytes, bytes] = {}
        for item in group:
            try:
                if isinstance(item, ChildSum):
                    funnel.merge(item.total)
                    rows.append((item.child, item.total.cohort.members))
                elif item.abstains:
                    abstentions[item.client] = item.nonce
                else:
                    rows += self._fold(funnel, item)
                outcomes.append(None)
            except ProtocolError as error:
                outcomes.append(error)
        try:
            if rows or abstentions:
                self._commit(funnel, rows, abstentions)
        except StoreError:
            self._funnel = None  # it has more than the disk does
            raise
        return outcomes

    def allot(self, number: int, leaf: bytes, wanted: Places) -> Places:
        """Set a leaf's part of `max_clients` to what it wants, or to all that the others leave.

        The serial keeps a delayed request from undoing a later one.
        """
        if number != self.plan.number:
            raise MovedOnError(f"round {number} is over")
        with self._database.transaction():
            serial, others = self._database.execute(
                "SELECT coalesce((SELECT serial FROM places WHERE leaf = ?), 0),"
                " coalesce((SELECT sum(count) FROM places WHERE leaf != ?), 0)",
                leaf,
                leaf,
            ).fetchone()
            if wanted.serial != serial or wanted.count is None:
                return Places(serial=serial, count=None)
            room = self._job.max_clients - others
            count = min(wanted.count, room)
            self._database.execute("REPLACE INTO places VALUES (?, ?, ?)", leaf, serial + 1, count)
        return Places(serial=serial + 1, count=count, are_all_taken=count == room)

    def total(self) -> MaskedSum:
        """Close the sum."""
        return self._intact_funnel().close()

    def publish(self, result: Sequence[Buffer]) -> None:
        """Keep the round's result in place of the last."""
        published = Publication(self.plan.number, self.plan.clients, wire.sha256(result))
        # The row goes first, so that the last result's readers never have a claim to this file.
        with self._database.transaction():
            self._database.execute("DELETE FROM published")
            row = published.number, published.readers.packed, published.digest
            self._database.execute("INSERT INTO published VALUES (?, ?, ?)", *row)
        self.published = published
        with self._reporting_errors():
            files.write_whole(self.result_file, result, replace=True)

    def open_model(self, number: int) -> BinaryIO:
        """Open a round's model, if it is whole."""
        if number != self.plan.number:
            raise MovedOnError(f"round {number} is over")
        cure = f"cancel round {number} if it is still running, and open another"
        return self._files.open(self.model_file, self.plan.context, cure)

    def open_result(self, number: int, client: bytes | None) -> tuple[BinaryIO, bytes]:
        """Open a round's result, for a client or else the coordinator. Return its hash too."""
        latest, readers, digest = self.published
        if latest < number:
            raise GoneError(f"round {number} failed, and has no result")
        if latest > number:
            raise GoneError(f"the root keeps only its latest result, of round {latest}")
        if client is not None and client not in readers:
            raise ForbiddenError(NOT_A_READER)
        cure = f"the result of round {number} is lost, so open another round"
        return self._files.open(self.result_file, digest, cure), digest

    def recover(self) -> None:
        """Read the sum back, if a commit has failed."""
        if not self.is_loaded:
            self._load()

    def close(self) -> None:
        """Release the folder."""
        self._held.close()

    def _fold(self, funnel: Funnel, upload: Upload) -> list[tuple[bytes | None, bytes]]:
        before = funnel.clients
        if before >= self._job.max_clients and funnel.nonce_of(upload.client) is None:
            raise GoneError(f"round {self.plan.number} is full; take part in the next one")
        funnel.add(upload)
        return [(None, upload.client + upload.nonce)] * (funnel.clients - before)

    def _commit(
        self,
        funnel: Funnel,
        rows: list[tuple[bytes | None, bytes]],
        abstentions: dict[bytes, bytes],
    ) -> None:
        serial = self._serial + bool(rows)
        if rows:
            with self._reporting_errors(), self._sum_file(serial).open("r+b") as file:
                file.write(funnel.words.numpy().data)
                file.flush()
                os.fdatasync(file.fileno())
        with self._database.transaction():
            if rows:
                checksums = _CHECKSUMS.pack(*ops.fold(funnel.words))
                self._database.execute("DELETE FROM commits")
                self._database.execute("INSERT INTO commits VALUES (?, ?)", serial, checksums)
            for row in rows:
                self._database.execute("INSERT INTO members VALUES (?, ?)", *row)
            for abstention in abstentions.items():
                self._database.execute("INSERT INTO abstentions VALUES (?, ?)", *abstention)
        self._serial, self.clients = serial, funnel.clients
        self.abstentions |= abstentions
        self.children |= {child for child, _ in rows if child is not None}

    def _keep_receipts(self, next_round: int) -> None:
        """Only the root knows who was counted, as a sum may never have reached it."""
        if self._job.coordinator is None or self._job.coordinator.id != self._id:
            return
        rows = self._database.execute("SELECT members FROM members")
        receipts = self._receipts.after(self.plan.number, b"".join(row[0] for row in rows))
        # Skipped numbers may be rounds that a lost or restored store has forgotten.
        follows_on = self.plan.number != NO_ROUND and next_round == self.plan.number + 1
        since = receipts.since if follows_on else next_round
        self._database.execute("DELETE FROM receipts")
        self._database.execute("INSERT INTO receipts VALUES (?, ?)", since, receipts.packed)

    def _intact_funnel(self) -> Funnel:
        self.recover()
        if self._funnel is None:
            raise GoneError("no round has been opened")
        return self._funnel

    def _load(self) -> None:
        with self._database.reporting_errors():
            plans, phases, commits, rows, abstentions, published, receipts = (
                self._database.execute(f"SELECT * FROM {table}").fetchall()
                for table in _LOADED_TABLES
            )
        with self._reporting_damage():
            self.published = Publication()
            for number, readers, digest in published:
                self.published = Publication(number, ClientSet(readers), digest)
            self._receipts = Receipts(*receipts[0]) if receipts else Receipts(MAX_NUMBER)
            plan = Plan.from_bytes(plans[0][0]) if plans else Plan()
            self._serial = commits[0][0] if commits else 0
            funnel = None
            if plan.number != NO_ROUND:
                funnel = Funnel(plan.round_of(self._job))
                if commits or rows:
                    members = np.frombuffer(b"".join(row[1] for row in rows), f"S{MEMBER_BYTES}")
                    cohort = Cohort(funnel.round.id, np.sort(members).tobytes())
                    funnel.merge(MaskedSum(cohort, self._read_sum(commits[0][1])))
            phase, self.detail = phases[0] if phases else (Phase.IDLE, "")
            self.phase = Phase(phase)
        self.clients = 0 if funnel is None else funnel.clients
        self.abstentions = dict(abstentions)
        self.children = frozenset(child for child, _ in rows if child is not None)
        self.plan, self._funnel = plan, funnel

    def _read_sum(self, checksums: bytes) -> torch.Tensor:
        path, words = self._sum_file(self._serial), ops.zero_words(self._job.words, "cpu")
        with self._reporting_errors(), path.open("rb") as file:
            file.readinto(words.numpy().data)
        if _CHECKSUMS.pack(*ops.fold(words)) != checksums:
            raise DamagedError(f"{path} is damaged; {self._cure}")
        return words

    def _claim(self) -> bytes:
        owner = (self._job.digest, self._id)
        with self._database.transaction():
            found = self._database.execute("SELECT * FROM owner").fetchone()
            if found is None:
                if self.model_file.exists():  # which only a claimed store writes
                    raise StoreError(f"{self._folder} has lost its database; {self._cure}")
                found = (*owner, os.urandom(16))
                self._database.execute("INSERT INTO owner VALUES (?, ?, ?)", *found)
        if found[:2] != owner:
            raise StoreError(f"{self._folder} is of another job or funnel; name a new folder")
        return bytes(found[2])

    def _sum_file(self, serial: int) -> Path:
        return self._folder / f"sum-{serial % 2}"

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        """Rows can make no sense if they were damaged before the seal, or since its check."""
        try:
            yield
        except (ProtocolError, ValueError, TypeError, IndexError) as error:
            raise DamagedError(f"the funnel's database is damaged; {self._cure}") from error

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot use the funnel's store {self._folder}: {error.strerror}. Check the path, "
                "its permissions and the free space."
            ) from error

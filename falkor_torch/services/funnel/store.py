"""A funnel's folder: its events in SQLite, and its words, model and result in files.

An upload's file becomes a term of the sum by the commit that counts it. Terms are later merged, by
writing their sum to the other of two files and committing that. So a crash at any point leaves the
last commit. The uploads of a small job are merged within their own commit, with one sync for all.
"""

import fcntl
import os
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from falkor_torch import ops
from falkor_torch.aggregation import Job
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.round_id import MAX_NUMBER
from falkor_torch.errors import ProtocolError, StoreError
from falkor_torch.services.funnel.events import (
    Abstained,
    Allotted,
    Counted,
    Event,
    Moved,
    Opened,
    Published,
)
from falkor_torch.services.funnel.receipts import Receipts
from falkor_torch.services.funnel.schema import schema
from falkor_torch.services.funnel.sums import StoredSum
from falkor_torch.services.messages import Phase, Plan
from falkor_torch.services.stage import Staged
from falkor_torch.storage import files, space
from falkor_torch.storage.blobs import DamagedError
from falkor_torch.storage.database import Database

_WORD_TABLES = ("commits", "terms")
_ROUND_TABLES = ("plan", "phase", "members", "abstentions", "places", "receipts", *_WORD_TABLES)


class FunnelStore:
    """One thread at a time may write.

    Attributes:
        token: Tells this store from that of a second funnel with the same identity.
        history: The events that it held when it was opened.
        uploads: The folder of uploads and children's sums, whole or on their way.
        incoming: That of the next round's model, on its way.
        unmasking: That of the root's work on a result, which it leaves in `draft_result`.
    """

    def __init__(self, folder: Path, job: Job, funnel: bytes) -> None:
        self.folder = folder
        self.model_file, self.result_file = folder / "model", folder / "result"
        self.uploads, self.incoming, self.unmasking = (
            folder / name for name in ("uploads", "incoming", "unmasking")
        )
        self.draft_result = self.unmasking / "result"
        self._job = job
        self._cure = f"delete the folder {folder}, and lose its open round"
        self._serial = 0
        self._merged: list[Staged] = []  # none, or the one in a sum file
        self._unmerged: list[Staged] = []
        self._seal_before_failure: bytes | None = None
        with files.reporting_errors(folder), ExitStack() as held:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.callback(os.close, _claim_folder(folder))
            with self._reporting_damage():
                tables = schema(self.result_file, job.max_clients, self._cure)
                self._database = Database(folder / "funnel.sqlite", tables)
                held.callback(self._database.close)
                self.token = self._claim_database(funnel)
                self.history = self._read_events()
            self._prepare_folder()
            self._held = held.pop_all()

    @property
    def unmerged(self) -> list[Path]:
        """The files among the `uploads` that are terms of the sum."""
        return [term.path for term in self._unmerged]

    @property
    def merges_at_once(self) -> bool:
        """Whether an upload is copied as it is counted, and so need not be on the disk before."""
        return len(self._job.sections) == 1

    def sum(self, most_unmerged: int | None = None) -> StoredSum:
        """Return the sum as it is now, or that of its oldest terms."""
        return self._sum_of(self._unmerged[:most_unmerged])

    def next_sum_file(self) -> Path:
        """Return the one of the two that holds nothing that counts."""
        return self._sum_file(self._serial + 1)

    def write(self, events: Sequence[Event]) -> None:
        """Put events on the disk, all or none, and take over the files that they name."""
        self._check_failure_left_nothing()
        terms = [each.words for each in events if isinstance(each, Counted) and each.words]
        merged = None
        with files.reporting_errors(self.folder):
            if terms and self.merges_at_once:
                merged = self._sum_of([*self._unmerged, *terms]).write(self.next_sum_file())
            elif terms:
                files.sync_folder(self.uploads)
            for event in events:
                self._move_file_for(event)
        with self._transaction():
            for event in events:
                self._insert(event)
            if merged is not None:
                self._record_merge(merged, self._unmerged)
            for term in terms if merged is None else ():
                row = term.path.name, term.checksums.to_bytes()
                self._database.execute("INSERT INTO terms VALUES (?, ?)", *row)
        self._unmerged = [*self._unmerged, *terms]
        if merged is not None:
            self._note_merge(merged, self._unmerged)
        if any(map(ends_round, events)):
            self._serial, self._merged, self._unmerged = 0, [], []
            self._delete_words()

    def adopt(self, merged: Staged, old: StoredSum) -> None:
        """Let what `old.write(next_sum_file())` gave stand for its terms."""
        self._check_failure_left_nothing()
        terms = [term for term in old.terms if term not in self._merged]
        with self._transaction():
            self._record_merge(merged, terms)
        self._note_merge(merged, terms)

    def check_writable(self, size: int) -> None:
        """Raise `StoreError` unless the store would take a commit and `size` more bytes."""
        with space.reserving(self.folder, size), self._transaction():
            self._database.execute("UPDATE owner SET token = token")

    def close(self) -> None:
        """Release the folder."""
        self._held.close()

    def _sum_of(self, unmerged: Sequence[Staged]) -> StoredSum:
        return StoredSum([*self._merged, *unmerged], self._job.sections, self._cure)

    def _sum_file(self, serial: int) -> Path:
        return self.folder / f"sum-{serial % 2}"

    def _move_file_for(self, event: Event) -> None:
        """Each file is checked against its row's hash, so none is ever taken for another."""
        if isinstance(event, Opened):
            for model in self.incoming.glob(f"*-{event.plan.context.hex()}"):
                os.replace(model, self.model_file)
                files.sync_folder(self.folder)
        elif isinstance(event, Published):
            os.replace(self.draft_result, self.result_file)
            files.sync_folder(self.folder)

    def _insert(self, event: Event) -> None:
        execute = self._database.execute
        emptied = _ROUND_TABLES if isinstance(event, Opened) else _WORD_TABLES
        for table in emptied if ends_round(event) else ():
            execute(f"DELETE FROM {table}")
        match event:
            case Opened(plan, receipts):
                execute("INSERT INTO plan VALUES (?)", plan.to_bytes())
                execute("INSERT INTO phase VALUES (?, '')", Phase.OPEN)
                execute("INSERT INTO receipts VALUES (?, ?)", *receipts)
            case Moved():
                execute("DELETE FROM phase")
                execute("INSERT INTO phase VALUES (?, ?)", *event)
            case Counted(child, members):
                execute("INSERT INTO members VALUES (?, ?)", child, members)
            case Abstained():
                execute("INSERT INTO abstentions VALUES (?, ?)", *event)
            case Allotted():
                execute("REPLACE INTO places VALUES (?, ?, ?)", *event)
            case Published(number, readers, digest):
                execute("DELETE FROM published")
                execute("INSERT INTO published VALUES (?, ?, ?)", number, readers.packed, digest)

    def _record_merge(self, merged: Staged, terms: Sequence[Staged]) -> None:
        execute = self._database.execute
        execute("DELETE FROM commits")
        execute("INSERT INTO commits VALUES (?, ?)", self._serial + 1, merged.checksums.to_bytes())
        for term in terms:
            execute("DELETE FROM terms WHERE name = ?", term.path.name)

    def _note_merge(self, merged: Staged, terms: Sequence[Staged]) -> None:
        self._serial, self._merged = self._serial + 1, [merged]
        self._unmerged = [term for term in self._unmerged if term not in terms]
        files.discard(term.path for term in terms)

    def _delete_words(self) -> None:
        files.discard(self.unmasking.glob("*"))
        space.discard_without_waiting(self.uploads.glob("*"))
        if not self.merges_at_once:  # for a small job, keeping their blocks saves time
            for serial in (0, 1):
                with suppress(OSError):
                    os.truncate(self._sum_file(serial), 0)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._database.transaction():
            self._seal_before_failure = self._database.seal()
            yield
        self._seal_before_failure = None

    def _check_failure_left_nothing(self) -> None:
        """A commit that fails in its last sync may be in the file all the same."""
        if self._seal_before_failure and self._seal_before_failure != self._database.seal():
            raise StoreError(f"the disk of {self.folder} failed in a commit; restart the funnel")

    def _claim_database(self, funnel: bytes) -> bytes:
        owner = (self._job.digest, funnel)
        with self._database.transaction():
            found = self._database.execute("SELECT * FROM owner").fetchone()
            if found is None:
                if self.model_file.exists():  # which only a claimed store writes
                    raise StoreError(f"{self.folder} has lost its database; {self._cure}")
                found = (*owner, os.urandom(16))
                self._database.execute("INSERT INTO owner VALUES (?, ?, ?)", *found)
        if found[:2] != owner:
            raise StoreError(f"{self.folder} is of another job or funnel; name a new folder")
        return bytes(found[2])

    def _read_events(self) -> list[Event]:
        with self._database.reporting_errors():
            rows = {
                table: self._database.execute(f"SELECT * FROM {table}").fetchall()
                for table in (*_ROUND_TABLES, "published")
            }
        for self._serial, checksums in rows["commits"]:
            self._merged = [
                Staged(self._sum_file(self._serial), ops.Checksums.from_bytes(checksums))
            ]
        for name, checksums in rows["terms"]:
            self._unmerged.append(Staged(self.uploads / name, ops.Checksums.from_bytes(checksums)))
        receipts = Receipts(*rows["receipts"][0]) if rows["receipts"] else Receipts(MAX_NUMBER)
        return [
            *(Published(n, ClientSet(readers), digest) for n, readers, digest in rows["published"]),
            *(Opened(Plan.from_bytes(plan), receipts) for (plan,) in rows["plan"]),
            *(Counted(*row) for row in rows["members"]),
            *(Abstained(*row) for row in rows["abstentions"]),
            *(Allotted(*row) for row in rows["places"]),
            *(Moved(Phase(phase), detail) for phase, detail in rows["phase"]),
        ]

    def _prepare_folder(self) -> None:
        """A large sum is checked only as it is used, or the funnel would stay away for long."""
        for draft in self.folder.rglob(".unfinished-*"):
            shutil.rmtree(draft)
        for folder in (self.uploads, self.incoming, self.unmasking):
            folder.mkdir(mode=0o700, exist_ok=True)
        if self.history and ends_round(self.history[-1]):
            self._merged, self._unmerged = [], []
            self._delete_words()
        for serial in (0, 1):
            self._sum_file(serial).touch(mode=0o600)
        files.sync_folder(self.folder)
        files.sync_folder(self.folder.parent)
        if self.merges_at_once:
            self.sum().check()
        self.sum().check_sizes()

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        """Rows can make no sense if they were damaged before the seal, or since its check."""
        try:
            yield
        except (ProtocolError, ValueError, TypeError, IndexError, struct.error) as error:
            raise DamagedError(f"the funnel's database is damaged; {self._cure}") from error


def ends_round(event: Event) -> bool:
    """Tell whether an event leaves no use for the words so far."""
    return isinstance(event, Opened) or (isinstance(event, Moved) and not event.phase.is_running)


def _claim_folder(folder: Path) -> int:
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise StoreError(f"another funnel is using {folder}; give each its own") from None
    return lock

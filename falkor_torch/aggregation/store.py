"""What a server must not forget: its clients' secrets, and the cohort of each round it answered."""

import hmac
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from falkor_torch.aggregation.key_table import KeyTable
from falkor_torch.errors import ProtocolError, StoreError

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"FLKR")
_LOCK_WAIT_SECONDS = 60
_SCHEMA = (
    """CREATE TABLE enrolments (
        serial INTEGER PRIMARY KEY AUTOINCREMENT,
        job BLOB NOT NULL, server BLOB NOT NULL, client BLOB NOT NULL, secret BLOB NOT NULL,
        UNIQUE (client, job, server))""",
    """CREATE TABLE answers (
        job BLOB NOT NULL, server BLOB NOT NULL, round INTEGER NOT NULL, cohort BLOB NOT NULL,
        PRIMARY KEY (job, server, round)) WITHOUT ROWID""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)


class Store:
    """One server's part, for one job, of an SQLite file that threads and processes may share.

    With no path it lives in memory.
    """

    def __init__(self, path: Path | None, job_digest: bytes, server: bytes) -> None:
        self._path = path
        self._owner = (job_digest, server)
        self._lock = threading.RLock()
        self._table = KeyTable()
        self._last_serial_in_table = 0
        with self._reporting_errors():
            if path is not None and not path.exists():
                path.touch(mode=0o600)  # SQLite would let everyone read it
            self._database = sqlite3.connect(
                path or ":memory:",
                timeout=_LOCK_WAIT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            weakref.finalize(self, self._database.close)
            # With a rollback journal and not a write-ahead log, the one file holds every commit.
            self._database.execute("PRAGMA synchronous = EXTRA")
        with self._transaction():
            self._create_or_check()

    def add_secrets(self, enrolments: Iterable[tuple[bytes, bytes]]) -> None:
        """Keep pairs of client id and secret, all or none. A client's secret never changes."""
        with self._transaction():
            for client, secret in enrolments:
                known = self._database.execute(
                    "SELECT secret FROM enrolments WHERE job = ? AND server = ? AND client = ?",
                    (*self._owner, client),
                ).fetchone()
                if known is None:
                    self._database.execute(
                        "INSERT INTO enrolments (job, server, client, secret) VALUES (?, ?, ?, ?)",
                        (*self._owner, client, secret),
                    )
                elif not hmac.compare_digest(known[0], secret):
                    raise ProtocolError(
                        f"client {client.hex()} is already enrolled with another secret; "
                        "it needs a new identity"
                    )

    def secrets_of(self, ids: NDArray[np.bytes_]) -> NDArray[np.uint8]:
        """Return a row for each client, or refuse one that is not enrolled."""
        with self._reporting_errors():
            (newest,) = self._database.execute("SELECT max(serial) FROM enrolments").fetchone()
            if (newest or 0) > self._last_serial_in_table:
                self._table.extend(
                    self._database.execute(
                        "SELECT client, secret FROM enrolments"
                        " WHERE job = ? AND server = ? AND serial > ? AND serial <= ?",
                        (*self._owner, self._last_serial_in_table, newest),
                    )
                )
                self._last_serial_in_table = newest
            return self._table.secrets_of(ids)

    def commit_to_cohort(self, round_number: int, cohort_digest: bytes) -> bytes:
        """Return the first cohort given for a round, once that is on the disk."""
        key = (*self._owner, round_number)
        with self._transaction():
            self._database.execute(
                "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)", (*key, cohort_digest)
            )
            first: bytes = self._database.execute(
                "SELECT cohort FROM answers WHERE job = ? AND server = ? AND round = ?", key
            ).fetchone()[0]
        return first

    def close(self) -> None:
        """Release the file."""
        with self._lock:
            self._database.close()

    def _create_or_check(self) -> None:
        application, version, tables = self._database.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (application, version, tables) == (0, 0, 0):
            if self._path is not None:
                os.chmod(self._path, 0o600)  # it may have been made empty by someone else
            for statement in _SCHEMA:
                self._database.execute(statement)
        elif application != _APPLICATION_ID:
            raise StoreError(f"{self._path} is another program's database; name a new file")
        elif version != VERSION:
            raise StoreError(
                f"{self._path} has format version {version}, and this falkor_torch reads "
                f"version {VERSION}; upgrade it"
            )

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._reporting_errors(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.ProgrammingError as error:
            raise StoreError("this server has been closed; start a new one") from error
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"cannot use the store {self._path or 'in memory'}: {error}. Check the path, its "
                "permissions and the free space. If the file is lost or damaged, start a new job."
            ) from error

"""SQLite files that are private, versioned and durable at every commit."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from falkor_torch.errors import StoreError

_LOCK_WAIT_SECONDS = 60


class Schema(NamedTuple):
    """A kind of database: four bytes that mark its files, its version, and its tables."""

    mark: bytes
    version: int
    statements: Sequence[str]
    if_lost: str = "start a new job"


class Database:
    """A file that threads and processes may share. With no path it lives in memory."""

    def __init__(self, path: Path | None, schema: Schema) -> None:
        self._path = path
        self._if_lost = schema.if_lost
        self._lock = threading.RLock()
        with self.reporting_errors():
            if path is not None and not path.exists():
                path.touch(mode=0o600)  # SQLite would let everyone read it
            self._connection = sqlite3.connect(
                path or ":memory:",
                timeout=_LOCK_WAIT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            weakref.finalize(self, self._connection.close)
            # With a rollback journal and not a write-ahead log, the one file holds every commit.
            self._connection.execute("PRAGMA synchronous = EXTRA")
        with self.transaction():
            self._create_or_check(schema)

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        """Run a statement, inside `transaction` or `reporting_errors`."""
        return self._connection.execute(statement, values)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep all the writes inside, or none."""
        with self.reporting_errors(), self._connection:
            self.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Keep other threads out, and turn a failure of the disk into a `StoreError`."""
        try:
            with self._lock:
                yield
        except sqlite3.ProgrammingError as error:
            raise StoreError("the store has been closed; open it again") from error
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"cannot use the store {self._path or 'in memory'}: {error}. Check the path, its "
                f"permissions and the free space. If the file is lost or damaged, {self._if_lost}."
            ) from error

    def close(self) -> None:
        """Release the file."""
        with self._lock:
            self._connection.close()

    def _create_or_check(self, schema: Schema) -> None:
        mark, version, tables = self.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (mark, version, tables) == (0, 0, 0):
            if self._path is not None:
                os.chmod(self._path, 0o600)  # it may have been made empty by someone else
            for statement in schema.statements:
                self.execute(statement)
            self.execute(f"PRAGMA application_id = {int.from_bytes(schema.mark)}")
            self.execute(f"PRAGMA user_version = {schema.version}")
        elif mark != int.from_bytes(schema.mark):
            raise StoreError(f"{self._path} is another program's database; name a new file")
        elif version != schema.version:
            raise StoreError(
                f"{self._path} has format version {version}, and this falkor_torch reads "
                f"version {schema.version}; upgrade it"
            )

"""SQLite files that are private, versioned, sealed against damage, and durable at every commit."""

import functools
import hashlib
import itertools
import operator
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

from falkor_torch.errors import StoreError

Migration: TypeAlias = Sequence[str] | Callable[["Database"], None]

_LOCK_WAIT_SECONDS = 60
_FIRST_SEALED_VERSION = 2
_SEAL_BYTES = 32
_CACHE_KB = 32_768  # the check of an index reads it out of order


class Schema(NamedTuple):
    """A kind of database.

    Attributes:
        mark: Four bytes that mark its files.
        migrations: The steps from an empty file to today's tables, as statements or functions. A
            file's version is how many it has had, so a released step never changes.
        if_lost: The cure for a damaged file.
        unsealed: Tables whose rows carry checks of their own.
    """

    mark: bytes
    migrations: Sequence[Migration]
    if_lost: str
    unsealed: Collection[str] = ()


class Database:
    """A file that threads and processes may share. With no path it lives in memory.

    The table `seal` holds the XOR of a hash of every row. Triggers keep it up to date, and opening
    the file checks it.

    Attributes:
        is_new: Whether the file was missing or empty.
    """

    def __init__(self, path: Path | None, schema: Schema) -> None:
        self._path = path
        self._schema = schema
        self._lock = threading.RLock()
        with self.reporting_errors(), ExitStack() as on_failure:
            if path is not None and not path.exists():
                path.touch(mode=0o600)  # SQLite would let everyone read it
            self._connection = sqlite3.connect(
                path or ":memory:",
                timeout=_LOCK_WAIT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            on_failure.callback(weakref.finalize(self, self._connection.close))
            self._connection.create_function("toggle", 2, _toggle)
            # With a rollback journal and not a write-ahead log, the one file holds every commit.
            self.execute("PRAGMA synchronous = EXTRA")
            self.execute("PRAGMA recursive_triggers = ON")  # for the row that REPLACE deletes
            self.execute("PRAGMA temp_store = MEMORY")
            self.execute(f"PRAGMA cache_size = -{_CACHE_KB}")
            with self.transaction():
                version = self._checked_version()
                self.is_new = version == 0
                if version < len(schema.migrations):
                    self._migrate(version)
                self._keep_sealed()
            on_failure.pop_all()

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
        except UnicodeDecodeError:  # of SQLite's own complaint, which quotes the damage
            raise self.damaged() from None
        except (sqlite3.Error, OSError) as error:
            if str(error).startswith("Could not decode"):  # and quotes what may be a secret
                raise self.damaged() from None
            raise StoreError(
                f"cannot use the store {self._path or 'in memory'}: {error}. Check the path, its "
                "permissions and the free space. If the file is lost or damaged, "
                f"{self._schema.if_lost}."
            ) from error

    def check_indexes(self, table: str) -> None:
        """Refuse a table whose indexes and rows differ. Opening does that for the sealed ones."""
        if self.execute(f'PRAGMA integrity_check("{table}")').fetchone() != ("ok",):
            raise self.damaged()

    def seal(self) -> bytes:
        """Return what changes with every sealed row."""
        with self.reporting_errors():
            return bytes(self.execute("SELECT hash FROM seal").fetchone()[0])

    def damaged(self) -> StoreError:
        """Return the error for a file that fails a check."""
        return StoreError(f"the store {self._path} is damaged; {self._schema.if_lost}")

    def close(self) -> None:
        """Release the file."""
        with self._lock:
            self._connection.close()

    def _checked_version(self) -> int:
        mark, version, tables = self.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (mark, version, tables) == (0, 0, 0):
            if self._path is not None:
                os.chmod(self._path, 0o600)  # it may have been made empty by someone else
            return 0
        if mark != int.from_bytes(self._schema.mark):
            raise StoreError(f"{self._path} is another program's database; name a new file")
        if version > (newest := len(self._schema.migrations)):
            raise StoreError(
                f"{self._path} has format version {version}, and this falkor_torch reads up to "
                f"version {newest}; upgrade it"
            )
        if version < 1 or self.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise self.damaged()
        for table in self._sealed_tables():
            self.check_indexes(table)
        if version >= _FIRST_SEALED_VERSION:
            seals = self.execute("SELECT hash FROM seal").fetchall()
            if seals != [(self._hash_of_rows(),)]:
                raise self.damaged()
        return int(version)

    def _migrate(self, version: int) -> None:
        for migration in self._schema.migrations[version:]:
            if callable(migration):
                migration(self)
            else:
                for statement in migration:
                    self.execute(statement)
        self.execute("CREATE TABLE IF NOT EXISTS seal (hash BLOB NOT NULL)")
        self.execute("DELETE FROM seal")
        self.execute("INSERT INTO seal VALUES (?)", self._hash_of_rows())
        self.execute(f"PRAGMA application_id = {int.from_bytes(self._schema.mark)}")
        self.execute(f"PRAGMA user_version = {len(self._schema.migrations)}")

    def _hash_of_rows(self) -> bytes:
        queries = ["SELECT CAST(name || quote(sql) AS BLOB) FROM sqlite_master"]
        queries += [f'SELECT {self._row(t, "it")} FROM "{t}" AS it' for t in self._sealed_tables()]
        rows = (row for query in queries for (row,) in self.execute(query))
        return functools.reduce(operator.xor, map(_hash, rows)).to_bytes(_SEAL_BYTES)

    def _keep_sealed(self) -> None:
        events = {"INSERT": ["new"], "DELETE": ["old"], "UPDATE": ["old", "new"]}
        for table, (event, rows) in itertools.product(self._sealed_tables(), events.items()):
            updates = (f"UPDATE seal SET hash = toggle(hash, {self._row(table, r)});" for r in rows)
            self.execute(
                f'CREATE TEMP TRIGGER "{table} {event}" AFTER {event} ON main."{table}"'
                f" BEGIN {' '.join(updates)} END"
            )

    def _row(self, table: str, alias: str) -> str:
        """Return SQL for the bytes that stand for a row: each value's type, size and bytes."""
        names = self.execute("SELECT name FROM pragma_table_info(?)", table).fetchall()
        columns = [f'{alias}."{name}"' for (name,) in names]
        sizes = " || ".join(f"typeof({each}) || ifnull(length({each}), 0)" for each in columns)
        values = " || ".join(f"ifnull({each}, '')" for each in columns)
        return f"CAST('{table} ' || {sizes} || ' ' || {values} AS BLOB)"

    def _sealed_tables(self) -> set[str]:
        tables = self.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        return {name for (name,) in tables} - {"seal", "sqlite_sequence", *self._schema.unsealed}


def _hash(row: bytes) -> int:
    return int.from_bytes(hashlib.sha256(row).digest())


def _toggle(seal: bytes, row: bytes) -> bytes:
    """Put a row into a seal, or take it out."""
    return (int.from_bytes(seal) ^ _hash(row)).to_bytes(_SEAL_BYTES)

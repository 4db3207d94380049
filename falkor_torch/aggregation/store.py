"""What a server must not forget: its clients' secrets, and the cohort of each round it answered."""

import hmac
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.key_table import KeyTable
from falkor_torch.aggregation.step_store import _TABLES, Attempt
from falkor_torch.database import Database, Schema
from falkor_torch.errors import ProtocolError

_SCHEMA = Schema(
    b"FLKR",
    [
        (
            """CREATE TABLE enrolments (
            serial INTEGER PRIMARY KEY AUTOINCREMENT,
            job BLOB NOT NULL, server BLOB NOT NULL, client BLOB NOT NULL, secret BLOB NOT NULL,
            UNIQUE (client, job, server))""",
            """CREATE TABLE answers (
            job BLOB NOT NULL, server BLOB NOT NULL, round INTEGER NOT NULL, cohort BLOB NOT NULL,
            PRIMARY KEY (job, server, round)) WITHOUT ROWID""",
            """CREATE TABLE revocations (
            job BLOB NOT NULL, server BLOB NOT NULL, client BLOB NOT NULL,
            PRIMARY KEY (job, server, client)) WITHOUT ROWID""",
            """CREATE TABLE open_rounds (
            job BLOB NOT NULL, server BLOB NOT NULL, round INTEGER NOT NULL, clients BLOB NOT NULL,
            PRIMARY KEY (job, server))""",
        ),
        _TABLES,
    ],
    "start a new job",
    ["step_blocks"],
)


class Store:
    """One server's part, for one job, of an SQLite file that threads and processes may share.

    With no path it lives in memory.
    """

    def __init__(self, path: Path | None, job_digest: bytes, server: bytes) -> None:
        self._database = Database(path, _SCHEMA)
        self._owner = (job_digest, server)
        self._table = KeyTable()
        self._last_serial_in_table = 0

    def add_secrets(self, enrolments: Iterable[tuple[bytes, bytes]]) -> None:
        """Keep pairs of client id and secret, all or none. A client's secret never changes."""
        with self._database.transaction():
            for client, secret in enrolments:
                if self._select("1 FROM revocations", "AND client = ?", client):
                    raise ProtocolError(
                        f"client {client.hex()} has been revoked; it needs a new identity"
                    )
                known = self._select("secret FROM enrolments", "AND client = ?", client)
                if not known:
                    self._insert(
                        "INSERT INTO enrolments (job, server, client, secret)", client, secret
                    )
                elif not hmac.compare_digest(known[0], secret):
                    raise ProtocolError(
                        f"client {client.hex()} is already enrolled with another secret; "
                        "it needs a new identity"
                    )

    def secrets_of(self, ids: NDArray[np.bytes_]) -> NDArray[np.uint8]:
        """Return a row for each client, or refuse one that is not enrolled."""
        with self._database.reporting_errors():
            return self._current_table().secrets_of(ids)

    def enrolled(self) -> ClientSet:
        """Return every client that has a secret here, revoked or not."""
        with self._database.reporting_errors():
            return ClientSet(self._current_table().ids.tobytes())

    def revoke(self, clients: Iterable[bytes]) -> None:
        """Mark clients as revoked. Their secrets stay, for the rounds that they are already in."""
        with self._database.transaction():
            for client in clients:
                self._insert("INSERT OR IGNORE INTO revocations", client)

    def revoked(self) -> ClientSet:
        """Return the revoked clients."""
        return ClientSet.of(self._select("client FROM revocations"))

    def open_round(self, round_number: int, clients: ClientSet) -> None:
        """Record who may take part in a round, in place of the round that was open."""
        with self._database.transaction():
            self._insert("INSERT OR REPLACE INTO open_rounds", round_number, clients.packed)

    def admitted_to(self, round_number: int) -> ClientSet | None:
        """Return who may take part in a round, if it is the open one."""
        found = self._select("clients FROM open_rounds", "AND round = ?", round_number)
        return ClientSet(found[0]) if found else None

    def cohort_of(self, round_number: int) -> bytes | None:
        """Return the digest of the cohort for which a round was answered, if it was."""
        return next(iter(self._select("cohort FROM answers", "AND round = ?", round_number)), None)

    def commit_to_cohort(self, round_number: int, cohort_digest: bytes) -> bytes | None:
        """Return the first cohort given for a round, once that is on the disk."""
        with self._database.transaction():
            self._insert("INSERT OR IGNORE INTO answers", round_number, cohort_digest)
            return self.cohort_of(round_number)

    def rounds_answered(self) -> int:
        """Count the rounds that have a cohort."""
        return int(self._select("count(*) FROM answers")[0])

    def new_attempt(self) -> Attempt:
        """Start a release, and stop any that is under way."""
        return Attempt(self._database, self._owner)

    def close(self) -> None:
        """Release the file."""
        self._database.close()

    def _current_table(self) -> KeyTable:
        (newest,) = self._database.execute("SELECT max(serial) FROM enrolments").fetchone()
        if (newest or 0) > self._last_serial_in_table:
            self._table.extend(
                self._database.execute(
                    "SELECT client, secret FROM enrolments"
                    " WHERE job = ? AND server = ? AND serial > ? AND serial <= ?",
                    *(*self._owner, self._last_serial_in_table, newest),
                )
            )
            self._last_serial_in_table = newest
        return self._table

    def _select(self, column_from_table: str, condition: str = "", *values: object) -> list[bytes]:
        query = f"SELECT {column_from_table} WHERE job = ? AND server = ? {condition}"
        with self._database.reporting_errors():
            return [value for (value,) in self._database.execute(query, *self._owner, *values)]

    def _insert(self, into: str, *values: object) -> None:
        self._database.execute(f"{into} VALUES (?, ?{', ?' * len(values)})", *self._owner, *values)

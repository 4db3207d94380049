"""What a server keeps: its clients' secrets, whom it has revoked, and its answer to each round."""

import hmac
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.key_table import ROW_BYTES, KeyTable
from falkor_torch.aggregation.store_schema import SCHEMA
from falkor_torch.errors import ProtocolError
from falkor_torch.storage.database import Database

_ROWS_A_READ = 2**16


class AnswerRecord(NamedTuple):
    """All that it takes to give an answer again, bit for bit.

    Attributes:
        request: The digest of the cohort, or for work on shares of the total.
        noise_label: What the key of its noise is derived from.
        sampler: The version of the sampler that turns that key into noise.
    """

    request: bytes
    noise_label: bytes
    sampler: int


class Store:
    """One server's part, for one job, of an SQLite file that threads and processes may share.

    With no path it lives in memory.

    Attributes:
        database: Where a joint output keeps its own tables.
        owner: The job's digest and the server's id, which start each row.
    """

    _last_serial_in_table: int
    _checksum_of_table: int

    def __init__(self, path: Path | None, job_digest: bytes, server: bytes) -> None:
        self.database = Database(path, SCHEMA)
        self.is_durable, self.is_new = path is not None, self.database.is_new
        self.owner = (job_digest, server)
        self._forget_table()
        self._index_is_checked = False
        self._current_table()  # which checks the enrolments

    def add_secrets(self, enrolments: Iterable[tuple[bytes, bytes]]) -> None:
        """Keep pairs of client id and secret, all or none. A client's secret never changes."""
        with self.database.transaction():
            if not self._index_is_checked:  # nothing else uses it
                self.database.check_indexes("enrolments")
                self._index_is_checked = True
            before = checksum = self._enrolment_checksum()
            for client, secret in enrolments:
                known = self._select("shared_secret FROM enrolments", "AND client = ?", client)
                if not known:
                    self._insert(
                        "INSERT INTO enrolments (job, server, client, shared_secret)",
                        client,
                        secret,
                    )
                    checksum = zlib.crc32(client + secret, checksum)
                elif not hmac.compare_digest(known[0], secret):
                    raise ProtocolError(
                        f"client {client.hex()} is already enrolled with another secret; "
                        "it needs a new identity"
                    )
            if checksum != before:
                self._insert("REPLACE INTO enrolment_checksums", checksum)

    def secrets_of(self, ids: NDArray[np.bytes_]) -> NDArray[np.uint8]:
        """Return a row for each client, or refuse one that is not enrolled."""
        with self.database.reporting_errors():
            return self._current_table().secrets_of(ids)

    def enrolled(self) -> ClientSet:
        """Return every client that has a secret here, revoked or not."""
        with self.database.reporting_errors():
            return ClientSet(self._current_table().ids.tobytes())

    def revoke(self, clients: Iterable[bytes]) -> None:
        """Mark clients as revoked. Their secrets stay, for the rounds that they are already in."""
        with self.database.transaction():
            for client in clients:
                self._insert("INSERT OR IGNORE INTO revocations", client)

    def revoked(self) -> ClientSet:
        """Return the revoked clients."""
        return ClientSet.of(self._select("client FROM revocations"))

    def open_round(self, round_number: int, clients: ClientSet) -> None:
        """Record who may take part in a round, in place of the round that was open."""
        with self.database.transaction():
            self._insert("INSERT OR REPLACE INTO open_rounds", round_number, clients.packed)

    def admitted_to(self, round_number: int) -> ClientSet | None:
        """Return who may take part in a round, if it is the open one."""
        found = self._select("clients FROM open_rounds", "AND round = ?", round_number)
        return ClientSet(found[0]) if found else None

    def answer_to(self, round_number: int) -> AnswerRecord | None:
        """Return how a round was answered, if it was."""
        columns = f"{', '.join(AnswerRecord._fields)} FROM answers"
        rows = self._rows(columns, "AND round = ?", round_number)
        return AnswerRecord(*rows[0]) if rows else None

    def record(self, round_number: int, answer: AnswerRecord) -> AnswerRecord:
        """Return the first answer given for a round, once that is on the disk."""
        with self.database.transaction():
            self._insert("INSERT OR IGNORE INTO answers", round_number, *answer)
            return self.answer_to(round_number) or answer

    def count_answers(self, at_least: int) -> int:
        """Count the answers. If fewer are here than are known of, note the rest as lost."""
        with self.database.transaction():
            known = self._select("count(*) FROM answers")[0] + sum(
                self._select("answers FROM losses")
            )
            if known < at_least:
                self._insert("INSERT INTO losses", at_least - known)
            return max(int(known), at_least)

    def note_gap_before(self, round_number: int) -> None:
        """Note a possible loss, if rounds may have run between the last one here and this one."""
        with self.database.transaction():
            seen = self._select("round FROM answers")
            seen += self._select("round FROM open_rounds", "AND round != ?", round_number)
            if round_number > max(seen, default=-1) + 1:
                self._insert("INSERT INTO losses", 0)

    def is_whole(self) -> bool:
        """Tell whether nothing suggests that answers were forgotten."""
        return not self._select("1 FROM losses")

    def last_step(self) -> int:
        """Return the round of the last step that was finished here, or -1."""
        return int(max(self._select("finished_round FROM steps"), default=-1))

    def close(self) -> None:
        """Release the file."""
        self.database.close()

    def _current_table(self) -> KeyTable:
        with self.database.reporting_errors():
            # In one statement, as another process may be enrolling.
            newest, expected = self.database.execute(
                "SELECT (SELECT ifnull(max(serial), 0) FROM enrolments), ifnull(max(crc32), 0)"
                " FROM enrolment_checksums WHERE job = ? AND server = ?",
                *self.owner,
            ).fetchone()
            rows = b"".join(self._enrolments_between(self._last_serial_in_table, newest))
            if zlib.crc32(rows, self._checksum_of_table) != expected or len(rows) % ROW_BYTES:
                if self._last_serial_in_table == 0:
                    raise self.database.damaged()
                self._forget_table()  # the file may have been restored from a backup meanwhile
                return self._current_table()
            if rows:
                self._table.extend(rows)
            self._last_serial_in_table, self._checksum_of_table = newest, expected
            return self._table

    def _forget_table(self) -> None:
        self._table = KeyTable()
        self._last_serial_in_table = self._checksum_of_table = 0

    def _enrolments_between(self, after: int, last: int) -> Iterator[bytes]:
        while after < last:
            after, rows = self.database.execute(
                "SELECT ifnull(max(serial), ?4),"
                " CAST(group_concat(client || shared_secret, '') AS BLOB)"
                " FROM (SELECT * FROM enrolments WHERE job = ?1 AND server = ?2"
                " AND serial > ?3 AND serial <= ?4 ORDER BY serial LIMIT ?5)",
                *(*self.owner, after, last, _ROWS_A_READ),
            ).fetchone()
            yield rows or b""

    def _enrolment_checksum(self) -> int:
        return sum(self._select("crc32 FROM enrolment_checksums"))

    def _select(self, column_from_table: str, condition: str = "", *values: object) -> list[Any]:
        return [value for (value,) in self._rows(column_from_table, condition, *values)]

    def _rows(self, columns_from_table: str, condition: str, *values: object) -> list[Any]:
        query = f"SELECT {columns_from_table} WHERE job = ? AND server = ? {condition}"
        with self.database.reporting_errors():
            return self.database.execute(query, *self.owner, *values).fetchall()

    def _insert(self, into: str, *values: object) -> None:
        self.database.execute(f"{into} VALUES (?, ?{', ?' * len(values)})", *self.owner, *values)

"""The tables of a server's store, version by version."""

import zlib
from collections import defaultdict

from falkor_torch import labels
from falkor_torch.storage.database import Database, Schema

_VERSION_1 = (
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
)
_VERSION_2 = (
    # Version 1 made these two at a job's first release.
    """CREATE TABLE IF NOT EXISTS steps (
        job BLOB NOT NULL, server BLOB NOT NULL, attempt BLOB NOT NULL, steps INTEGER NOT NULL,
        finished BLOB NOT NULL, finished_round INTEGER NOT NULL,
        ready BLOB NOT NULL, ready_round INTEGER NOT NULL, PRIMARY KEY (job, server))""",
    """CREATE TABLE IF NOT EXISTS step_blocks (
        job BLOB NOT NULL, server BLOB NOT NULL, run BLOB NOT NULL, name TEXT NOT NULL,
        block INTEGER NOT NULL, checksum INTEGER NOT NULL, words BLOB NOT NULL,
        PRIMARY KEY (job, server, run, name, block))""",
    # So that an older release which still has the file open cannot enrol without the checksum.
    "ALTER TABLE enrolments RENAME COLUMN secret TO shared_secret",
    "ALTER TABLE answers RENAME COLUMN cohort TO request",
    "ALTER TABLE answers ADD COLUMN noise_label BLOB",
    "ALTER TABLE answers ADD COLUMN sampler INTEGER NOT NULL DEFAULT 1",
    # In the order of their serials. Sealing each row would slow a large server's start.
    """CREATE TABLE enrolment_checksums (
        job BLOB NOT NULL, server BLOB NOT NULL, crc32 INTEGER NOT NULL,
        PRIMARY KEY (job, server)) WITHOUT ROWID""",
    """CREATE TABLE losses (
        job BLOB NOT NULL, server BLOB NOT NULL, answers INTEGER NOT NULL)""",
)


def noise_label_of_version_1(job_digest: bytes, number: int) -> bytes:
    """Return what the noise of an answer in version 1 was drawn from."""
    return labels.NOISE_OF_VERSION_1 + job_digest + number.to_bytes(8)


def _to_version_2(database: Database) -> None:
    database.check_indexes("enrolments")  # the only check of them that version 1 has
    for statement in _VERSION_2:
        database.execute(statement)
    for job, number in database.execute("SELECT DISTINCT job, round FROM answers").fetchall():
        database.execute(
            "UPDATE answers SET noise_label = ? WHERE job = ? AND round = ?",
            *(noise_label_of_version_1(job, number), job, number),
        )
    checksums: defaultdict[tuple[bytes, bytes], int] = defaultdict(int)
    rows = "SELECT job, server, CAST(client || shared_secret AS BLOB) FROM enrolments"
    for job, server, row in database.execute(f"{rows} ORDER BY serial"):
        checksums[job, server] = zlib.crc32(row, checksums[job, server])
    for owner, checksum in checksums.items():
        database.execute("INSERT INTO enrolment_checksums VALUES (?, ?, ?)", *owner, checksum)


SCHEMA = Schema(
    b"FLKR",
    [_VERSION_1, _to_version_2],
    if_lost="move it away and start the server again. Its clients then enrol anew",
    unsealed=["enrolments", "step_blocks"],
)

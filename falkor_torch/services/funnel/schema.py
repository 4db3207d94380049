"""The tables of a funnel's store, and the steps from each version to the next."""

import contextlib
import functools
from pathlib import Path

from falkor_torch.errors import ProtocolError, StoreError
from falkor_torch.services.messages import Plan
from falkor_torch.services.tensor_files import ResultHead, TensorFile, digest_of
from falkor_torch.storage.blobs import FileBlob
from falkor_torch.storage.database import Database, Schema

_VERSION_1 = (
    "CREATE TABLE owner (job BLOB NOT NULL, funnel BLOB NOT NULL, token BLOB NOT NULL)",
    "CREATE TABLE plan (json BLOB NOT NULL)",
    "CREATE TABLE phase (phase TEXT NOT NULL, detail TEXT NOT NULL)",
    "CREATE TABLE commits (serial INTEGER PRIMARY KEY, checksums BLOB NOT NULL)",
    "CREATE TABLE members (child BLOB, members BLOB NOT NULL)",
    "CREATE TABLE published (round INTEGER NOT NULL, clients BLOB NOT NULL)",
)
_VERSION_2 = (
    "CREATE TABLE abstentions (client BLOB NOT NULL, nonce BLOB NOT NULL)",
    "CREATE TABLE places (leaf BLOB PRIMARY KEY, serial INTEGER NOT NULL, count INTEGER NOT NULL)",
    "CREATE TABLE receipts (since INTEGER NOT NULL, packed BLOB NOT NULL)",
    "ALTER TABLE published ADD COLUMN digest BLOB NOT NULL DEFAULT x''",
)
_VERSION_3 = ("CREATE TABLE terms (name TEXT PRIMARY KEY, checksums BLOB NOT NULL)",)


def schema(result_file: Path, max_clients: int, if_lost: str) -> Schema:
    """Return the schema of the store that holds `result_file`."""
    to_version_2 = functools.partial(_to_version_2, result_file, max_clients)
    return Schema(b"FLKF", [_VERSION_1, to_version_2, _VERSION_3], if_lost)


def _to_version_2(result_file: Path, max_clients: int, database: Database) -> None:
    for statement in _VERSION_2:
        database.execute(statement)
    for (data,) in database.execute("SELECT json FROM plan").fetchall():
        plan = Plan.from_bytes(data)
        database.execute("INSERT INTO receipts VALUES (?, x'')", plan.number)
        database.execute(
            "UPDATE published SET clients = ? WHERE round = ?", plan.admitted, plan.number
        )
        for index, leaf in enumerate(plan.leaves):  # each may have filled an equal part
            part = len(range(index, max_clients, len(plan.leaves)))
            database.execute("INSERT INTO places VALUES (?, 0, ?)", leaf.id, part)
    with contextlib.suppress(StoreError, ProtocolError):  # with no digest, it is refused
        result = FileBlob.open(result_file)
        number = TensorFile.open(ResultHead, result).head.number
        database.execute(
            "UPDATE published SET digest = ? WHERE round = ?", digest_of(result), number
        )

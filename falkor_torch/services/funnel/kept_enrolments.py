"""The root's copy of the enrolments that it has relayed, for a server that loses its store."""

from pathlib import Path

from falkor_torch.aggregation import Enrolment
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.errors import StoreError
from falkor_torch.services.logs import log
from falkor_torch.storage.database import Database, Schema

_TABLE = """CREATE TABLE enrolments (
    client BLOB NOT NULL, server BLOB NOT NULL, message BLOB NOT NULL,
    PRIMARY KEY (client, server))"""
_SCHEMA = Schema(b"FLKE", [[_TABLE]], if_lost="delete it", unsealed=["enrolments"])


class KeptEnrolments:
    """They are sealed and signed, and their clients can send them again. So none is precious."""

    def __init__(self, folder: Path) -> None:
        path = folder / "enrolments.sqlite"
        try:
            self._database = Database(path, _SCHEMA)
        except StoreError as error:
            log.warning("starting %s anew: %s", path.name, error)
            try:
                path.unlink(missing_ok=True)
            except OSError as fault:
                raise StoreError(f"cannot replace {path}: {fault.strerror}; delete it") from None
            self._database = Database(path, _SCHEMA)
        self._run("PRAGMA synchronous = OFF")

    def add(self, enrolment: Enrolment) -> None:
        """Keep one that its server has accepted."""
        row = enrolment.client, enrolment.server, enrolment.to_bytes()
        self._run("REPLACE INTO enrolments VALUES (?, ?, ?)", *row)

    def forget(self, client: bytes, server: bytes) -> None:
        """Drop one that its server refuses."""
        self._run("DELETE FROM enrolments WHERE client = ? AND server = ?", client, server)

    def has(self, client: bytes) -> bool:
        """Tell whether any of a client's is here."""
        return bool(self._run("SELECT server FROM enrolments WHERE client = ?", client))

    def clients_of(self, server: bytes) -> ClientSet:
        """Return those that have one for a server."""
        return ClientSet.of(self._run("SELECT client FROM enrolments WHERE server = ?", server))

    def messages(self, client: bytes, server: bytes) -> list[bytes]:
        """Return one's bytes, or nothing."""
        query = "SELECT message FROM enrolments WHERE client = ? AND server = ?"
        return self._run(query, client, server)

    def _run(self, statement: str, *values: object) -> list[bytes]:
        try:
            with self._database.reporting_errors():
                rows = self._database.execute(statement, *values).fetchall()
        except StoreError as error:  # which must stop neither an enrolment nor a round
            log.warning("%s", error)
            return []
        return [value for (value,) in rows if isinstance(value, bytes)]

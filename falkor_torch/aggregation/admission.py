"""Whom a server counts: its roster, its revocations, and its promise for the open round."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeAlias

from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.cohort import Cohort
from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.roster import RevocationFile, RosterFile
from falkor_torch.aggregation.store import Store
from falkor_torch.errors import ArgumentError, ProtocolError

Roster: TypeAlias = Callable[[], Collection[bytes]] | str | os.PathLike[str]


class Admission:
    """A revocation is kept twice: in the store, and in a file that outlives the store.

    That file is beside the roster's or, if there is none, in the user's folder for state.
    """

    def __init__(self, store: Store, roster: Roster | None, job: Job, index: int) -> None:
        self._store, self._server = store, f"server {index}"
        if isinstance(roster, str | os.PathLike):
            beside = Path(roster).expanduser().absolute()
            roster = RosterFile(beside)
            roster()  # a mistake in it is named at once
        elif roster is None or callable(roster):
            state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
            beside = Path(state, "falkor_torch", job.servers[index].id.hex()).absolute()
        else:
            raise ArgumentError("roster must be a file's path, or a function that returns ids")
        self._roster = roster
        self._file = None
        if store.is_durable:
            self._file = RevocationFile(Path(f"{beside}.revoked-{job.digest.hex()[:16]}"))
            only_in_store = store.revoked() - self._file()
            if only_in_store and self._on_roster(only_in_store):
                self._file.add(only_in_store)
            store.revoke(self._file() - store.revoked())

    def revoke(self, clients: ClientSet) -> None:
        """Keep clients out for good."""
        if self._file is not None:
            self._file.add(clients)
        self._store.revoke(clients)

    def admitted(self) -> ClientSet:
        """Return the clients that are enrolled, on the roster and not revoked."""
        return self._on_roster(self._store.enrolled() - self._revoked())

    def check_may_enrol(self, clients: ClientSet) -> None:
        """Refuse a client that is revoked or not on the roster."""
        roster = clients if self._roster is None else self._roster()
        if strangers := [client for client in clients if client not in roster]:
            raise ProtocolError(
                f"client {strangers[0].hex()} is not on the roster of {self._server}; "
                "ask its operator to add that id"
            )
        if revoked := clients & self._revoked():
            raise ProtocolError(
                f"client {min(revoked).hex()} has been revoked; it needs a new identity"
            )

    def check_cohort(self, cohort: Cohort) -> None:
        """Refuse a cohort of enrolled clients, if one of them may not be in its round."""
        number, ids = cohort.round.number, cohort.ids()
        admitted = self._store.admitted_to(number)
        if admitted is None and self._roster is not None:
            admitted = self.admitted()
        barred = ids[self._revoked().holds(ids) if admitted is None else ~admitted.holds(ids)]
        if len(barred):
            raise ProtocolError(
                f"{self._server} does not admit client {barred[:1].tobytes().hex()} to round "
                f"{number}: it is revoked, off the roster, or enrolled after the round was opened; "
                "run a new round without it"
            )

    def _revoked(self) -> ClientSet:
        in_store = self._store.revoked()
        only_in_file = ClientSet() if self._file is None else self._file() - in_store
        return ClientSet.of([*in_store, *only_in_file]) if only_in_file else in_store

    def _on_roster(self, clients: ClientSet) -> ClientSet:
        return clients if self._roster is None else clients & ClientSet.of(self._roster())

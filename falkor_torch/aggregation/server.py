"""The party that cancels its own part of the masks."""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn, Self

import torch
from torch import Tensor

from falkor_torch import ops
from falkor_torch.aggregation import release
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.cohort import Cohort, mask_keys
from falkor_torch.aggregation.enrolment import Enrolment
from falkor_torch.aggregation.job import Job, Round
from falkor_torch.aggregation.store import Store
from falkor_torch.aggregation.vectors import MaskedSum, Share
from falkor_torch.crypto import Identity
from falkor_torch.errors import ArgumentError, ProtocolError, check_type
from falkor_torch.ops.masks import KEY_BYTES
from falkor_torch.parties import Program

_NEEDS_A_STORE = (
    "this server's identity was saved, loaded or copied, so the server needs a durable store: "
    "pass store=, the full path of a file. Without one, a restart could answer a round twice "
    "and so reveal a client's update."
)


class Server:
    """One of a job's servers. It never sees an upload. Threads may share it.

    Args:
        job: The job, which must list this server.
        identity: This server's private identity.
        device: Where to compute shares.
        store: An SQLite file for the clients' secrets, the answered rounds and the optimiser's
            state. Keep it as long as the identity. Only one that is never saved can do without.
        roster: Returns the ids of the clients that the operator allows just now. By default, all.
        mask_sum: Computes `ft.mask_sum(keys, ivs, n)` elsewhere, as `distributed.workers` does.
    """

    def __init__(
        self,
        job: Job,
        identity: Identity,
        *,
        device: ops.Device = "cpu",
        store: str | os.PathLike[str] | None = None,
        roster: Callable[[], Collection[bytes]] | None = None,
        mask_sum: Callable[[Tensor, Tensor, int], Tensor] | None = None,
    ) -> None:
        check_type("job", job, Job)
        check_type("identity", identity, Identity)
        if identity.public not in job.servers:
            raise ArgumentError(
                f"{identity} is not one of the job's servers; check which you loaded"
            )
        if store is None and not identity.commit_in_memory():
            raise ArgumentError(_NEEDS_A_STORE)
        self.job = job
        self.identity = identity
        self.index = job.servers.index(identity.public)
        self.device = ops.checked_device(device)
        self._roster = roster
        self._mask_sum = mask_sum
        self._durable = store is not None
        self._store = Store(_checked_path(store), job.digest, identity.id)
        if self._durable:
            identity.make_lasting()

    def enrol(self, *enrolments: Enrolment) -> None:
        """Accept clients, all or none. Enrolling again is harmless.

        Raises:
            ProtocolError: An enrolment is forged, damaged, or for another server or job, or its
                client is revoked or not on the roster.
        """
        for enrolment in enrolments:
            check_type("enrolment", enrolment, Enrolment)
            if self._roster is not None and enrolment.client not in self._roster():
                raise ProtocolError(
                    f"client {enrolment.client.hex()} is not on the roster of server {self.index}; "
                    "ask its operator to add that id"
                )
        self._store.add_secrets(
            [(each.client, each.open(self.identity, self.job.digest)) for each in enrolments]
        )

    def revoke(self, *clients: bytes) -> None:
        """Keep clients out of this job for good, from the next round that is opened."""
        self._store.revoke(ClientSet.of(clients))

    def enrolled(self) -> ClientSet:
        """Return the ids of the clients that are enrolled, on the roster and not revoked."""
        clients = self._store.enrolled() - self._store.revoked()
        return clients if self._roster is None else clients & ClientSet.of(self._roster())

    def open_round(self, round_: Round) -> ClientSet:
        """Return `enrolled()`, and promise to count those in this round whatever happens to them.

        A client that is revoked after it has uploaded then cannot block the round. The promise
        lasts until another round is opened.
        """
        check_type("round_", round_, Round)
        round_.id.check_job(self.job.digest, "the round")
        if self._store.cohort_of(round_.number) is not None:
            raise ProtocolError(f"round {round_.number} was already answered; use a new number")
        clients = self.enrolled()
        self._store.open_round(round_.number, clients)
        return clients

    def share(self, cohort: Cohort) -> Share:
        """Return minus the sum of the masks that a cohort's clients made for this server.

        With `privacy`, it includes this server's noise. Asking again gives the same share.

        Raises:
            ProtocolError: The cohort is too small or too large, has a client that is not enrolled
                or was revoked, or is not the one that was already answered for its round number.
                Or the job works on shares.
        """
        check_type("cohort", cohort, Cohort)
        if self.job.works_on_shares:
            raise ProtocolError(
                f"this job releases only {type(self.job.release).__name__}'s step, so no server "
                "hands out its share of the sum; run server.release(total)"
            )
        secrets = self._accept(cohort, cohort.digest)
        return Share(self.index, cohort.digest, self._own_words(cohort, secrets))

    def release(self, total: MaskedSum) -> Program[Share]:
        """Return this server's program for a job that works on shares, as party `index`.

        Run it with those of the other servers and `deal(job)`, and give the results to
        `reconstruct`. If it fails at any point, run all again with the same total: the step is the
        same and counts once. Round numbers must rise, and only the last step is kept.

        Raises:
            ProtocolError: As for `share`, or the round was asked for with another total. The
                program raises it too, if there is no step or the servers disagree.
            IntegrityError: From the program, if the sum fails its check.
        """
        release.release_of(self.job)
        check_type("total", total, MaskedSum)
        cohort, masked = total.cohort, total.checked_words(self.job.words).cpu()
        digest = hashlib.sha256(b"falkor/v1/total" + cohort.digest)
        digest.update(masked.numpy().data)
        secrets = self._accept(cohort, digest.digest())

        def share_of_sum() -> Tensor:
            words = self._own_words(cohort, secrets).cpu()
            return words.add_(masked) if self.index == len(self.job.servers) - 1 else words

        return release.serve(
            self.job, self.index, cohort, digest.digest(), self._store.new_attempt, share_of_sum
        )

    def epsilon(self, delta: float) -> float:
        """Return the ε spent on the rounds that this server has answered: without noise, ∞."""
        privacy = self.job.privacy
        return privacy.epsilon(self._store.rounds_answered(), delta) if privacy else math.inf

    def close(self) -> None:
        """Release the store."""
        self._store.close()

    def _accept(self, cohort: Cohort, request_digest: bytes) -> Tensor:
        """Check a cohort and commit to it, and return its clients' secrets."""
        cohort.round.check_job(self.job.digest, "the cohort")
        if not self.job.min_clients <= len(cohort) <= self.job.max_clients:
            raise ProtocolError(
                f"the cohort has {len(cohort):,} clients, but the job has min_clients "
                f"{self.job.min_clients:,} and max_clients {self.job.max_clients:,}; "
                "run the round again with a number in that range"
            )
        secrets = torch.from_numpy(self._store.secrets_of(cohort.ids()))
        self._check_admitted(cohort)
        self._commit_to(cohort.round.number, request_digest)
        return secrets

    def _own_words(self, cohort: Cohort, secrets: Tensor) -> Tensor:
        job = self.job
        keys, ivs = mask_keys(secrets.to(self.device), cohort.round, cohort.nonces())
        if self._mask_sum is None:
            words = ops.negated_mask_sum(keys, ivs, job.words)
        else:
            words = self._mask_sum(keys, ivs, job.words).neg_()
        if job.privacy is not None:
            # Fixed for the round, since fresh draws could be averaged away.
            purpose = b"falkor/v1/noise" + job.digest + cohort.round.number.to_bytes(8)
            key = self.identity.derive(purpose, KEY_BYTES)
            job.privacy.add_noise(words, key, job.layout, job.encoding.fraction_bits)
        return words

    def _check_admitted(self, cohort: Cohort) -> None:
        number, ids = cohort.round.number, cohort.ids()
        if self._store.cohort_of(number) is not None:
            return  # it was checked when it was first answered
        admitted = self._store.admitted_to(number)
        if admitted is None and self._roster is not None:
            admitted = self.enrolled()
        barred = ids[self._store.revoked().holds(ids) if admitted is None else ~admitted.holds(ids)]
        if len(barred):
            raise ProtocolError(
                f"server {self.index} does not admit client {barred[:1].tobytes().hex()} to round "
                f"{number}: it is revoked, off the roster, or enrolled after the round was opened; "
                "run a new round without it"
            )

    def _commit_to(self, number: int, request_digest: bytes) -> None:
        """Hold to one cohort for each round number: two answers differ by a victim's mask."""
        first = self.identity.commit(self.job.digest + number.to_bytes(8), request_digest)
        if self._durable or first is not None:
            first = self._store.commit_to_cohort(number, first or request_digest)
        if first is None:
            raise ArgumentError(_NEEDS_A_STORE)
        if first != request_digest:
            other = "cohort or total" if self.job.works_on_shares else "cohort"
            raise ProtocolError(
                f"round {number} was already answered for another {other}, and a second answer "
                "could reveal a client's update; use a new round number"
            )

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a server cannot be copied; make another with its identity and store")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server({self.index}, {self.identity.id.hex()})"


def _checked_path(store: str | os.PathLike[str] | None) -> Path | None:
    if store is None:
        return None
    if not isinstance(store, str | os.PathLike) or os.fspath(store) in {"", ":memory:"}:
        raise ArgumentError("store must be the path of a file, so that it is durable")
    given = Path(os.path.expanduser(store))
    if not given.is_absolute() and not given.exists():
        logging.getLogger("falkor_torch").warning(
            "falkor_torch: starting an empty store at %s. Give its full path, so that a restart "
            "from another folder does not forget the rounds that were answered.",
            given.absolute(),
        )
    return given.absolute()

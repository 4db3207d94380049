"""The party that cancels its own part of the masks."""

import logging
import math
import os
from pathlib import Path
from typing import NoReturn, Self

import torch
from torch import Tensor

from falkor_torch import labels, ops, wire
from falkor_torch.aggregation.admission import Admission, Roster
from falkor_torch.aggregation.answers import NEEDS_A_STORE, OnceOnlyRule
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.cohort import Cohort, mask_keys
from falkor_torch.aggregation.enrolment import Enrolment
from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.messages import MaskedSum, Share
from falkor_torch.aggregation.output import joint_output
from falkor_torch.aggregation.round import Round
from falkor_torch.aggregation.round_id import MAX_NUMBER
from falkor_torch.aggregation.shares import Answer
from falkor_torch.aggregation.store import AnswerRecord, Store
from falkor_torch.aggregation.store_schema import noise_label_of_version_1
from falkor_torch.aggregation.ticket import Ticket
from falkor_torch.crypto import Identity
from falkor_torch.errors import (
    ArgumentError,
    ProtocolError,
    StoreError,
    check_type,
    checked_integer,
)
from falkor_torch.ops.masks import KEY_BYTES, MaskSum
from falkor_torch.ops.noise import SAMPLER_VERSION
from falkor_torch.parties import Program

_log = logging.getLogger("falkor_torch")


class Server:
    """One of a job's servers. It never sees an upload. Threads may share it.

    Args:
        job: The job, which must list this server.
        identity: This server's private identity.
        device: Where to compute shares.
        store: An SQLite file for the clients' secrets, the answered rounds and the optimiser's
            state. Only an identity that is never saved can do without.
        roster: The clients that the operator allows just now: a file of ids, or a function that
            returns them. By default, all.
        mask_sum: Computes `ft.mask_sum(keys, ivs, n)` elsewhere, as `distributed.workers` does.
    """

    def __init__(
        self,
        job: Job,
        identity: Identity,
        *,
        device: ops.Device = "cpu",
        store: str | os.PathLike[str] | None = None,
        roster: Roster | None = None,
        mask_sum: MaskSum | None = None,
    ) -> None:
        check_type("job", job, Job)
        check_type("identity", identity, Identity)
        if identity.public not in job.servers:
            raise ArgumentError(
                f"{identity} is not one of the job's servers; check which you loaded"
            )
        if store is None and identity.lasting:
            raise ArgumentError(NEEDS_A_STORE)
        self.job = job
        self.identity = identity
        self.index = job.servers.index(identity.public)
        self.device = ops.checked_device(device)
        self._mask_sum = mask_sum
        path = _checked_path(store)
        self._store = Store(path, job.digest, identity.id)
        if self._store.is_new and identity.lasting:
            _log.warning(
                "falkor_torch: starting an empty store at %s. If it has been lost, its clients "
                "have to enrol again.",
                path,
            )
        self._admission = Admission(self._store, roster, job, self.index)
        self._answers = OnceOnlyRule(job, identity, self._store)
        self._keep_early_answers()

    def enrol(self, *enrolments: Enrolment) -> None:
        """Accept clients, all or none. Enrolling again is harmless.

        Raises:
            ProtocolError: An enrolment is forged, damaged, or for another server or job, or its
                client is revoked or not on the roster.
        """
        for enrolment in enrolments:
            check_type("enrolment", enrolment, Enrolment)
        self._admission.check_may_enrol(ClientSet.of([each.client for each in enrolments]))
        self._store.add_secrets(
            [(each.client, each.open(self.identity, self.job.digest)) for each in enrolments]
        )

    def revoke(self, *clients: bytes) -> None:
        """Keep clients out of this job for good, from the next round that is opened."""
        self._admission.revoke(ClientSet.of(clients))

    def enrolled(self) -> ClientSet:
        """Return the ids of the clients that are enrolled, on the roster and not revoked."""
        return self._admission.admitted()

    def open_round(self, round_: Round) -> ClientSet:
        """Return `enrolled()`, and promise to count those in this round whatever happens to them.

        A client that is revoked after it has uploaded then cannot block the round. The promise
        lasts until another round is opened.
        """
        check_type("round_", round_, Round)
        round_.id.check_job(self.job.digest, "the round")
        if self._store.answer_to(round_.number) is not None:
            raise ProtocolError(f"round {round_.number} was already answered; use a new number")
        clients = self.enrolled()
        self._store.open_round(round_.number, clients)
        return clients

    def ticket(self, number: int) -> Ticket:
        """Draw the ticket that a round must hold for this server to answer it.

        Asking again returns the same ticket, and asking for another number cancels it. So let only
        the party that drives the rounds ask.

        Raises:
            ProtocolError: The number was already answered.
            BudgetError: The job's privacy budget is spent.
        """
        number = checked_integer("the round number", number, 0, MAX_NUMBER)
        return Ticket(self.job.digest, number, self.index, self._answers.ticket(number))

    def finish_old_round(self, number: int) -> None:
        """Vouch that a round in format version 1, which has no ticket, has never been answered."""
        if self.job.version > 1:
            raise ArgumentError("this job has no rounds in format version 1; open a new round")
        self._answers.give_leave(checked_integer("the round number", number, 0, MAX_NUMBER))

    def share(self, cohort: Cohort) -> Share:
        """Return minus the sum of the masks that a cohort's clients made for this server.

        With `privacy`, it includes this server's noise. Asking again gives the same share.

        Raises:
            ProtocolError: The cohort is too small or too large, has a client that is not enrolled
                or was revoked, or is not the one that was already answered for its round number.
                Or the round lacks this server's unspent ticket, or the job works on shares.
        """
        words = self.commit(cohort).share(self.job.codec.whole)
        return Share(self.index, cohort.digest, words)

    def commit(self, cohort: Cohort) -> Answer:
        """Decide as `share` does, and return what computes that share a range at a time."""
        check_type("cohort", cohort, Cohort)
        if self.job.works_on_shares:
            raise ProtocolError(
                f"this job releases only {type(self.job.release).__name__}'s step, so no server "
                "hands out its share of the sum; run server.release(total)"
            )
        return self._accept(cohort, cohort.digest)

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
        output = joint_output(self.job)
        check_type("total", total, MaskedSum)
        cohort, masked = total.cohort, total.checked_words(self.job.words).cpu()
        request = wire.sha256([labels.TOTAL, cohort.digest, wire.bytes_of(masked)])
        self.check_has_stepped(self._answers.note_last_step())  # even if all have lost the same
        answer = self._accept(cohort, request)

        def share_of_sum() -> Tensor:
            words = answer.share(self.job.codec.whole).cpu()
            return words.add_(masked) if self.index == len(self.job.servers) - 1 else words

        def program() -> Program[Share]:
            share = yield from output.serve(self.index, cohort, request, self._store, share_of_sum)
            self._answers.note_last_step()
            return share

        return program()

    def check_has_stepped(self, number: int) -> None:
        """Raise `ProtocolError` if an optimiser's state here is from before a round's step."""
        if self.job.output.has_state:
            joint_output(self.job).check_state(self._store.last_step(), number)

    def epsilon(self, delta: float) -> float:
        """Return the ε spent on the rounds that this server has answered: without noise, ∞.

        Raises:
            StoreError: The store may have forgotten rounds, so that the count could be too low.
        """
        if self.job.privacy is None:
            return math.inf
        if (answered := self._answers.count()) is None:
            raise StoreError(
                "this server has given no ticket yet, did not see the job from round 0, or has had "
                "its store lost or restored, so it could count too few rounds; use "
                "job.privacy.epsilon(rounds, delta)"
            )
        return self.job.privacy.epsilon(answered, delta)

    def close(self) -> None:
        """Release the store."""
        self._store.close()

    def _accept(self, cohort: Cohort, request: bytes) -> Answer:
        """Check a cohort, and commit to it."""
        job = self.job
        cohort.round.check_job(job.digest, "the cohort")
        if not job.min_clients <= len(cohort) <= job.max_clients:
            raise ProtocolError(
                f"the cohort has {len(cohort):,} clients, but the job has min_clients "
                f"{job.min_clients:,} and max_clients {job.max_clients:,}; "
                "run the round again with a number in that range"
            )
        secrets = torch.from_numpy(self._store.secrets_of(cohort.ids()))
        if self._store.answer_to(cohort.round.number) is None:  # or it was checked then
            self._admission.check_cohort(cohort)
        # Fixed for a cohort, or it could be averaged away. New for any other, or it would cancel.
        noise_label = labels.NOISE + cohort.digest
        record = self._answers.commit(
            cohort.round, AnswerRecord(request, noise_label, SAMPLER_VERSION)
        )
        if job.privacy is not None and record.sampler != SAMPLER_VERSION:
            raise ProtocolError(
                f"round {cohort.round.number} was answered with noise that this falkor_torch "
                "cannot draw again, and two noises could be averaged; open a new round"
            )
        masks = mask_keys(secrets.to(self.device), cohort.round, cohort.nonces())
        noise_key = self.identity.derive(record.noise_label, KEY_BYTES) if job.privacy else None
        return Answer(job, masks, noise_key, self._mask_sum)

    def _keep_early_answers(self) -> None:
        for round_, request in self.identity.early_answers.items():
            if round_.startswith(self.job.digest):
                number = int.from_bytes(round_.removeprefix(self.job.digest))
                label = noise_label_of_version_1(self.job.digest, number)
                self._store.record(number, AnswerRecord(request, label, sampler=1))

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
    return Path(os.path.expanduser(store)).absolute()

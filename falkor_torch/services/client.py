"""The client that a training loop calls."""

import asyncio
import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch.distributed as dist

from falkor_torch.aggregation import Client, Job, Result, Round, Spending
from falkor_torch.aggregation.chunked import ChunkedUpload, UpdateChangedError
from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.encoding import Model, StateDict
from falkor_torch.errors import (
    ArgumentError,
    ConflictError,
    FalkorError,
    NetworkError,
    ProtocolError,
    check_type,
)
from falkor_torch.network import Address
from falkor_torch.network.refusals import BusyError, GoneError, MovedOnError
from falkor_torch.network.remote import Caller, Remote
from falkor_torch.network.retries import FaultLog, Patience, Policy, retry
from falkor_torch.network.transfers import Progress, Receiving, Sending
from falkor_torch.services import sizes
from falkor_torch.services.logs import log
from falkor_torch.services.messages import (
    NO_ROUND,
    Invitation,
    Node,
    Receipt,
    another_upload_counts,
)
from falkor_torch.services.root_connection import File, RootConnection, loaded
from falkor_torch.services.tensor_files import ModelHead, TensorFile, digest_of
from falkor_torch.services.vector_bodies import VectorBody
from falkor_torch.storage.blobs import Blob, scratch

_BUSY_SECONDS = 30
_QUIET_SECONDS = 5  # a leaf is often busy for a moment, as when it has yet to get a new round
_TRIES_WITH_A_CHANGING_UPDATE = 3


@dataclass(frozen=True, eq=False)
class OpenRound:
    """A round that a client may take part in.

    Attributes:
        model: The global model, on the CPU. The round's masks are bound to its hash.
    """

    number: int
    model: StateDict = field(repr=False)
    _round: Round | None = field(repr=False)  # only a client's first rank needs it
    _leaf: Node | None = field(repr=False)


class _FetchedRound(NamedTuple):
    round: Round
    leaf: Node | None
    model: TensorFile[ModelHead]


@dataclass
class _Rounds(Iterator[OpenRound]):
    """Calls `on_leaving` when a `for` loop ends in any way, and not after a bare `next`."""

    next_round: Callable[[], OpenRound | None]
    on_leaving: Callable[[], None]

    def __next__(self) -> OpenRound:
        return next(iter(self.next_round, None))

    def __iter__(self) -> Iterator[OpenRound]:
        try:
            yield from iter(self.next_round, None)
        finally:
            if not sys.is_finalizing():  # when no thread can start
                self.on_leaving()


class RemoteClient(RootConnection):
    """One client of a deployed job. Its calls block, and it needs no open port.

    Args:
        job: The job, or its file, from a source that this client trusts.
        identity: This client's identity, or its file. Its id must be on every server's roster.
        root: The root funnel's `host:port`.
        patience: For how many seconds to retry a service that cannot be reached.
        trust: Servers' public identities, or their files, as for a `Client`.
        epsilon: With `delta`, the most privacy that this client spends in all its jobs together.
            By default, the budget of this job.
        delta: See `epsilon`.
        spending: The file that counts that privacy. By default it is beside the identity's file.
        group: The ranks that are this client together, and all make the same calls. By default,
            those of the first sharded model that it submits.
    """

    def __init__(
        self,
        job: Job | File,
        identity: Identity | File,
        root: str,
        *,
        patience: float = 600,
        trust: Iterable[PublicIdentity | File] | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        spending: File | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(job, identity, root, patience=patience, group=group)
        if spending is None and isinstance(identity, str | os.PathLike):
            self._spending = Spending.beside(identity, self.identity, epsilon, delta)
        elif spending is None and self.job.privacy is not None:
            raise ArgumentError(
                "under privacy, a client counts what it has spent in a file beside its key; pass "
                "the key's path in place of the identity, or name a file with spending="
            )
        else:
            self._spending = Spending(spending, epsilon, delta)
        self._client = Client(
            self.job, self.identity, trust=_loaded(trust), spending=self._spending
        )
        self._owed: OpenRound | None = None  # under privacy, a round that has had nothing yet
        self._joined = False
        self._after = NO_ROUND
        self._submitted = NO_ROUND
        self._last_leaf: Node | None = None
        self._run: Literal["unknown", "over", "live"] = "unknown"

    def join(self) -> None:
        """Enrol with every server. Doing it again is harmless.

        Raises:
            ProtocolError: A server does not have this client on its roster, or has revoked it.
        """
        self._block_together("join", self._join)

    def next_round(self, *, timeout: float | None = None) -> OpenRound | None:
        """Join if need be, and wait for a round. Return None once the coordinator has finished.

        A client that arrives after that waits for the next run. Under privacy, it first sends zeros
        to its last round if that has had no `submit`.

        Raises:
            BudgetError: The round would spend more privacy than this client has left.
        """
        self._send_what_is_owed()
        fetched = self._ranks.run("get a round", lambda: self._affordable_round(timeout))
        terms, leaf, file = fetched or (None, None, None)
        number = self._ranks.from_first(terms and terms.number)
        if number is None:
            return None
        round_ = OpenRound(number, self._ranks.copy(ModelHead, file).state_dict(), terms, leaf)
        if self.job.privacy is not None:
            self._owed = round_
        return round_

    def rounds(self) -> Iterator[OpenRound]:
        """Yield each `next_round()` until the coordinator has finished.

        Under privacy, a round whose turn of a `for` loop ends with no `submit`, also by an
        exception, is sent zeros.
        """
        self._after = NO_ROUND  # an interrupted loop may have left an open round undone
        return _Rounds(self.next_round, self._send_what_is_owed)

    def take_part(self, train: Callable[[OpenRound], tuple[Model, int]]) -> None:
        """Submit the update and the weight that `train` returns, for each of `rounds()`.

        Under privacy, an exception in `train` is logged and costs only its round, which gets zeros.
        """
        for round_ in self.rounds():
            try:
                update, weight = train(round_)
            except Exception:
                if self.job.privacy is None:
                    raise
                log.exception("falkor_torch: training failed in round %d", round_.number)
            else:
                self.submit(round_, update, weight)

    def submit(self, round_: OpenRound, update: Model, weight: int = 1) -> bool:
        """Mask and send an update, chunk by chunk, until the funnel has all of it on its disk.

        Without privacy, a `weight` of 0 abstains: nothing of the update is sent, and the round
        neither counts this client nor waits for it. Under privacy, an update that is refused is
        logged, and zeros are sent in its place, as `Client.mask` does.

        Returns:
            True if it has. False, with the reason in the log, if the round closed or filled first,
            and has no upload of this client.

        Raises:
            EncodingError: The update does not fit the job, or keeps changing. Nothing was counted.
            StoreError: The funnel's disk failed. You may submit again.
            ProtocolError: An earlier `submit` to this round counts, and this one does not.
            NetworkError: It is unknown whether the update was counted. Send it to no other round.
        """
        check_type("round_", round_, OpenRound)
        call = f"submit to round {round_.number}"
        try:
            return self._ranks.run_on(update, call, lambda seen: self._send(round_, seen, weight))
        finally:
            if self._ranks.are_known and round_ is self._owed:  # they will not meet for it again
                self._owed = None
                if self._ranks.is_first:
                    self._send_zeros(round_)

    def result(self, round_: OpenRound, *, timeout: float | None = None) -> Result:
        """Wait for a round's result. The root keeps only its latest."""
        check_type("round_", round_, OpenRound)
        return self._result(round_.number, timeout)

    def _affordable_round(self, timeout: float | None) -> _FetchedRound | None:
        fetched = self._block(self._next_round, timeout)
        if fetched is not None and self.job.privacy is not None:
            self._spending.check(fetched.round)
        return fetched

    def _send(self, round_: OpenRound, update: Model, weight: int) -> bool:
        for tries_left in reversed(range(_TRIES_WITH_A_CHANGING_UPDATE)):
            try:
                return self._begin_and_send(round_, update, weight)
            except UpdateChangedError as error:
                if not tries_left and self.job.privacy is None:
                    raise
                log.warning("falkor_torch: starting again with new masks, as %s", error)
        return self._send_zeros(round_)

    def _send_zeros(self, round_: OpenRound) -> bool:
        log.error("falkor_torch: sending zeros to round %d", round_.number)
        return self._begin_and_send(round_, {}, weight=0)

    def _begin_and_send(self, round_: OpenRound, update: Model, weight: int) -> bool:
        assert round_._round is not None
        upload = self._client.begin(round_._round, update, weight)
        if round_ is self._owed:
            self._owed = None
        return self._block(lambda caller: self._submit(caller, round_._leaf, upload))

    def _send_what_is_owed(self) -> None:
        """The root picks the model, and can make a failure of training depend on one record."""
        if round_ := self._owed:
            log.warning("falkor_torch: sending zeros, as round %d has had no update", round_.number)
            try:
                self.submit(round_, {}, weight=0)
            except ConflictError:  # ranks that do not yet know of each other all send zeros
                pass
            finally:
                self._owed = None

    async def _join(self, caller: Caller) -> None:
        for enrolment in self._client.enrolments():
            await self._ask_root(caller, "POST", "/enrolments", enrolment.to_buffers())
        self._joined = True

    async def _submit(self, caller: Caller, leaf: Node | None, upload: ChunkedUpload) -> bool:
        number, funnel = upload.round.number, self._funnel(caller, leaf)
        may_have_arrived, self._submitted = number <= self._submitted, max(self._submitted, number)
        what = f"falkor_torch: the upload to round {number}"
        faults = FaultLog(f"{what} failed: ")
        query = f"{upload.nonce.hex()}?round={upload.round.digest.hex()}"

        def note(error: NetworkError) -> None:
            nonlocal may_have_arrived
            may_have_arrived |= not isinstance(error, BusyError)
            faults.note(error)

        try:
            if upload.abstains:
                abstain = functools.partial(
                    funnel.request, "PUT", f"/rounds/{number}/abstentions/{query}"
                )
                await retry(abstain, self._policy(caller, leaf, number, note))
            else:
                body = VectorBody(upload.sections, upload.chunk, upload.checksums)
                path = f"/rounds/{number}/uploads/{query}"
                sending = Sending(funnel, path, body.size, body.read, Progress(what), is_new=True)
                await sending.complete(self._policy(caller, leaf, number, note, sending.arrived))
            return True
        except GoneError as error:
            refusal = error
        if may_have_arrived or isinstance(refusal, MovedOnError):
            path = f"/rounds/{number}/receipt"
            receipt = Receipt.from_bytes(
                await self._ask_root(caller, "GET", path, limit=sizes.SMALL)
            )
            if receipt.nonce == upload.nonce:
                return True
            if receipt.nonce is not None:
                raise another_upload_counts(upload.client, number)
            if may_have_arrived and not receipt.known:
                raise NetworkError(
                    f"the update may have been counted in round {number}, but the root has no "
                    f"record of that ({refusal}); train anew for the next round"
                )
        log.warning("falkor_torch: the update was not counted: %s", refusal)
        return False

    async def _next_round(self, caller: Caller) -> _FetchedRound | None:
        while True:
            if not self._joined:
                await self._join(caller)
            invitation = await self._invitation(caller)
            before, self._run = self._run, "over" if invitation.action == "go home" else "live"
            if (before, self._run) == ("live", "over"):
                return None
            if (before, self._run) == ("unknown", "over"):
                log.warning("falkor_torch: the job's last run has finished; waiting for the next")
            opened = None
            if invitation.action == "train":
                try:
                    opened = await self._fetch_model(caller, invitation)
                except GoneError as error:
                    log.warning("falkor_torch: skipping round %d: %s", invitation.number, error)
            self._after = max(self._after, invitation.number)
            if opened is not None:
                return opened
            self._joined = invitation.action != "join"  # joining again tells of a revocation
            await asyncio.sleep(invitation.seconds)

    async def _invitation(self, caller: Caller) -> Invitation:
        path = f"/invitation?after={self._after}{'&now' * (self._run == 'unknown')}"
        limit = sizes.round_terms(self.job)
        if self._last_leaf is not None:  # which spares the root a call from every client
            try:
                leaf = self._funnel(caller, self._last_leaf)
                return Invitation.from_bytes(await leaf.request("GET", path, limit=limit))
            except FalkorError:
                self._last_leaf = None
        return Invitation.from_bytes(await self._ask_root(caller, "GET", path, limit=limit))

    async def _fetch_model(self, caller: Caller, invitation: Invitation) -> _FetchedRound:
        number, leaf = invitation.number, invitation.leaf
        if not invitation.tickets:
            raise GoneError("it has no tickets, so a server could answer it twice")
        what, start = f"falkor_torch: the model of round {number}", time.monotonic()
        faults = FaultLog(f"{what} has not come: ")

        def note(error: NetworkError) -> None:
            if not isinstance(error, BusyError) or time.monotonic() > start + _QUIET_SECONDS:
                faults.note(error)

        path, limit = f"/rounds/{number}/model", sizes.model(self.job)
        download = Receiving(self._funnel(caller, leaf), path, scratch, limit, Progress(what))
        blob = await download.complete(self._policy(caller, leaf, number, note, download.arrived))
        self._last_leaf = leaf
        return self._open_round(invitation, blob)

    def _open_round(self, invitation: Invitation, blob: Blob) -> _FetchedRound:
        if digest_of(blob) != invitation.context:
            raise ProtocolError(
                f"the model that came is not the one that round {invitation.number} is bound to; "
                "tell the job's coordinator"
            )
        model = TensorFile.open(ModelHead, blob)
        round_ = invitation.round_of(self.job, model.snapshot)
        return _FetchedRound(round_, invitation.leaf, model)

    def _policy(
        self,
        caller: Caller,
        leaf: Node | None,
        number: int,
        note: Callable[[NetworkError], None],
        progress: Callable[[], int] = lambda: 0,
    ) -> Policy:
        """Retry a leaf for as long as the round is open: one that is away may come back."""
        patience, checked = Patience(self._patience, progress), time.monotonic()

        async def bear(error: FalkorError) -> None:
            nonlocal checked
            if not isinstance(error, NetworkError):
                raise error
            note(error)
            if leaf is None:
                patience(error)
            # A busy leaf's whole crowd is retrying, so it seldom asks the root.
            elif not isinstance(error, BusyError) or time.monotonic() > checked + _BUSY_SECONDS:
                await self._check_still_open(caller, number, error)
                checked = time.monotonic()

        return bear

    async def _check_still_open(self, caller: Caller, number: int, error: NetworkError) -> None:
        path, limit = f"/invitation?after={number - 1}&now", sizes.round_terms(self.job)
        news = Invitation.from_bytes(await self._ask_root(caller, "GET", path, limit=limit))
        if news.number != number:
            raise MovedOnError(f"round {number} closed meanwhile ({error})")

    def _funnel(self, caller: Caller, node: Node | None) -> Remote:
        if node is None:
            return self._root(caller)
        for funnel in self.job.funnels:
            if funnel.id == node.id:
                return Remote(caller, "the leaf", funnel, Address.parse(node.address))
        raise ProtocolError(f"the leaf {node.id.hex()} is not one of the job's funnels")


def _loaded(trust: Iterable[PublicIdentity | File] | None) -> list[PublicIdentity] | None:
    if trust is None:
        return None
    if isinstance(trust, str) or not isinstance(trust, Iterable):
        raise ArgumentError("trust must be a list of public identities, or of their files")
    return [loaded(PublicIdentity, each) for each in trust]

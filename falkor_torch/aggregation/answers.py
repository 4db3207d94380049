"""The once-only rule: a server never answers two requests that share an upload.

Two such answers differ by the masks of the clients that only one of them has. An upload is bound to
its round's digest, and so to one ticket of this server. That ticket is spent on one request, and
the answer is in the store, before any share is computed. Whatever happens to the store, it can then
only repeat an answer.
"""

import secrets
import threading
import weakref
from dataclasses import dataclass, field, replace

from falkor_torch.aggregation.job import Job
from falkor_torch.aggregation.round_id import VERSION_1, RoundId
from falkor_torch.aggregation.store import AnswerRecord, Store
from falkor_torch.aggregation.ticket import TICKET_BYTES
from falkor_torch.aggregation.ticket_slot import RuntimeTicketSlot, SlotState, TicketSlot
from falkor_torch.crypto import Identity
from falkor_torch.errors import ArgumentError, ProtocolError

NEEDS_A_STORE = (
    "this server's identity was saved, loaded, copied or forked, so the server needs a durable "
    "store, and tickets: pass store=, the full path of a file, and give job.round each server's "
    "server.ticket(number)"
)
_NO_TICKET = b""


class LeaveNeededError(ProtocolError):
    """A round from before there were tickets waits for the server's operator."""


@dataclass
class _Shared:
    """What all servers of a job share whose identity lives in this process alone."""

    slot: TicketSlot = field(default_factory=TicketSlot)
    requests: dict[int, bytes] = field(default_factory=dict)  # of the rounds without tickets


_SHARED: weakref.WeakKeyDictionary[Identity, dict[bytes, _Shared]] = weakref.WeakKeyDictionary()
_SHARED_LOCK = threading.Lock()


class OnceOnlyRule:
    """One server's decisions. Threads and processes may make them side by side."""

    def __init__(self, job: Job, identity: Identity, store: Store) -> None:
        self._job, self._identity, self._store = job, identity, store
        self._index = job.servers.index(identity.public)
        with _SHARED_LOCK:
            self._shared = _SHARED.setdefault(identity, {}).setdefault(job.digest, _Shared())
        durable = store.is_durable
        self._slot = RuntimeTicketSlot(job.digest, identity.id) if durable else self._shared.slot

    def ticket(self, number: int) -> bytes:
        """Return the unspent ticket for a number, and cancel that of any other."""
        with self._slot.locked():
            self._check_may_answer(number)
            state = self._slot.state
            if state and state.number == number and state.ticket and not state.spent_on:
                return state.ticket
            self._issue(number, ticket := secrets.token_bytes(TICKET_BYTES))
            return ticket

    def give_leave(self, number: int) -> None:
        """Take the operator's word, in place of a ticket, for one round in format version 1."""
        with self._slot.locked():
            self._check_may_answer(number)
            state = self._slot.state
            if not (state and (state.number, state.ticket) == (number, _NO_TICKET)):
                self._issue(number, _NO_TICKET)

    def commit(self, round_: RoundId, answer: AnswerRecord) -> AnswerRecord:
        """Hold to one request for a round, and return the answer that is on record for it."""
        with self._slot.locked():
            recorded = self._store.answer_to(round_.number)
            if recorded is None:
                self._check_may_answer(round_.number)
                if round_.tickets or round_.kind == VERSION_1:
                    self._spend_ticket(round_, answer.request + answer.sampler.to_bytes(8))
                else:
                    self._claim_in_memory(round_.number, answer.request)
                recorded = self._store.record(round_.number, answer)
                state = self._slot.state or SlotState()
                self._slot.write(replace(state, answered=self._count()))
        if recorded.request != answer.request:
            raise _answered(round_.number)
        return recorded

    def count(self) -> int | None:
        """Return how many rounds were answered, or None if the store may have forgotten some."""
        with self._slot.locked():
            answered = self._count()
            may_be_lost = answered == 0 and self._slot.state is None and self._identity.lasting
        return answered if self._store.is_whole() and not may_be_lost else None

    def note_last_step(self) -> int:
        """Remember the round of the last step that was ever in the store, and return it."""
        with self._slot.locked():
            last = self._last_step()
            if self._slot.state is not None:
                self._slot.write(replace(self._slot.state, last_step=last))
            return last

    def _spend_ticket(self, round_: RoundId, request: bytes) -> None:
        state, number = self._slot.state, round_.number
        held = _NO_TICKET if round_.kind == VERSION_1 else dict(round_.tickets).get(self._index)
        if state is None or held is None or (state.number, state.ticket) != (number, held):
            if round_.kind == VERSION_1:
                raise LeaveNeededError(
                    f"round {number} was opened by an older falkor_torch, and has no ticket. If "
                    f"server {self._index} has never answered it, its operator can finish it with "
                    f"falkor finish-round, or server.finish_old_round({number})"
                )
            raise ProtocolError(
                f"round {number} does not hold the unspent ticket of server {self._index}, which "
                "may have answered it, drawn another, or been rebooted; open a new round"
            )
        if state.spent_on not in {b"", request}:
            raise _answered(number)
        self._slot.write(replace(state, spent_on=request))

    def _claim_in_memory(self, number: int, request: bytes) -> None:
        if self._identity.lasting:
            raise ProtocolError(
                f"round {number} has no tickets, which a server needs once its identity has been "
                "saved, loaded, copied or forked; give job.round each server's "
                "server.ticket(number) as tickets="
            )
        if self._shared.requests.setdefault(number, request) != request:
            raise _answered(number)

    def _issue(self, number: int, ticket: bytes) -> None:
        if self._slot.state is None and self._identity.lasting:  # so nothing vouches for the store
            self._store.note_gap_before(number)
        self._slot.write(SlotState(number, ticket, b"", self._count(), self._last_step()))

    def _check_may_answer(self, number: int) -> None:
        if self._identity.lasting and not self._store.is_durable:
            raise ArgumentError(NEEDS_A_STORE)
        if self._store.answer_to(number) is not None:
            raise ProtocolError(f"round {number} was already answered; use a new number")
        if self._job.privacy is not None:
            self._job.privacy.check_budget(self._count())

    def _count(self) -> int:
        return self._store.count_answers(max(state.answered for state in self._states()))

    def _last_step(self) -> int:
        return max(self._store.last_step(), *(state.last_step for state in self._states()))

    def _states(self) -> list[SlotState]:
        """Its own, and that from before its identity was saved."""
        return [slot.state or SlotState() for slot in (self._slot, self._shared.slot)]


def _answered(number: int) -> ProtocolError:
    return ProtocolError(
        f"round {number} was already answered for another cohort or total, and a second answer "
        "could reveal a client's update; use a new round number"
    )

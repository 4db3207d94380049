"""A funnel's state machine. It does no I/O, and is given its clock.

A *decision* returns events, or raises a refusal. Its caller writes those events to the store, then
applies them, and makes no other decision in between. So the state never shows more than the disk
has, and a restart applies the stored events again. The rest of the state is lost in a crash.

The root moves a round from OPEN through CLOSING and SEALED to DONE, or at any point to FAILED.
Every other funnel follows its parent, and after a restart takes nothing until that has spoken.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence

from falkor_torch.aggregation import Cohort, Job, Round
from falkor_torch.aggregation.cohort import check_are_new, ids_in, nonces_in
from falkor_torch.aggregation.round_id import MAX_NUMBER
from falkor_torch.errors import FalkorError, NetworkError, ProtocolError
from falkor_torch.network.refusals import BusyError, ForbiddenError, GoneError, MovedOnError
from falkor_torch.services.funnel.children import ALIVE_SECONDS, HEARTBEAT_SECONDS, Children
from falkor_torch.services.funnel.events import (
    Abstained,
    Allotted,
    Counted,
    Event,
    Moved,
    Opened,
    Published,
)
from falkor_torch.services.funnel.receipts import Receipts
from falkor_torch.services.messages import (
    NO_ROUND,
    Heartbeat,
    Phase,
    Places,
    Plan,
    Status,
    another_upload_counts,
)

Arrival = tuple[int, Counted | Abstained]  # a round's number, and what is to be recorded for it


class FunnelState:
    """One funnel's round.

    Attributes:
        members: The nonce of each client in its sum.
        abstentions: That of each client that has abstained here.
        handed_in: The children whose sums are in its own.
        is_current: False while it has yet to learn the phase from its parent.
        is_fixed: Whether its sum takes no more.
        has_ended: Whether the store has seen the round end, and so has no words of it.
        trouble: Why it cannot follow its parent, if it cannot.
        is_crowded: Whether the root last had no place to spare for this leaf.
    """

    def __init__(
        self,
        job: Job,
        me: bytes,
        history: Iterable[Event],
        *,
        is_root: bool,
        patience: float,
        clock: Callable[[], float],
    ) -> None:
        self.job, self.id, self.is_root = job, me, is_root
        self._patience, self._clock = patience, clock
        self.children = Children(clock)
        self.published = Published()
        self.trouble = ""
        self._reported = -math.inf
        for event in (Opened(Plan(), Receipts(MAX_NUMBER)), Moved(Phase.IDLE), *history):
            self.apply(event)
        self.is_current = is_root

    def apply(self, event: Event) -> None:
        """Take in what the store now has."""
        match event:
            case Opened(plan, receipts):
                self.plan, self.receipts = plan, receipts
                self._round: Round | None = None
                self.phase, self.detail = Phase.OPEN, ""
                self.is_current, self.is_fixed, self.has_ended = self.is_root, False, False
                self.members: dict[bytes, bytes] = {}
                self.abstentions: dict[bytes, bytes] = {}
                self.handed_in: set[bytes] = set()
                self._allotted: dict[bytes, Allotted] = {}
                self._place_serial, self.places, self.is_crowded = 0, 0, False
            case Moved(phase, detail):
                self._enter(phase, detail)
                self.has_ended = not phase.is_running
                self.is_fixed |= phase not in {Phase.OPEN, Phase.CLOSING}
            case Counted(child, members):
                self.members.update(nonces_in(members))
                self.handed_in.update([child] if child else [])
            case Abstained(client, nonce):
                self.abstentions[client] = nonce
            case Allotted(leaf):
                self._allotted[leaf] = event
            case Published():
                self.published = event

    # What it knows

    @property
    def round(self) -> Round:
        """The latest round, without its model."""
        self._round = self._round or self.plan.round_of(self.job)
        return self._round

    @property
    def is_open(self) -> bool:
        """Whether the round takes uploads, as far as this funnel knows."""
        return self.is_current and self.phase is Phase.OPEN and not self.is_fixed

    @property
    def is_in_touch(self) -> bool:
        """Whether the parent is listening, so that what is acknowledged here can be counted."""
        lately = self._clock() < self._reported + ALIVE_SECONDS
        return self.is_root or (lately and not self.trouble)

    @property
    def owing(self) -> set[bytes]:
        """The children whose sums have yet to come."""
        return self.plan.children_of(self.id) - self.handed_in

    @property
    def clients(self) -> int:
        """How many clients have uploaded here, or below a child that is alive."""
        owing = self.owing if self.phase.is_running else set()
        below = self.children.reports_on(self.plan.number, owing)
        return len(self.members) + sum(report.clients for report in below)

    @property
    def abstained(self) -> int:
        """How many have abstained here, or below a child that is alive."""
        below = self.children.reports_on(self.plan.number, self.plan.children_of(self.id))
        return len(self.abstentions) + sum(report.abstained for report in below)

    @property
    def highest(self) -> int:
        """The highest round seen here or below, which is past the latest if a store was lost."""
        return max([self.plan.number, *(each.highest for each in self.children.living().values())])

    @property
    def has_enough(self) -> bool:
        """Whether the round need wait for nobody else."""
        return self.clients >= min(self.plan.count, len(self.plan.clients) - self.abstained)

    @property
    def needs_places(self) -> bool:
        """Whether this is a leaf that could take the tree past `max_clients`."""
        return len(self.plan.clients) > self.job.max_clients and self.plan.is_leaf(self.id)

    def status(self) -> Status:
        """Sum all this up."""
        nodes = self.children.nodes()
        return Status(
            number=self.plan.number,
            context=self.plan.context,
            token=self.plan.token,
            phase=self.phase,
            clients=self.clients,
            abstained=self.abstained,
            funnels=tuple(nodes[funnel] for funnel in sorted(nodes.keys() - {self.id})),
            detail=self.detail,
        )

    def cohort(self) -> Cohort:
        """Return who is in the sum."""
        return Cohort.of(self.round.id, self.members)

    def nonce_of(self, client: bytes) -> bytes | None:
        """Return the nonce of a client's upload or abstention, if that is recorded."""
        return self.abstentions.get(client) or self.members.get(client)

    # What it refuses

    def check_in_touch(self) -> None:
        """Send the caller to ask the root how things stand."""
        if not self.is_in_touch:
            raise NetworkError(f"it is out of touch with its parent: {self.trouble or 'no answer'}")

    def check_round(self, number: int) -> None:
        """Refuse a request that is about another round than the latest."""
        if self.is_root and number > self.plan.number:  # no wait would bring it
            raise NetworkError(f"it has no record of round {number}, so its store may be lost")
        if not self.is_current or number > self.plan.number:
            if self.trouble:
                self.check_in_touch()
            raise BusyError(f"round {number} has not reached this funnel")
        if number < self.plan.number:
            raise MovedOnError(f"round {number} is over; the latest is round {self.plan.number}")

    def check_open(self, number: int) -> None:
        """Refuse a request that needs a round to be open."""
        self.check_round(number)
        if not self.is_open:
            raise GoneError(f"round {number} is closed; take part in the next one")

    def check_client(self, client: bytes) -> None:
        """Refuse a client that is not this funnel's in the latest round."""
        plan = self.plan
        if client not in plan.clients:
            raise ForbiddenError(
                f"client {client.hex()} is not admitted to round {plan.number}; it must be "
                "enrolled with every server before a round opens"
            )
        leaf = plan.leaf_of(client)
        if leaf is None and not self.is_root:
            raise ForbiddenError(f"in round {plan.number} the root takes the uploads")
        if leaf is not None and leaf.id != self.id:
            raise ForbiddenError(f"in round {plan.number} this client's leaf is {leaf.address}")

    def wants_upload(self, number: int, client: bytes, nonce: bytes) -> bool:
        """Return False for a retry of what is recorded, or refuse what could not be counted."""
        self.check_round(number)
        self.check_client(client)
        if (known := self.nonce_of(client)) not in {None, nonce}:
            raise another_upload_counts(client, number)
        if known is None:
            self.check_open(number)
        return known is None

    def wants_sum(self, number: int, child: bytes) -> bool:
        """Do the same for a child's sum."""
        self.check_round(number)
        if child in self.handed_in:
            return False
        if child not in self.owing:
            raise GoneError(f"funnel {child.hex()} is no child of this one in round {number}")
        if self.phase is not Phase.CLOSING or self.is_fixed:
            raise GoneError(f"round {number} is not waiting for sums")
        return True

    def check_between_rounds(self) -> None:
        """Refuse what cannot be done while a round runs."""
        if self.phase.is_running:
            raise ProtocolError(
                f"round {self.plan.number} is still {self.phase}; "
                "wait for its result(), or call cancel_round()"
            )

    def wants_round(self, number: int, token: bytes) -> bool:
        """At the root, return False for a retry, or refuse a round that cannot be opened."""
        if (number, token) == (self.plan.number, self.plan.token):
            return False
        self.check_between_rounds()
        if number <= self.plan.number:
            raise ProtocolError(f"round {self.plan.number} has been opened; use a higher number")
        if number <= self.highest:
            raise ProtocolError(
                f"a funnel has seen round {self.highest}, which the root's store has lost; "
                f"pass number={self.highest + 1} to open_round"
            )
        return True

    # What it hears

    def hear_report(self, child: bytes, report: Heartbeat) -> None:
        """A child goes on acknowledging uploads for as long as this does not raise."""
        self.children.hear(child, report)
        if report.is_open and not (self.is_open and self.plan.number == report.number):
            raise BusyError(f"round {report.number} is not open here")
        if report.is_open:
            self.check_in_touch()

    def note_report_taken(self, sent_at: float) -> None:
        """Note that the parent has taken a report."""
        self._reported = max(self._reported, sent_at)

    def ask_places(self, count: int) -> Places:
        """Return a leaf's request. The root may grant it whether or not a reply ever comes."""
        self.places = min(self.places, count)
        return Places(serial=self._place_serial, count=count)

    def hear_places(self, number: int, reply: Places) -> None:
        """Take the root's reply, unless a later one has come."""
        if number == self.plan.number and reply.serial > self._place_serial:
            self._place_serial = reply.serial
            if reply.count is not None:
                self.places, self.is_crowded = reply.count, reply.are_all_taken

    # What any funnel decides

    def admit(self, group: Sequence[Arrival]) -> tuple[list[Event], list[FalkorError | None]]:
        """Decide on whole uploads, sums and abstentions, and say why each is refused, if it is."""
        events: list[Event] = []
        refusals: list[FalkorError | None] = []
        counted: dict[bytes, bytes] = {}
        senders: set[bytes] = set()
        for number, event in group:
            try:
                sender = sender_of(event)
                if sender in senders:
                    raise BusyError("another request of this sender is being stored")
                if self._is_new(number, event, ChainMap(counted, self.members), len(counted)):
                    events.append(event)
                    senders.add(sender)
                    counted.update(nonces_in(event.members) if isinstance(event, Counted) else ())
                refusals.append(None)
            except FalkorError as error:
                refusals.append(error)
        return events, refusals

    def fix_sum(self) -> list[Event]:
        """Take no more sums, once all have come or the rest have been silent past the patience."""
        if not (self.is_current and self.phase is Phase.CLOSING):
            return []
        silence = self.children.silence_of(self.owing)
        self.is_fixed |= not self.owing or silence > HEARTBEAT_SECONDS + self._patience
        if not (self.is_fixed and self.is_root):
            return []
        if len(self.members) >= self.job.min_clients:
            return [Moved(Phase.SEALED, f"{len(self.members):,} clients")]
        abstained = f" and {self.abstained:,} abstained" * bool(self.abstained)
        return self.fail(
            self.plan.number,
            f"{len(self.members):,} clients uploaded in time{abstained}, but the job has "
            f"min_clients {self.job.min_clients:,}; see the clients' and the funnels' logs, or "
            "give the next round more clients or a later deadline",
        )

    # What the root decides

    def open(self, plan: Plan) -> list[Event]:
        """Open a round. Only the root keeps receipts, as a sum may never have reached it."""
        if not self.wants_round(plan.number, plan.token):
            return []
        last = self.plan.number
        receipts = self.receipts.after(last, b"".join(map(b"".join, self.members.items())))
        # Skipped numbers may be rounds that a lost or restored store has forgotten.
        if last == NO_ROUND or plan.number != last + 1:
            receipts = receipts._replace(since=plan.number)
        return [
            Opened(plan, receipts),
            Moved(Phase.OPEN, f"{len(plan.clients):,} clients may upload"),
        ]

    def allot(self, number: int, leaf: bytes, wanted: Places) -> tuple[list[Event], Places]:
        """Set a leaf's part of `max_clients` to what it wants, or to all that the others leave.

        The serial keeps a delayed request from undoing a later one.
        """
        self.check_open(number)
        serial = self._allotted[leaf].serial if leaf in self._allotted else 0
        if wanted.serial != serial or wanted.count is None:
            return [], Places(serial=serial, count=None)
        others = sum(each.places for each in self._allotted.values() if each.leaf != leaf)
        count = min(wanted.count, room := self.job.max_clients - others)
        reply = Places(serial=serial + 1, count=count, are_all_taken=count == room)
        return [Allotted(leaf, serial + 1, count)], reply

    def close(self, number: int) -> list[Event]:
        """Take no more uploads."""
        return [Moved(Phase.CLOSING)] * self.is_in(number, Phase.OPEN)

    def publish(self, number: int, digest: bytes) -> list[Event]:
        """End a round with its result."""
        events: list[Event] = [Published(number, self.plan.clients, digest), Moved(Phase.DONE)]
        return events * self.is_in(number, Phase.SEALED)

    def fail(self, number: int, reason: str) -> list[Event]:
        """End a round with no result."""
        is_running = number == self.plan.number and self.phase.is_running
        return [Moved(Phase.FAILED, reason)] * is_running

    def finish(self) -> list[Event]:
        """Send the clients home."""
        self.check_between_rounds()
        return [Moved(Phase.FINISHED)] * (self.phase is not Phase.FINISHED)

    def is_in(self, number: int, phase: Phase) -> bool:
        """Tell whether the latest round has this number and phase."""
        return self.is_current and (self.plan.number, self.phase) == (number, phase)

    # What any other funnel decides

    def should_join(self, status: Status) -> bool:
        """Tell whether the parent is in a round that this funnel has yet to store."""
        return status.number > self.plan.number and status.phase in {Phase.OPEN, Phase.CLOSING}

    def join(self, plan: Plan) -> list[Event]:
        """Store such a round. It is open here once `follow` says so."""
        return [Opened(plan, self.receipts)] * (plan.number > self.plan.number)

    def follow(self, status: Status) -> list[Event]:
        """Enter the parent's phase. Uploads stop at once, even if the store cannot be written."""
        is_same = (status.number, status.token) == (self.plan.number, self.plan.token)
        is_lost = status.number <= self.plan.number and not is_same
        if is_lost or (is_same and self.has_ended and status.phase.is_running):
            self._enter(Phase.IDLE)
            raise ProtocolError(
                f"the parent is at round {status.number}, but this funnel has seen another round "
                f"{self.plan.number}; have the coordinator open a round with a higher number"
            )
        self._enter(status.phase if is_same or status.phase is Phase.FINISHED else Phase.IDLE)
        # An idle parent in the same round may only have lost touch with the root.
        is_over = not is_same or not (self.phase.is_running or self.phase is Phase.IDLE)
        return [Moved(self.phase)] * (is_over and not self.has_ended)

    def _enter(self, phase: Phase, detail: str = "") -> None:
        if phase is Phase.CLOSING and not self.is_in(self.plan.number, phase):
            self.children.start_watch()
        self.phase, self.detail, self.is_current = phase, detail, True

    def _is_new(
        self, number: int, event: Counted | Abstained, counted: Mapping[bytes, bytes], pending: int
    ) -> bool:
        if isinstance(event, Abstained):
            return self._is_new_from_client(number, *event)
        members, taken = nonces_in(event.members), len(self.members) + pending
        if event.child is None:
            if not self._is_new_from_client(number, *next(iter(members.items()))):
                return False
            if self.needs_places and taken >= self.places:
                raise no_place()
            if taken >= self.job.max_clients:
                raise GoneError(f"round {number} is full; take part in the next one")
            return True
        if not self.wants_sum(number, event.child):
            return False
        if not self.plan.clients.holds(ids_in(event.members)).all():
            raise ProtocolError(f"the sum has a client not admitted to round {number}")
        check_are_new(members, counted)
        if taken + len(members) > self.job.max_clients:
            raise ProtocolError(f"the sum would take round {number} past the job's max_clients")
        return True

    def _is_new_from_client(self, number: int, client: bytes, nonce: bytes) -> bool:
        if is_new := self.wants_upload(number, client, nonce):
            self.check_in_touch()
        return is_new


def no_place(seconds: float = 0) -> BusyError:
    """Return the refusal of an upload for which a leaf has no place."""
    reason = "every place in the round is taken just now; try again"
    return BusyError(reason, HEARTBEAT_SECONDS + seconds)


def sender_of(event: Counted | Abstained) -> bytes:
    """Return the id of the client or the child that an event comes from."""
    if isinstance(event, Abstained):
        return event.client
    return event.child or next(iter(nonces_in(event.members)))

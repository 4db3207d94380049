"""Matches messages to a program's steps. Every driver is a loop around this."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from falkor_torch.errors import DropoutError, ProtocolError
from falkor_torch.parties.program import Expect, Inbox, PartyId, Program, Send
from falkor_torch.wire import Buffer

T = TypeVar("T")

MAX_EARLY_BYTES = 2**30  # from one sender, for steps that the program has not reached
_BOOKKEEPING_BYTES = 1024  # so that empty messages count too


@dataclass(frozen=True, slots=True)
class Envelope:
    """A message on its way. The driver vouches for `sender`.

    Attributes:
        serial: How often the sender had sent this step to this receiver before.
    """

    sender: PartyId
    receiver: PartyId
    step: str
    serial: int
    body: Buffer = field(repr=False)


class Party(Generic[T]):
    """A running program. It drops late and repeated messages, and keeps early ones.

    Attributes:
        expecting: What the program is blocked on, if anything.
        result: What it returned, once it is `done`.
    """

    result: T

    def __init__(self, me: PartyId, program: Program[T]) -> None:
        self.me = me
        self.done = False
        self.expecting: Expect | None = None
        self._program = program
        self._sent: Counter[tuple[PartyId, str]] = Counter()
        self._asked: Counter[tuple[PartyId, str]] = Counter()
        self._early: dict[tuple[PartyId, str, int], Buffer] = {}
        self._early_bytes: Counter[PartyId] = Counter()
        self._gone: dict[PartyId, str] = {}
        self._awaited: set[PartyId] = set()
        self._inbox: Inbox = {}
        self._faults: dict[PartyId, str] = {}

    @property
    def ready(self) -> bool:
        """Whether `run` would make progress."""
        return not self.done and not self._awaited

    def run(self) -> Iterator[Envelope]:
        """Run the program until it must wait or it ends, and yield what it sends."""
        while self.ready:
            try:
                # A new generator takes only None, and a Send has no answer.
                request = self._program.send(self._close_step())  # type: ignore[arg-type]
            except StopIteration as stop:
                self.done, self.result = True, stop.value
                return
            if isinstance(request, Send):
                for receiver, body in request.bodies.items():
                    serial = self._sent[receiver, request.step]
                    self._sent[receiver, request.step] += 1
                    yield Envelope(self.me, receiver, request.step, serial, body)
            else:
                self._open_step(request)

    def receive(self, envelope: Envelope) -> None:
        """Take a message, in any order."""
        sender, step, serial = key = envelope.sender, envelope.step, envelope.serial
        asked = self._asked[sender, step]
        if serial < asked:
            step_is_open = self.expecting is not None and self.expecting.step == step
            if step_is_open and serial == asked - 1 and sender in self._awaited:
                self._accept(sender, envelope.body)
        elif not (self.done or key in self._early or sender in self._gone):
            self._early_bytes[sender] += _cost(envelope.body)
            if self._early_bytes[sender] > MAX_EARLY_BYTES:
                self.lose(sender, "sent too much ahead of time")
            else:
                self._early[key] = envelope.body

    def lose(self, peer: PartyId, reason: str) -> None:
        """Expect nothing more from a peer. What it has sent already still counts."""
        self._gone.setdefault(peer, reason)
        if peer in self._awaited:
            self._awaited.remove(peer)
            self._faults[peer] = reason

    def time_out(self) -> None:
        """Stop waiting for the current step."""
        self._faults.update(dict.fromkeys(self._awaited, "did not answer in time"))
        self._awaited.clear()

    def _open_step(self, expect: Expect) -> None:
        self.expecting = expect
        self._awaited = set(expect.senders)
        for sender in expect.senders:
            body = self._early.pop((sender, expect.step, self._asked[sender, expect.step]), None)
            self._asked[sender, expect.step] += 1
            if body is not None:
                self._early_bytes[sender] -= _cost(body)
                self._accept(sender, body)
            elif sender in self._gone:
                self.lose(sender, self._gone[sender])

    def _accept(self, sender: PartyId, body: Buffer) -> None:
        assert self.expecting is not None
        self._awaited.remove(sender)
        size, limit, fold = memoryview(body).nbytes, self.expecting.max_bytes, self.expecting.fold
        if size > limit:
            self._faults[sender] = f"sent {size:,} bytes where the limit is {limit:,}"
        elif fold is None:
            self._inbox[sender] = body
        else:
            try:
                fold(sender, body)
                self._inbox[sender] = b""
            except ProtocolError as error:
                self._faults[sender] = f"was refused: {error}"

    def _close_step(self) -> Inbox | None:
        if self.expecting is None:
            return None
        expect, inbox, faults = self.expecting, self._inbox, self._faults
        self.expecting, self._inbox, self._faults = None, {}, {}
        needed = len(expect.senders) if expect.at_least is None else expect.at_least
        if len(inbox) < needed:
            self._program.close()
            causes = "".join(f"; party {peer} {faults[peer]}" for peer in sorted(faults)[:3])
            raise DropoutError(
                f"party {self.me} aborted at the step {expect.step!r}: it needs {needed:,} "
                f"messages and has {len(inbox):,}{causes}"
            )
        return dict(sorted(inbox.items()))


def _cost(body: Buffer) -> int:
    return memoryview(body).nbytes + _BOOKKEEPING_BYTES

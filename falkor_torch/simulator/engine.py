"""Runs party programs one at a time, on a clock by which they all run at once."""

import heapq
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from falkor_torch.errors import ArgumentError, ProtocolError
from falkor_torch.parties import Envelope, Expect, Party, PartyId, Program
from falkor_torch.simulator.links import Links
from falkor_torch.simulator.report import Cost

T = TypeVar("T")

# What arrives in place of a message, each with its extra delay in seconds.
Interference: TypeAlias = Callable[[Envelope], Iterable[tuple[Envelope, float]]]


class EventQueue(Generic[T]):
    """Runs a set-up or a round. A party's clock moves on by the CPU time that its program takes.

    Attributes:
        results: What each party that finished returned.
        aborts: The errors of the others, in order.
        steps: How many bytes the clients sent at each step.
    """

    def __init__(
        self,
        programs: Mapping[PartyId, Program[T]],
        server: PartyId,
        parties: int,
        links: Links,
        interfere: Interference | None,
    ) -> None:
        self.results: dict[PartyId, T] = {}
        self.aborts: dict[PartyId, ProtocolError] = {}
        self.steps: Counter[str] = Counter()
        self._running = {me: Party(me, program) for me, program in programs.items()}
        self._server, self._links, self._interfere = server, links, interfere
        self._network = links.network
        self._cores = [0.0] * (self._network.cores or 0)  # a heap of when each is free
        self._clock, self._compute = [0.0] * parties, [0.0] * parties
        self._sent, self._received = [0] * parties, [0] * parties
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._now = 0.0
        self._timed: Expect | None = None

    def run(self) -> None:
        """Run until every party has finished or aborted."""
        self._links.reset()
        for me in range(len(self._clock)):
            if me in self._running:
                self._act(me)
            else:
                self._close_links(me, "had left")
        while self._running:
            if self._events:
                self._now, _, event = heapq.heappop(self._events)
                event()
            else:  # what they wait for will never come
                stuck = self._server if self._server in self._running else next(iter(self._running))
                self._act(stuck, Party.time_out)

    def cost(self) -> Cost:
        """Sum up. The clock stops when the last party that gets a result has it."""
        finished = [self._clock[me] for me, result in self.results.items() if result is not None]
        stayed = [self._compute[me] for me in self.results if me < self._server]
        clients, servers = slice(self._server), slice(self._server, None)
        return Cost(
            seconds=max(finished, default=0.0),
            client_seconds=statistics.fmean(stayed or [0]),
            server_seconds=max(self._compute[servers]),
            client_bytes_sent=max(self._sent[clients]),
            client_bytes_received=max(self._received[clients]),
            server_bytes_sent=sum(self._sent[servers]),
            server_bytes_received=sum(self._received[servers]),
        )

    def _at(self, when: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), event))

    def _act(
        self, me: PartyId, prompt: Callable[[Party[T]], None] | None = None, transport: float = 0.0
    ) -> None:
        """Prompt a party, which costs it `transport` seconds, and let it run as far as it can."""
        if (party := self._running.get(me)) is None:
            return
        began = max(self._clock[me], self._now, *self._cores[:1])
        outgoing, start = [], time.thread_time()
        try:
            if prompt:
                prompt(party)
            for envelope in party.run():
                transport += self._network.overhead
                outgoing.append((envelope, began + transport + time.thread_time() - start))
        except ProtocolError as error:
            self.aborts[me] = error.with_traceback(None)  # which would keep its vectors
        spent = transport + time.thread_time() - start
        self._clock[me] = began + spent
        if self._cores:
            heapq.heapreplace(self._cores, self._clock[me])
        self._compute[me] += spent
        for envelope, when in outgoing:
            self._send(envelope, when)
        if party.done:
            self.results[me] = self._running.pop(me).result
            self._close_links(me, "had already finished")
        elif me in self.aborts:
            del self._running[me]
            self._close_links(me, "left")
        elif me == self._server:
            self._set_deadline(party)

    def _send(self, envelope: Envelope, when: float) -> None:
        ends = envelope.sender, envelope.receiver
        if self._server not in ends or envelope.receiver not in range(len(self._clock)):
            raise ArgumentError(
                f"party {envelope.sender} has no link to party {envelope.receiver}; all links end "
                "at the server, so use falkor_torch.schemes.relay"
            )
        size = memoryview(envelope.body).nbytes
        self._sent[envelope.sender] += size
        if envelope.sender < self._server:
            self.steps[envelope.step] += size
        first, last = self._links.send(envelope.sender, envelope.receiver, size, when)
        for copy, delay in self._interfere(envelope) if self._interfere else [(envelope, 0.0)]:
            self._at(first + delay, partial(self._arrive, copy, last + delay))

    def _arrive(self, envelope: Envelope, last: float) -> None:
        me, size = envelope.receiver, memoryview(envelope.body).nbytes
        self._received[me] += size
        complete = self._links.receive(me, size, self._now, last)
        receive = partial(Party.receive, envelope=envelope)
        self._at(complete, partial(self._act, me, receive, self._network.overhead))

    def _close_links(self, me: PartyId, reason: str) -> None:
        """Tell the other end of each link, after all that was sent on it."""
        if self._network.deadline is not None or self._interfere:  # which may delay messages
            return

        def arrive(peer: PartyId) -> None:
            complete = self._links.receive(peer, 0, self._now, self._now)
            self._at(
                complete, partial(self._act, peer, partial(Party.lose, peer=me, reason=reason))
            )

        for peer in self._running if me == self._server else [self._server]:
            self._at(self._links.send(me, peer, 0, self._clock[me])[0], partial(arrive, peer))

    def _set_deadline(self, server: Party[T]) -> None:
        if self._network.deadline is None or server.expecting is self._timed:
            return
        self._timed = expect = server.expecting

        def expire() -> None:
            if server.expecting is expect:
                self._act(server.me, Party.time_out)

        self._at(self._clock[server.me] + self._network.deadline, expire)

"""One aggregation of a job."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from falkor_torch.aggregation.round_id import RoundId, check_same_job
from falkor_torch.aggregation.ticket import Ticket
from falkor_torch.encoding.encoder import Starts
from falkor_torch.errors import ArgumentError, ProtocolError, check_type

if TYPE_CHECKING:
    from falkor_torch.aggregation.job import Job


@dataclass(frozen=True)
class Round:
    """Every party gets it from `job.round(...)`, with the same arguments.

    Attributes:
        starts: From `starts_of`. None if this party has only the model's hash.
    """

    job: Job = field(repr=False)
    id: RoundId
    starts: Starts | None = field(default=None, repr=False, compare=False)

    @property
    def number(self) -> int:
        """The round's number."""
        return self.id.number

    @property
    def context(self) -> bytes:
        """What else the round is bound to."""
        return self.id.context

    @property
    def model_hash(self) -> bytes | None:
        """What a party that needs no values may give in place of the model."""
        return self.id.model_hash or None

    @property
    def digest(self) -> bytes:
        """The hash of all that the round is bound to."""
        return self.id.digest

    def checked_starts(self) -> Starts:
        """Return what is taken off each update, or refuse a round that lacks its model."""
        if self.job.updates == "changes" or not (self.model_hash or self.job.needs_model):
            return ()
        if self.starts is None:
            raise ArgumentError(
                'this job has updates="models", and takes the round\'s model off each; pass the '
                "state_dict that the clients start from as model="
            )
        return self.starts


def ticket_values(
    job: Job, number: int, tickets: Iterable[Ticket]
) -> tuple[tuple[int, bytes], ...]:
    """Return a round's tickets as its id holds them, if there is one of each server, or none."""
    check_type("tickets", tickets, Iterable)
    values = []
    for ticket in tickets:
        check_type("each ticket", ticket, Ticket)
        check_same_job("a ticket", ticket.job_digest, job.digest)
        if ticket.number != number:
            raise ProtocolError(
                f"the ticket of server {ticket.server} is for round {ticket.number}, not round "
                f"{number}; ask it for another"
            )
        values.append((ticket.server, ticket.value))
    servers = sorted(server for server, _ in values)
    if servers and servers != list(range(len(job.servers))):
        raise ProtocolError(
            f"a round needs one ticket from each of servers 0 to {len(job.servers) - 1}, "
            f"but these are from {servers}"
        )
    return tuple(sorted(values))

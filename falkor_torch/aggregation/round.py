"""One aggregation of a job, and the model that it starts from."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from falkor_torch import labels, wire
from falkor_torch.aggregation.round_id import RoundId, check_same_job
from falkor_torch.aggregation.ticket import Ticket
from falkor_torch.encoding import Layout, StateDict
from falkor_torch.errors import ArgumentError, ProtocolError, check_type
from falkor_torch.mpc.optimizers import extreme, real_view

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
    starts: tuple[Tensor, ...] | None = field(default=None, repr=False, compare=False)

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

    def checked_starts(self) -> tuple[Tensor, ...]:
        """Return what is taken off each update, or refuse a round that lacks its model."""
        if self.job.updates == "changes" or not (self.model_hash or self.job.needs_model):
            return ()
        if self.starts is None:
            raise ArgumentError(
                'this job has updates="models", and takes the round\'s model off each; pass the '
                "state_dict that the clients start from as model="
            )
        return self.starts


def hash_of(model: StateDict) -> bytes:
    """Hash each tensor's name, dtype, shape and bytes, in the order of the names."""
    layout = Layout(tuple(sorted(Layout.of(model).entries)))
    writer = wire.Writer()
    layout.write(writer)
    digest = hashlib.sha256(b"".join([labels.MODEL, *writer.buffers]))
    for tensor in layout.arrange(model):
        digest.update(wire.bytes_of(tensor))
    return digest.digest()


def starts_of(job: Job, model: StateDict) -> tuple[Tensor, ...]:
    """Copy what a job takes off each of its entries, or an empty tensor where that is nothing.

    A `state_dict()` shares its storage with a model that may go on to be trained in place.
    """
    if job.updates == "changes":
        return ()
    starts, nothing = [], torch.empty(0, device="cpu")
    for name, shape, dtype in job.layout.entries:
        start = model.get(name)
        if start is None or start.shape != shape or not torch.can_cast(start.dtype, dtype):
            if job.needs_model:
                raise ArgumentError(
                    f"the round's model has no {name!r} of shape {list(shape)} and dtype {dtype} "
                    "to take off the updates; pass the whole state_dict that the clients start from"
                )
            starts.append(nothing)
        elif dtype.is_floating_point or dtype.is_complex or job.works_on_shares:
            row_major = torch.contiguous_format
            starts.append(start.detach().to(dtype, copy=True, memory_format=row_major))
            if not job.needs_model:  # an infinity, as in a fresh observer, would spoil any update
                _zero_non_finite(starts[-1])
            elif not math.isfinite(extreme(starts[-1])):
                raise ArgumentError(
                    f"the round's model has a NaN or an infinity in {name!r}, as {dtype}, so no "
                    "update has a change there; mend the model, or leave that out of the template"
                )
        else:  # a mean of integers is exact as it is
            starts.append(nothing)
    return tuple(starts)


def _zero_non_finite(tensor: Tensor) -> None:
    numbers = real_view(tensor)
    if numbers.itemsize > 1:
        numbers.nan_to_num_(0, 0, 0)
    else:
        numbers.copy_(numbers.float().nan_to_num_(0, 0, 0))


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

"""What a simulation tells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class Cost:
    """What a phase took.

    Bytes are those of message bodies, without the transport's framing.

    Attributes:
        seconds: From the start until the result exists, by the virtual clock.
        client_seconds: Of computation, on average over the clients that finished.
        server_seconds: Of computation, by the busiest server.
        client_bytes_sent: The most by one client.
        client_bytes_received: The most by one client.
        server_bytes_sent: By all servers.
        server_bytes_received: By all servers.
    """

    seconds: float
    client_seconds: float
    server_seconds: float
    client_bytes_sent: int
    client_bytes_received: int
    server_bytes_sent: int
    server_bytes_received: int

    @classmethod
    def mean(cls, costs: Sequence[Self]) -> Self:
        """Average some phases."""
        return cls(
            **{
                each.name: each.type(sum(getattr(c, each.name) for c in costs) / len(costs))  # type: ignore[operator]
                for each in fields(cls)
            }
        )


@dataclass(frozen=True, eq=False)
class Report(Cost):
    """The result of the last round, and the mean cost of a round without the set-up.

    Attributes:
        sum: int64[length].
        clients: The indices of those whose inputs it adds, in order.
        error_bound: How far a value of `sum` may be from the truth. It is 0 unless the protocol
            is approximate.
        setup: The cost of what is done once for all rounds.
        rounds: How many there were.
        steps: The steps at which clients sent something, in order, with their bytes in all.
        left: Why each party that left early did so.
    """

    sum: Tensor = field(repr=False)
    clients: list[int] = field(repr=False)
    error_bound: int
    setup: Cost
    rounds: int
    steps: Mapping[str, int]
    left: Mapping[int, str] = field(repr=False)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def amortised_seconds(self) -> float:
        """The time of a round with its share of the set-up."""
        return self.seconds + self.setup.seconds / self.rounds

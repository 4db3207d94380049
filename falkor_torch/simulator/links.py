"""The model of the network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from falkor_torch.errors import ArgumentError, checked_integer
from falkor_torch.parties import PartyId


@dataclass(frozen=True)
class Network:
    """A star with the server at its centre. Times are in seconds, and rates in bits a second.

    Attributes:
        latency: One way, between the server and any other party. From a list of measurements,
            each party draws its own.
        client_bandwidth: Of each client, in each direction.
        server_bandwidth: Of each server, in each direction.
        deadline: By default a dropout closes its link, and the server notices. With a deadline it
            falls silent, and the server waits that long at each step, for the slow ones too.
        overhead: What each end of a message spends on its transport, as computation.
        cores: How many all parties share, as in a test on one machine. By default each has one.
    """

    latency: float | Sequence[float] = 0.0
    client_bandwidth: float = math.inf
    server_bandwidth: float = math.inf
    deadline: float | None = None
    overhead: float = 0.0
    cores: int | None = None

    def __post_init__(self) -> None:
        latencies = np.asarray(self.latency)
        if not (
            latencies.dtype.kind in "iuf"
            and latencies.ndim <= 1
            and latencies.size
            and np.all(np.isfinite(latencies) & (latencies >= 0))
        ):
            raise ArgumentError("latency must be 0 or more seconds, or a list of such numbers")
        if not (isinstance(self.overhead, Real) and 0 <= float(self.overhead) < math.inf):
            raise ArgumentError(f"overhead must be 0 or more seconds, not {self.overhead!r}")
        if self.cores is not None:
            checked_integer("cores", self.cores, 1, 2**20)
        optional = () if self.deadline is None else ("deadline",)
        for name in ("client_bandwidth", "server_bandwidth", *optional):
            value = getattr(self, name)
            if not (isinstance(value, Real) and float(value) > 0):
                raise ArgumentError(f"{name} must be a number above 0, not {value!r}")


class Links:
    """Each party's place in a network. It sends one message at a time, and receives one."""

    def __init__(self, network: Network, server: PartyId, parties: int, seed: int) -> None:
        self.network = network
        draws = np.random.default_rng(seed).choice(np.atleast_1d(network.latency), parties)
        draws[server] = 0
        self._distance: list[float] = draws.tolist()
        self._seconds_a_byte = [
            8 / (network.client_bandwidth if party < server else network.server_bandwidth)
            for party in range(parties)
        ]
        self.reset()

    def reset(self) -> None:
        """Start again from time 0."""
        self._sending_until = [0.0] * len(self._distance)
        self._receiving_until = [0.0] * len(self._distance)

    def send(
        self, sender: PartyId, receiver: PartyId, size: int, now: float
    ) -> tuple[float, float]:
        """Queue a message, and return when its first and last bytes could arrive."""
        start = max(now, self._sending_until[sender])
        self._sending_until[sender] = end = start + size * self._seconds_a_byte[sender]
        latency = self._distance[sender] + self._distance[receiver]
        return start + latency, end + latency

    def receive(self, receiver: PartyId, size: int, first: float, last: float) -> float:
        """Return when a message is complete. Call this in the order of the first bytes."""
        start = max(first, self._receiving_until[receiver])
        self._receiving_until[receiver] = end = start + size * self._seconds_a_byte[receiver]
        return max(end, last)

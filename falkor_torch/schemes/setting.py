"""What all parties agree on before they start."""

import math
from dataclasses import dataclass
from numbers import Real

from falkor_torch.errors import ArgumentError, check_type, checked_integer
from falkor_torch.parties import PartyId

MAX_CLIENTS = 10**6
MAX_LENGTH = 2**28
MAX_ROUNDS = 10**6
DEFAULT_RATE = 0.05


@dataclass(frozen=True)
class Setting:
    """The size of an aggregation, and what it must withstand.

    The clients are the parties 0 to `clients - 1`, and the server is the next one.

    Attributes:
        length: How many integers each client adds.
        active_server: Whether inputs must stay private from a server that breaks the rules.
        corrupt_rate: The largest share of the clients that may collude with the server.
        dropout_rate: The largest share of the clients that may vanish.
        rounds: How many aggregations one set-up serves.
    """

    clients: int
    length: int
    active_server: bool = False
    corrupt_rate: float = DEFAULT_RATE
    dropout_rate: float = DEFAULT_RATE
    rounds: int = 1

    def __post_init__(self) -> None:
        checked_integer("the number of clients", self.clients, 2, MAX_CLIENTS)
        checked_integer("the length of an input", self.length, 1, MAX_LENGTH)
        checked_integer("rounds", self.rounds, 1, MAX_ROUNDS)
        check_type("active_server", self.active_server, bool)
        for name in ("corrupt_rate", "dropout_rate"):
            rate = getattr(self, name)
            if not isinstance(rate, Real) or not 0 <= float(rate) < 1:
                raise ArgumentError(f"{name} must be at least 0 and below 1, not {rate!r}")
        self.require(self.survivors - self.corrupt >= 2, "two honest clients in every sum")

    @property
    def everyone(self) -> range:
        """The clients."""
        return range(self.clients)

    @property
    def server(self) -> PartyId:
        """The party to which all others are linked."""
        return self.clients

    @property
    def corrupt(self) -> int:
        """How many clients may collude with the server."""
        return math.floor(round(self.corrupt_rate * self.clients, 6))

    @property
    def dropouts(self) -> int:
        """How many clients may vanish. It is rounded up, as far as two remain."""
        return min(math.ceil(round(self.dropout_rate * self.clients, 6)), self.clients - 2)

    @property
    def survivors(self) -> int:
        """The fewest clients that a sum may count."""
        return self.clients - self.dropouts

    def require(self, condition: bool, need: str) -> None:
        """Refuse rates that leave a protocol without something that it needs."""
        if not condition:
            raise ArgumentError(
                f"with {self.corrupt:,} of {self.clients:,} clients corrupt and {self.dropouts:,} "
                f"dropping out, there cannot be {need}; lower corrupt_rate or dropout_rate"
            )

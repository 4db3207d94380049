"""A set of client ids at 16 bytes each, with no Python for each client."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from falkor_torch.aggregation.cohort import ID_DTYPE
from falkor_torch.crypto import FINGERPRINT_BYTES
from falkor_torch.errors import ArgumentError, ProtocolError


@dataclass(frozen=True, repr=False)
class ClientSet(Collection[bytes]):
    """Client ids.

    Attributes:
        packed: The ids one after the other, in rising order.
    """

    packed: bytes = b""

    def __post_init__(self) -> None:
        if len(self.packed) % FINGERPRINT_BYTES or (self.ids()[1:] <= self.ids()[:-1]).any():
            raise ProtocolError("a list of clients is cut short, out of order or repeats an id")

    @classmethod
    def of(cls, clients: Collection[bytes]) -> Self:
        """Pack any collection of ids."""
        if isinstance(clients, cls):
            return clients
        if not all(isinstance(each, bytes) and len(each) == FINGERPRINT_BYTES for each in clients):
            raise ArgumentError(f"a client's id is {FINGERPRINT_BYTES} bytes, such as client.id")
        return cls(b"".join(sorted(set(clients))))

    def ids(self) -> NDArray[np.bytes_]:
        """Return the ids as an array."""
        return np.frombuffer(self.packed, ID_DTYPE)

    def holds(self, ids: NDArray[np.bytes_]) -> NDArray[np.bool_]:
        """Tell for each of `ids` whether it is here."""
        return np.searchsorted(self.ids(), ids, "right") > np.searchsorted(self.ids(), ids)

    def rank(self, client: bytes) -> int:
        """Count the ids below `client`."""
        return int(np.searchsorted(self.ids(), np.frombuffer(client, ID_DTYPE))[0])

    def __and__(self, other: "ClientSet") -> "ClientSet":
        return ClientSet(self.ids()[other.holds(self.ids())].tobytes())

    def __sub__(self, other: "ClientSet") -> "ClientSet":
        return ClientSet(self.ids()[~other.holds(self.ids())].tobytes())

    def __contains__(self, client: object) -> bool:
        if not isinstance(client, bytes) or len(client) != FINGERPRINT_BYTES:
            return False
        return self.packed.startswith(client, self.rank(client) * FINGERPRINT_BYTES)

    def __iter__(self) -> Iterator[bytes]:
        clients: list[bytes] = self.ids().view(f"V{FINGERPRINT_BYTES}").tolist()
        return iter(clients)

    def __len__(self) -> int:
        return len(self.packed) // FINGERPRINT_BYTES

    def __repr__(self) -> str:
        return f"ClientSet({len(self):,} clients)"

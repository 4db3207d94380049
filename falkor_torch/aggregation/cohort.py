"""Who took part in a round."""

import hashlib
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import override

from falkor_torch import labels, ops, wire
from falkor_torch.aggregation.round_id import RoundId
from falkor_torch.crypto import FINGERPRINT_BYTES
from falkor_torch.errors import ProtocolError

NONCE_BYTES = 16
MEMBER_BYTES = FINGERPRINT_BYTES + NONCE_BYTES

# As fixed-width strings, numpy sorts and searches ids in byte order.
ID_DTYPE = np.dtype(f"S{FINGERPRINT_BYTES}")


@dataclass(frozen=True, repr=False)
class Cohort(wire.Message):
    """A round and its clients: all that a server needs to cancel their masks.

    Attributes:
        members: Each client's id and then its nonce, in the order of the ids.
    """

    KIND = wire.Kind.COHORT
    VERSION = 2

    round: RoundId
    members: bytes

    def __post_init__(self) -> None:
        if not isinstance(self.members, bytes) or len(self.members) % MEMBER_BYTES:
            raise ProtocolError(f"a cohort's members must be bytes, {MEMBER_BYTES} for each")
        ids = self.ids()
        if (ids[1:] <= ids[:-1]).any():
            raise ProtocolError("the cohort repeats a client, or is out of order; ask a Funnel")

    @classmethod
    def of(cls, round_: RoundId, nonces: Mapping[bytes, bytes]) -> Self:
        """Return the cohort of clients with these nonces."""
        return cls(round_, b"".join(sorted(map(b"".join, nonces.items()))))

    def by_client(self) -> dict[bytes, bytes]:
        """Return each client's nonce."""
        return nonces_in(self.members)

    def __len__(self) -> int:
        return len(self.members) // MEMBER_BYTES

    @cached_property
    def digest(self) -> bytes:
        """The hash of the round and the members."""
        digest = hashlib.sha256(labels.COHORT + self.round.digest)
        digest.update(self.members)
        return digest.digest()

    @property
    def clients(self) -> list[bytes]:
        """The clients' ids."""
        clients: list[bytes] = self.ids().view(f"V{FINGERPRINT_BYTES}").tolist()
        return clients

    def ids(self) -> NDArray[np.bytes_]:
        """Return the clients' ids as an array."""
        return ids_in(self.members)

    def nonces(self) -> NDArray[np.uint8]:
        """Return a row for each client."""
        rows = np.frombuffer(self.members, np.uint8).reshape(-1, MEMBER_BYTES)
        return rows[:, FINGERPRINT_BYTES:]

    @override
    def write(self, writer: wire.Writer) -> None:
        self.round.write(writer)
        writer.blob(self.members)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        return cls(RoundId.read(reader), reader.blob())

    def __repr__(self) -> str:
        return f"Cohort({self.round}, {len(self):,} clients)"


def ids_in(members: bytes) -> NDArray[np.bytes_]:
    """Return the ids, from ids that are each followed by a nonce."""
    return np.frombuffer(members, ID_DTYPE)[::2]


def nonces_in(members: bytes) -> dict[bytes, bytes]:
    """Return each client's nonce, from the same."""
    return dict(struct.iter_unpack(f"{FINGERPRINT_BYTES}s{NONCE_BYTES}s", members))


def check_are_new(clients: Iterable[bytes], counted: Mapping[bytes, bytes]) -> None:
    """Refuse to count a client twice."""
    if twice := [client for client in clients if client in counted]:
        raise ProtocolError(
            f"client {min(twice).hex()} is in this sum already; merge each child once, "
            "and have each client upload to one funnel"
        )


def mask_keys(secrets: Tensor, round_: RoundId, nonces: NDArray[np.uint8]) -> tuple[Tensor, Tensor]:
    """Derive a key and an IV from each secret, with the salt `round digest || nonce`.

    A client has one nonce for all its secrets, and a server one for each.
    """
    salts = np.empty((len(secrets), wire.DIGEST_BYTES + NONCE_BYTES), np.uint8)
    salts[:, : wire.DIGEST_BYTES] = np.frombuffer(round_.digest, np.uint8)
    salts[:, wire.DIGEST_BYTES :] = nonces
    return ops.derive_keys(secrets, torch.as_tensor(salts, device=secrets.device))

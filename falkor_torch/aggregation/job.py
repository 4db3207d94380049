"""What all parties agree on before the first round, and the rounds that follow from it."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from typing_extensions import override

from falkor_torch import wire
from falkor_torch.aggregation.round_id import RoundId
from falkor_torch.crypto import PublicIdentity
from falkor_torch.encoding import Encoding, Layout, StateDict
from falkor_torch.errors import ArgumentError, check_type, checked_integer

MAX_CLIENTS = 2**31 - 1
MAX_PARTIES = 2**14  # of each kind that a job lists
_ID_BYTES = 16
_RELEASE = "mean"


class Job(wire.Message):
    """A model's layout, the servers that will unmask it, and the rules that they enforce.

    Clients must get the job from a source that they trust. A funnel that could choose the servers'
    keys could play every server.

    Args:
        template: A `state_dict` with the names, shapes and dtypes of every update.
        servers: Two or more public identities. An update stays hidden while one is honest.
        min_clients: The smallest cohort that a server will unmask, 2 or more.
        max_clients: The largest. A smaller one leaves room for larger values and weights.
        encoding: How numbers become ring words.
        coordinator: For a deployment, who may ask for shares.
        funnels: For a deployment, who may collect uploads.
        dealer: For a deployment, who deals the randomness for work on shares.
    """

    KIND = wire.Kind.JOB
    STORED = True

    def __init__(
        self,
        template: StateDict | Layout,
        servers: Iterable[PublicIdentity],
        *,
        min_clients: int,
        max_clients: int = 1000,
        encoding: Encoding = Encoding(),
        coordinator: PublicIdentity | None = None,
        funnels: Iterable[PublicIdentity] = (),
        dealer: PublicIdentity | None = None,
    ) -> None:
        check_type("encoding", encoding, Encoding)
        self.id = secrets.token_bytes(_ID_BYTES)
        self.layout = template if isinstance(template, Layout) else Layout.of(template)
        self.encoding = encoding
        self.min_clients = checked_integer("min_clients", min_clients, 2, MAX_CLIENTS)
        self.max_clients = checked_integer("max_clients", max_clients, min_clients, MAX_CLIENTS)
        encoding.scale_bits(self.max_clients)  # refuses a useless one
        self.servers = _checked_parties("servers", servers, fewest=2)
        self.funnels = _checked_parties("funnels", funnels)
        for name, party in (("coordinator", coordinator), ("dealer", dealer)):
            if party is not None:
                check_type(name, party, PublicIdentity)
        self.coordinator = coordinator
        self.dealer = dealer
        self._frozen = True

    @cached_property
    def digest(self) -> bytes:
        """The hash of the whole job, to which every secret and message is bound."""
        return hashlib.sha256(b"falkor/v1/job" + self.to_bytes()).digest()

    @property
    def words(self) -> int:
        """The length of an upload, a masked sum or a share."""
        return self.encoding.words(self.layout)

    def round(self, number: int, context: bytes = b"") -> "Round":
        """Name a round. Servers answer once for each number.

        Put the hash of the global model in `context`: clients that were shown different models
        then cannot be unmasked together.
        """
        return Round(self, RoundId(self.digest, number, context))

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.raw(self.id)
        self.layout.write(writer)
        self.encoding.write(writer)
        writer.text(_RELEASE)
        writer.integer(self.min_clients)
        writer.integer(self.max_clients)
        for group in (self.servers, self.funnels, [self.coordinator], [self.dealer]):
            parties = [party for party in group if party is not None]
            writer.integer(len(parties))
            for party in parties:
                party.write(writer)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        job_id, layout, encoding = reader.raw(_ID_BYTES), Layout.read(reader), Encoding.read(reader)
        if (release := reader.text()) != _RELEASE:
            raise ArgumentError(f"it releases {release[:40]!r}, and only the mean is known here")
        min_clients, max_clients = reader.integer(), reader.integer()
        servers, funnels, coordinator, dealer = (
            [PublicIdentity.read(reader) for _ in range(reader.integer(most))]
            for most in (MAX_PARTIES, MAX_PARTIES, 1, 1)
        )
        job = cls(
            layout,
            servers,
            min_clients=min_clients,
            max_clients=max_clients,
            encoding=encoding,
            coordinator=next(iter(coordinator), None),
            funnels=funnels,
            dealer=next(iter(dealer), None),
        )
        object.__setattr__(job, "id", job_id)
        return job

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, "_frozen"):  # the digest vouches for every field
            raise AttributeError(f"a job cannot change; make a new one with another {name}")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return (
            f"Job({self.digest.hex()[:16]}, {self.layout}, {len(self.servers)} servers, "
            f"{self.min_clients:,} to {self.max_clients:,} clients)"
        )


@dataclass(frozen=True)
class Round:
    """One aggregation of a job. Every party gets it from `job.round(number, context)`."""

    job: Job = field(repr=False)
    id: RoundId

    @property
    def number(self) -> int:
        """The round's number."""
        return self.id.number

    @property
    def context(self) -> bytes:
        """What else the round is bound to."""
        return self.id.context

    @property
    def digest(self) -> bytes:
        """The hash of the job, the number and the context."""
        return self.id.digest


def _checked_parties(
    name: str, parties: Iterable[PublicIdentity], fewest: int = 0
) -> tuple[PublicIdentity, ...]:
    listed = tuple(parties) if isinstance(parties, Iterable) else None
    if listed is None or not all(isinstance(party, PublicIdentity) for party in listed):
        raise ArgumentError(f"{name} must be a list of public identities, such as identity.public")
    checked_integer(f"the number of {name}", len(listed), fewest, MAX_PARTIES)
    keys = [
        key for party in listed for key in (party.signing_key, party.mlkem_key, party.x25519_key)
    ]
    if len(set(keys)) != len(keys):
        raise ArgumentError(f"{name} repeats a key; give each its own identity")
    return listed

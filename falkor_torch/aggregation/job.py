"""What all parties agree on before the first round, and the rounds that follow from it."""

import hashlib
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NoReturn, Self

from typing_extensions import override

from falkor_torch import labels, wire
from falkor_torch.aggregation.mean import Mean
from falkor_torch.aggregation.options import Options, releases
from falkor_torch.aggregation.output import JointOutput, Output, OutputTerms, Updates
from falkor_torch.aggregation.privacy import Privacy
from falkor_torch.aggregation.round import Round, ticket_values
from falkor_torch.aggregation.round_id import KINDS, RoundId
from falkor_torch.aggregation.starts import hash_of, starts_of
from falkor_torch.aggregation.ticket import Ticket
from falkor_torch.crypto import PublicIdentity, checked_identities
from falkor_torch.encoding import (
    Codec,
    CompactEncoding,
    Encoding,
    Layout,
    Model,
    Section,
    tensors_of,
)
from falkor_torch.errors import ArgumentError, check_type, checked_integer

MAX_CLIENTS = 2**31 - 1
MAX_PARTIES = 2**14  # of each kind that a job lists
_ID_BYTES = 16


class Job(wire.Message):
    """A model's layout, the servers that will unmask it, and the rules that they enforce.

    Clients must get the job from a source that they trust. A funnel that could choose the servers'
    keys could play every server.

    Args:
        template: A `state_dict` with the names, shapes and dtypes of every update, or the path of a
            safetensors file or a folder of them.
        servers: Two or more public identities. An update stays hidden while one is honest.
        min_clients: The smallest cohort that a server will unmask, 2 or more.
        max_clients: The largest. A smaller one leaves room for larger values and weights.
        encoding: How numbers become ring words.
        privacy: Clipping and noise, for differential privacy.
        release: What the servers compute on their shares and open, such as `mpc.FedAdam()`.
            By default, they open the mean.
        updates: "models" if clients hand in trained models, from which the round's model is taken
            off, or "changes" if nothing is to be. A job with `privacy` or an optimiser must say.
        coordinator: For a deployment, who may ask for shares.
        funnels: For a deployment, who may collect uploads.
        dealer: For a deployment, who deals the randomness for work on shares.
    """

    KIND = wire.Kind.JOB
    VERSION = 2
    HASHED_SINCE = 1
    _version = VERSION

    def __init__(
        self,
        template: Model | Layout,
        servers: Iterable[PublicIdentity],
        *,
        min_clients: int,
        max_clients: int = 1000,
        encoding: Encoding = Encoding(),
        privacy: Privacy | None = None,
        release: OutputTerms | None = None,
        updates: Updates | None = None,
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
        self.codec = Codec(self.layout, encoding, self.max_clients)
        self.servers = _checked_parties("servers", servers, fewest=2)
        self.funnels = _checked_parties("funnels", funnels)
        for name, party in (("coordinator", coordinator), ("dealer", dealer)):
            if party is not None:
                check_type(name, party, PublicIdentity)
        if dealer is not None and dealer in (*self.servers, *self.funnels, coordinator):
            raise ArgumentError(
                "the dealer has another role too, and what it deals would reveal the shares; "
                "give it an identity and an operator of its own"
            )
        self.coordinator = coordinator
        self.dealer = dealer
        self.privacy = privacy
        self.release = release
        self._check_privacy_and_release()
        self.output: Output = Mean(self) if release is None else release.output_of(self)
        self.updates = _checked_updates(updates, privacy, release)
        if self.version > 1:  # a stored job has to open, and its clients then set their own budget
            self._check_has_budget()
        self._bytes = b"".join(super().to_buffers())

    @cached_property
    def digest(self) -> bytes:
        """The hash of the whole job, to which every secret and message is bound."""
        return hashlib.sha256(labels.JOB + self.to_bytes()).digest()

    @property
    @override
    def version(self) -> int:
        return self._version

    @property
    def words(self) -> int:
        """The length of an upload or a masked sum."""
        return self.codec.whole.stop

    @property
    def sections(self) -> tuple[Section, ...]:
        """The ranges of those words in which a round moves."""
        return self.codec.sections

    @property
    def share_words(self) -> int:
        """The length of a share, from `server.share` or `server.release`."""
        return self.output.share_words

    @property
    def works_on_shares(self) -> bool:
        """Whether servers run `release` with a dealer, and refuse to hand out their shares."""
        return isinstance(self.output, JointOutput)

    @property
    def needs_model(self) -> bool:
        """Whether a round that had no model to take off its updates would be wrong."""
        return self.updates == "models" and not (self.privacy is None and self.release is None)

    def round(
        self,
        number: int,
        context: bytes = b"",
        *,
        model: Model | bytes | None = None,
        tickets: Iterable[Ticket] = (),
        config: bytes = b"",
        kind: str = KINDS[0],
    ) -> Round:
        """Name a round. Clients that were given different arguments cannot be unmasked together.

        Args:
            number: Servers answer once for each.
            context: Anything else that the clients must agree on.
            model: What the clients start from. The round keeps its own copy, and with
                `updates="models"` takes it off each update. A party that needs no values may give
                another party's `round_.model_hash`.
            tickets: One from each server, unless no server's identity was ever saved.
            config: The settings that the clients were sent.
            kind: "training" or "evaluation".
        """
        if kind not in KINDS:
            raise ArgumentError(f"a round's kind must be one of {KINDS}")
        values = ticket_values(self, number, tickets)
        if model is None or isinstance(model, bytes):
            model_hash, starts = model or b"", None
        else:
            model = tensors_of(model)
            model_hash, starts = hash_of(model), starts_of(self, model)
        id_ = RoundId(self.digest, number, context, kind, model_hash, config, values)
        return Round(self, id_, starts)

    @override
    def to_buffers(self) -> list[wire.Buffer]:
        return [self._bytes]  # as they were received, so that no release changes the digest

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.raw(self.id)
        self.layout.write(writer)
        self.encoding.write(writer)
        writer.text(Options(self.privacy, self.release, self.updates).to_text())
        writer.integer(self.min_clients)
        writer.integer(self.max_clients)
        for group in (self.servers, self.funnels, [self.coordinator], [self.dealer]):
            parties = [party for party in group if party is not None]
            writer.integer(len(parties))
            for party in parties:
                writer.blob(party.to_bytes())

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        job_id, layout, encoding = reader.raw(_ID_BYTES), Layout.read(reader), Encoding.read(reader)
        options = Options.from_text(reader.text(), reader.version)
        min_clients, max_clients = reader.integer(), reader.integer()
        servers, funnels, coordinator, dealer = (
            [_read_party(reader) for _ in range(reader.integer(most))]
            for most in (MAX_PARTIES, MAX_PARTIES, 1, 1)
        )
        job = cls.__new__(cls)
        job._version = reader.version
        cls.__init__(
            job,
            layout,
            servers,
            min_clients=min_clients,
            max_clients=max_clients,
            encoding=encoding,
            **options._asdict(),
            coordinator=next(iter(coordinator), None),
            funnels=funnels,
            dealer=next(iter(dealer), None),
        )
        vars(job).update(id=job_id, _bytes=bytes(reader.received))
        return job

    def _check_privacy_and_release(self) -> None:
        if isinstance(self.encoding, CompactEncoding) and (self.privacy or self.release):
            raise ArgumentError(
                "the compact encoding has no room for privacy= or release=; use the default one"
            )
        if self.privacy is not None:
            check_type("privacy", self.privacy, Privacy)
            bits = self.codec.fraction_bits
            self.privacy.check_job(self.layout, bits, self.max_clients, len(self.servers))
        if self.release is not None and type(self.release) not in releases().values():
            raise ArgumentError(
                f"release must be one of mpc.{'(), '.join(releases())}(), "
                f"not of type {type(self.release).__name__}"
            )

    def _check_has_budget(self) -> None:
        if self.coordinator and self.privacy and self.privacy.rounds is None:
            raise ArgumentError(
                "a job with a coordinator needs a privacy budget, or its root could open any "
                "number of rounds; give Privacy rounds=, or use Privacy.for_budget"
            )

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, "_bytes"):  # the digest vouches for every field
            raise AttributeError(f"a job cannot change; make a new one with another {name}")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Callable[[bytes], Self], tuple[bytes]]:
        return self.from_bytes, (self._bytes,)

    def __setstate__(self, state: object) -> NoReturn:
        raise ArgumentError(
            "this job was pickled by falkor_torch 0.1.0, without the bytes that its digest covers; "
            "load it there, and save its to_bytes()"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        chosen = (f", {option}" for option in (self.privacy, self.release) if option is not None)
        return (
            f"Job({self.digest.hex()[:16]}, {self.layout}, {len(self.servers)} servers, "
            f"{self.min_clients:,} to {self.max_clients:,} clients{''.join(chosen)})"
        )


def _checked_updates(
    updates: Updates | None, privacy: Privacy | None, release: OutputTerms | None
) -> Updates:
    if updates not in (None, "models", "changes"):
        raise ArgumentError('updates must be "models" or "changes"')
    if release is not None and release.UPDATES is not None:
        if updates not in (None, release.UPDATES):
            raise ArgumentError(
                f'{type(release).__name__} takes only "{release.UPDATES}"; leave out updates='
            )
        return release.UPDATES
    if updates is None and not (privacy is None and release is None):
        raise ArgumentError(
            'with privacy= or release=, say what clients hand in: updates="models" for trained '
            'models, from which the round\'s model is then taken off, or updates="changes" for '
            "the old model minus the new, gradients or statistics"
        )
    return updates or "models"


def _read_party(reader: wire.Reader) -> PublicIdentity:
    if reader.version == 1:
        return PublicIdentity.read(reader)
    return PublicIdentity.from_bytes(reader.blob())


def _checked_parties(
    name: str, parties: Iterable[PublicIdentity], fewest: int = 0
) -> tuple[PublicIdentity, ...]:
    listed = checked_identities(name, parties)
    checked_integer(f"the number of {name}", len(listed), fewest, MAX_PARTIES)
    keys = [
        key for party in listed for key in (party.signing_key, party.mlkem_key, party.x25519_key)
    ]
    if len(set(keys)) != len(keys):
        raise ArgumentError(f"{name} repeats a key; give each its own identity")
    return listed

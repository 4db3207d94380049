"""The small messages that steer a round, as JSON."""

from enum import StrEnum
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from falkor_torch.aggregation import Job, Round, Ticket
from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.aggregation.round_id import MAX_NUMBER, VERSION_1, RoundId
from falkor_torch.encoding import Model
from falkor_torch.errors import ConflictError, ProtocolError
from falkor_torch.network import Address
from falkor_torch.wire import Buffer

NO_ROUND = -1

_Number = Annotated[int, Field(ge=NO_ROUND, le=MAX_NUMBER)]
_Count = Annotated[int, Field(ge=0, le=MAX_NUMBER)]
_Address = Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]


class Phase(StrEnum):
    """Where the latest round stands."""

    IDLE = "idle"  # there has been none
    OPEN = "open"  # leaves take uploads
    CLOSING = "closing"  # sums climb the tree
    SEALED = "sealed"  # the cohort is fixed, and the servers are being asked
    DONE = "done"
    FAILED = "failed"
    FINISHED = "finished"  # the coordinator has sent the clients home

    @property
    def is_running(self) -> bool:
        """Whether the round has yet to end."""
        return self in {Phase.OPEN, Phase.CLOSING, Phase.SEALED}


class JsonMessage(BaseModel):
    """Something with a JSON form."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    def to_bytes(self) -> bytes:
        """Return the JSON."""
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        """Rebuild what `to_bytes()` gave, or raise `ProtocolError`."""
        try:
            return cls.model_validate_json(bytes(data))
        except ValidationError as error:
            fault = error.errors()[0]
            raise ProtocolError(
                f"the {cls.__name__.lower()} is malformed at {list(fault['loc'])}: {fault['msg']}"
            ) from None


class Node(JsonMessage):
    """A funnel below the root: its id, its parent's, and where clients reach it."""

    id: bytes
    parent: bytes
    address: _Address


class Heartbeat(JsonMessage):
    """A child's sign of life: its store's token, its subtree, and that subtree's uploads.

    Attributes:
        is_open: Whether the child takes its round to be open.
        highest: The highest round that it, or a funnel below it, has seen.
    """

    token: bytes
    nodes: tuple[Node, ...]
    number: _Number
    clients: _Count
    abstained: _Count = 0
    is_open: bool = False
    highest: _Number = NO_ROUND


class Places(JsonMessage):
    """A leaf's part of the job's `max_clients`, as it asks for it or as the root has set it.

    Attributes:
        serial: How many times the root has set it in this round.
        count: None in the reply to a request whose serial was stale.
        are_all_taken: Whether the leaves now hold all of `max_clients` between them.
    """

    serial: _Count
    count: _Count | None
    are_all_taken: bool = False


class Receipt(JsonMessage):
    """Whether a round's sum has a client.

    Attributes:
        known: False if the root cannot tell.
        nonce: That of the client's upload, if the sum has one.
    """

    known: bool = True
    nonce: bytes | None = None


class Status(JsonMessage):
    """How things stand at a funnel.

    Attributes:
        number: The latest round, or -1.
        context: The hash of its global model.
        token: Tells it from a round of the same number that a lost store had.
        clients: How many clients have uploaded to it.
        abstained: How many more have abstained, with a weight of 0.
        funnels: Those below this one that are alive.
        detail: What the round is waiting for, or why it failed.
    """

    number: _Number
    context: bytes = Field(repr=False)
    token: bytes = Field(default=b"", repr=False)
    phase: Phase
    clients: _Count
    abstained: _Count = 0
    funnels: tuple[Node, ...]
    detail: str

    @property
    def mark(self) -> str:
        """What a watcher gives to wait for the next round or phase."""
        return f"{self.number}.{self.token.hex()}.{self.phase}"


class _RoundTerms(JsonMessage):
    """What a round's digest covers.

    Attributes:
        context: The hash of the model's file, which covers its order and its modules' versions too.
        tickets: In the order of the servers. A round that format version 1 opened has none.
    """

    number: _Number = NO_ROUND
    context: bytes = b""
    model_hash: bytes = b""
    tickets: tuple[bytes, ...] = ()

    def round_of(self, job: Job, model: Model | None = None) -> Round:
        """Return the round. With a `model`, it is bound to that, whatever `model_hash` says."""
        if not self.tickets:
            return Round(job, RoundId(job.digest, self.number, self.context, VERSION_1))
        tickets = (Ticket(job.digest, self.number, *each) for each in enumerate(self.tickets))
        bound_to = self.model_hash if model is None else model
        return job.round(self.number, self.context, model=bound_to, tickets=tickets)


class Invitation(_RoundTerms):
    """What a client should do next.

    Attributes:
        leaf: Where to fetch the model and upload. None stands for the root.
        seconds: How long to wait before asking again.
    """

    action: Literal["train", "sit out", "join", "wait", "go home"]
    leaf: Node | None = None
    seconds: float = Field(default=0, ge=0, le=3600)


class Plan(_RoundTerms):
    """All that is fixed when a round opens.

    Attributes:
        admitted: The packed ids of the clients that may upload.
        sampled: Whether the coordinator chose among the enrolled clients.
        count: With how many clients the round closes.
        deadline: When it closes at the latest, by the root's clock.
        model_bytes: The size of the global model's file.
        metadata: The module versions of the global model, which a safetensors file cannot give.
        token: Names the coordinator's call, so that its retry opens no second round.
    """

    admitted: bytes = Field(default=b"", repr=False)
    sampled: bool = False
    nodes: tuple[Node, ...] = ()
    count: _Count = 0
    deadline: float = 0
    model_bytes: _Count = 0
    metadata: str = "{}"
    token: bytes = b""

    @cached_property
    def clients(self) -> ClientSet:
        """The clients that may upload."""
        return ClientSet(self.admitted)

    @cached_property
    def leaves(self) -> list[Node]:
        """The funnels that take uploads. If there are none, the root does."""
        parents = {node.parent for node in self.nodes}
        return [node for node in self.nodes if node.id not in parents]

    def leaf_of(self, client: bytes) -> Node | None:
        """Deal the admitted clients to the leaves in turn."""
        return self.leaves[self.clients.rank(client) % len(self.leaves)] if self.leaves else None

    def is_leaf(self, funnel: bytes) -> bool:
        """Tell whether a funnel is one of the `leaves`."""
        return any(leaf.id == funnel for leaf in self.leaves)

    def children_of(self, funnel: bytes) -> set[bytes]:
        """Return those that owe this funnel a sum."""
        return {node.id for node in self.nodes if node.parent == funnel}


class Checkpoint(JsonMessage):
    """How far the root has come in decoding a mean.

    Attributes:
        cohort: The digest of the cohort whose mean it is.
        sections: How many of them are in the draft of the result.
        checksums: Those of their unmasked words.
        crc32: That of the numbers that they were decoded to.
    """

    version: Literal[1] = 1
    cohort: bytes
    sections: _Count = 0
    checksums: tuple[int, int] = (0, 0)
    crc32: int = 0


def another_upload_counts(client: bytes, number: int) -> ConflictError:
    """Return the refusal of a client's second upload."""
    return ConflictError(
        f"client {client.hex()} has already sent a different upload for round {number}, and that "
        "one counts; go on to the next round"
    )

"""What a funnel's store records. Its state is these, applied in order."""

from typing import NamedTuple, TypeAlias

from falkor_torch.aggregation.client_set import ClientSet
from falkor_torch.services.funnel.receipts import Receipts
from falkor_torch.services.messages import NO_ROUND, Phase, Plan
from falkor_torch.services.stage import Staged


class Opened(NamedTuple):
    """A round takes the place of the last, of which only the receipts stay."""

    plan: Plan
    receipts: Receipts


class Moved(NamedTuple):
    """The round is in another phase. Once it has ended, its words are deleted."""

    phase: Phase
    detail: str = ""


class Counted(NamedTuple):
    """Clients are in the sum: one that uploaded here, or all of a child's.

    Attributes:
        members: Each id, followed by its nonce.
        words: Where they lie until the store takes them over. A sum of no clients has none.
    """

    child: bytes | None
    members: bytes
    words: Staged | None = None


class Abstained(NamedTuple):
    """A client has nothing to send."""

    client: bytes
    nonce: bytes


class Allotted(NamedTuple):
    """The root has set a leaf's part of `max_clients`, for the `serial`th time."""

    leaf: bytes
    serial: int
    places: int


class Published(NamedTuple):
    """The result file's round, the clients that were admitted to it, and its hash."""

    number: int = NO_ROUND
    readers: ClientSet = ClientSet()
    digest: bytes = b""


Event: TypeAlias = Opened | Moved | Counted | Abstained | Allotted | Published

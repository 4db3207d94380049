"""What a party program may ask of its driver.

A program is a generator. It yields `Send` or `Expect`, returns its result, and aborts by raising
`ProtocolError`. A sub-protocol is called with `yield from`.
"""

from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from falkor_torch.wire import Buffer

T = TypeVar("T")

PartyId: TypeAlias = int
Inbox: TypeAlias = dict[PartyId, Buffer]


@dataclass(frozen=True)
class Send:
    """Send a body to each of some parties. A body must not be changed afterwards."""

    step: str
    bodies: Mapping[PartyId, Buffer] = field(repr=False)


@dataclass(frozen=True)
class Expect:
    """Wait for one message from each sender, and resume with their bodies.

    A step's name may recur: the n-th time that it is expected from a party matches the n-th time
    that the party sent it here.

    Attributes:
        max_bytes: The longest body. The sender of a longer one counts as dropped out.
        at_least: With how many to go on once the rest are gone or late. By default, all.
        fold: Takes each body as it arrives, so that none is kept: the inbox then has empty ones.
            If it raises `ProtocolError`, the sender counts as dropped out.
    """

    step: str
    senders: Collection[PartyId]
    max_bytes: int
    at_least: int | None = None
    fold: Callable[[PartyId, Buffer], None] | None = None


Program: TypeAlias = Generator[Send | Expect, Inbox, T]

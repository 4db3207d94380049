"""What one party is given."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from falkor_torch import labels, ops
from falkor_torch.crypto import Identity, PublicIdentity
from falkor_torch.parties import Expect, PartyId, Program, Send
from falkor_torch.schemes.setting import Setting
from falkor_torch.wire import Buffer


@dataclass(frozen=True)
class Member:
    """One party's keys, and its place in one phase: the set-up, or a round.

    Attributes:
        identity: Its lasting private keys.
        directory: Every party's public keys, by id, from a source that the server cannot sway.
        session: 32 public bytes that are new in every phase. Bind keys and signatures to them.
        round: Counts from 0.
        state: In a round, what this party's set-up returned.
        generator: For secret tensors. Every call takes a new key from the operating system.
        trust: Keys that came from their owners. Seal to an unsigned key only if it is one of these.
    """

    id: PartyId
    setting: Setting
    identity: Identity
    directory: Sequence[PublicIdentity] = field(repr=False)
    session: bytes
    round: int = 0
    state: Any = field(default=None, repr=False)
    generator: torch.Generator = field(default_factory=ops.secure_generator, repr=False)
    trust: frozenset[PublicIdentity] = field(default=frozenset(), repr=False)

    @staticmethod
    def secret(size: int = 32) -> bytes:
        """Draw secret bytes from the operating system."""
        return secrets.token_bytes(size)

    def label(self, purpose: str) -> bytes:
        """Return 32 public bytes that all parties share, for one purpose in this phase."""
        return hashlib.sha256(self.session + purpose.encode()).digest()

    def in_round(self, number: int, state: object) -> Self:
        """Move on from the set-up to a round."""
        return replace(self, session=self.label(f"round {number}"), round=number, state=state)

    def tell(self, step: str, body: Buffer) -> Send:
        """Address a message to the server: `yield me.tell(...)`."""
        return Send(step, {self.setting.server: body})

    def hear(self, step: str, max_bytes: int) -> Program[Buffer]:
        """Wait for a message from the server."""
        inbox = yield Expect(step, [self.setting.server], max_bytes)
        return inbox[self.setting.server]

    def ask(self, step: str, body: Buffer, max_bytes: int) -> Program[Buffer]:
        """Send the server a message, and wait for its answer under the same step."""
        yield self.tell(step, body)
        return (yield from self.hear(step, max_bytes))


def session_of(run: bytes, directory: Sequence[PublicIdentity]) -> bytes:
    """Return the session of a set-up, from an id that no other run has.

    It covers the directory, so that nobody can pick a place in what is drawn from it.
    """
    keys = b"".join(party.signing_key for party in directory)
    return hashlib.sha256(labels.SESSION + hashlib.sha256(run).digest() + keys).digest()

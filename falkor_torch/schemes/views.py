"""How clients make sure that the server has told them the same thing."""

import hashlib
from collections.abc import Collection, Mapping

from falkor_torch.errors import ProtocolError
from falkor_torch.parties import PartyId, Program
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.relay import Channels, relay
from falkor_torch.wire import DIGEST_BYTES, Buffer

CONFIRM = "confirm"


def digest(view: Buffer) -> bytes:
    """Return what stands for a view."""
    return hashlib.sha256(view).digest()


def confirm(
    me: Member, channels: Channels, views: Mapping[PartyId, bytes]
) -> Program[set[PartyId]]:
    """Swap digests with peers, and return those that answer. Abort if any has another view.

    The channels' keys are signed, so this proves to a peer what a signature would. The caller
    must count the answers, since a server can withhold them.
    """
    answers = yield from channels.exchange(me, CONFIRM, views, DIGEST_BYTES)
    for peer, view in answers.items():
        if view != views.get(peer):
            raise ProtocolError(f"the server showed client {peer} a different set of clients")
    return set(answers)


def relay_confirmations(me: Member, clients: Collection[PartyId]) -> Program[list[PartyId]]:
    """As the server, pass on the digests, and return who took part."""
    return (yield from relay(me, CONFIRM, clients, DIGEST_BYTES, at_least=1))


def quorum(members: int, corrupt: int) -> int:
    """Return the fewest members that cannot be found for each of two views."""
    return (members + corrupt) // 2 + 1


def insist(count: int, needed: int, what: str) -> None:
    """Abort with too few of something."""
    if count < needed:
        raise ProtocolError(f"only {count:,} {what}, and {needed:,} are needed")

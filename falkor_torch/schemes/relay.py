"""Sealed messages from client to client, by way of a server that can only withhold them.

Each client's step has a server's step to match:

    channels = yield from meet(me)                      clients = yield from introduce(me)
    got = yield from channels.exchange(me, step, ...)   senders = yield from relay(me, step, ...)
"""

import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from falkor_torch import crypto, labels
from falkor_torch.crypto import agreement, sealing
from falkor_torch.crypto.agreement import KEY_BYTES, KeyPair
from falkor_torch.errors import ArgumentError, ProtocolError
from falkor_torch.parties import Expect, PartyId, Program, Send
from falkor_torch.schemes.bodies import check_size, pack_table, table_bytes, unpack_table
from falkor_torch.schemes.member import Member
from falkor_torch.wire import Buffer

KEYS = "keys"
MAX_RELAY_BYTES = 2**34
_UPKEEP_BYTES = 256  # of a parcel in the server's memory
_ROUTE = struct.Struct("<II")


@dataclass(frozen=True)
class Channels:
    """One client's key with each of its peers. It may be its own peer, and outlive a phase."""

    keys: dict[PartyId, bytes] = field(repr=False)

    @property
    def peers(self) -> Collection[PartyId]:
        """Those whom the server introduced, in order."""
        return self.keys.keys()

    def secret(self, peer: PartyId, purpose: bytes) -> bytes:
        """Return 32 bytes that only this client and `peer` know."""
        return agreement.derive(self.keys[peer], labels.PAIR + purpose)

    def seal(self, me: Member, step: str, bodies: Mapping[PartyId, Buffer]) -> dict[PartyId, bytes]:
        """Seal a body for each of some peers, bound to the phase, the step and both ends."""
        label = me.label(step)
        return {
            peer: sealing.seal(self.keys[peer], body, label + _ROUTE.pack(me.id, peer))
            for peer, body in bodies.items()
        }

    def open(
        self, me: Member, step: str, parcels: Mapping[PartyId, Buffer]
    ) -> dict[PartyId, bytes]:
        """Open what some peers sealed, or abort."""
        if not parcels.keys() <= self.keys.keys():
            raise ProtocolError(f"the server passed on a stranger's parcel at the step {step!r}")
        label = me.label(step)
        return {
            peer: sealing.unseal(self.keys[peer], parcel, label + _ROUTE.pack(peer, me.id))
            for peer, parcel in parcels.items()
        }

    def exchange(
        self, me: Member, step: str, bodies: Mapping[PartyId, Buffer], max_bytes: int
    ) -> Program[dict[PartyId, bytes]]:
        """Send bodies to some peers or none, and return those that arrive, by sender.

        The caller checks that enough did, and their sizes. `max_bytes` is the longest body.
        """
        yield me.tell(step, pack_table(self.seal(me, step, bodies)))
        del bodies  # not held while the others catch up
        answer = yield from me.hear(step, parcels_bytes(len(self.keys), max_bytes))
        return self.open(me, step, unpack_table(answer, me.setting.clients))

    def post(
        self, me: Member, step: str, bodies: Mapping[PartyId, Buffer], for_server: Buffer
    ) -> Send:
        """Address sealed bodies and an open one in one message, so that all count or none."""
        rows = {**self.seal(me, step, bodies), me.setting.server: for_server}
        return me.tell(step, pack_table(rows))


class Advert:
    """A client's fresh public keys. If `signed`, the server cannot swap them.

    The first key makes the channels, and any others are the protocol's to use.
    """

    def __init__(self, me: Member, *, signed: bool, keys: int = 1) -> None:
        self._me, self._signed = me, signed
        self.pairs = [KeyPair.generate() for _ in range(keys)]
        self._label = me.label("advert")
        self.body = b"".join(pair.public for pair in self.pairs)
        if signed:
            self.body += me.identity.sign(self._label + self.body)

    @staticmethod
    def size(*, signed: bool, keys: int = 1) -> int:
        """Return the size of a body."""
        return keys * KEY_BYTES + signed * crypto.SIGNATURE_BYTES

    @staticmethod
    def key(body: Buffer, index: int) -> bytes:
        """Return one public key of a body."""
        return bytes(body[index * KEY_BYTES : (index + 1) * KEY_BYTES])

    def show(self, most_peers: int) -> Program[dict[PartyId, memoryview]]:
        """Send this to the server, and return the adverts of the peers that it introduces."""
        answer = yield from self._me.ask(KEYS, self.body, table_bytes(most_peers, len(self.body)))
        return unpack_table(answer, self._me.setting.clients)

    def connect(self, adverts: Mapping[PartyId, Buffer]) -> Channels:
        """Check the peers' adverts, and agree on a key with each."""
        split = len(self.pairs) * KEY_BYTES
        for peer, body in adverts.items():
            check_size(body, len(self.body))
            if self._signed and not crypto.verify(
                self._me.directory[peer].signing_key,
                bytes(body[split:]),
                self._label + body[:split],
            ):
                raise ProtocolError(f"the keys shown for client {peer} are not its own")
        return Channels(agree_with(self._me.id, self.pairs[0], adverts, 0, self._label))


def agree_with(
    owner: PartyId, pair: KeyPair, adverts: Mapping[PartyId, Buffer], index: int, label: bytes
) -> dict[PartyId, bytes]:
    """Return what the owner of a key pair agrees on with one key of each advert.

    Each result is bound to both ids. Otherwise a corrupt client could sign a copy of an honest
    one's key, and a peer's masks for the two would cancel.
    """
    return {
        peer: pair.agree(Advert.key(body, index), label + _ROUTE.pack(*sorted((owner, peer))))
        for peer, body in adverts.items()
    }


def meet(me: Member, *, signed: bool = True) -> Program[Channels]:
    """Open a channel to each client that the server introduces, this one included."""
    advert = Advert(me, signed=signed)
    return advert.connect((yield from advert.show(me.setting.clients)))


def collect_adverts(me: Member, size: int, at_least: int | None) -> Program[dict[PartyId, bytes]]:
    """As the server, take an advert from each client, or from `at_least` of them."""
    adverts = {}

    def take(client: PartyId, body: Buffer) -> None:
        check_size(body, size)
        adverts[client] = bytes(body)

    yield Expect(KEYS, me.setting.everyone, size, at_least, take)
    return adverts


def introduce(
    me: Member, *, signed: bool = True, at_least: int | None = None
) -> Program[list[PartyId]]:
    """As the server, show all clients each other's keys, and return who took part."""
    adverts = yield from collect_adverts(me, Advert.size(signed=signed), at_least)
    yield Send(KEYS, dict.fromkeys(adverts, pack_table(adverts)))
    return sorted(adverts)


class Mailroom:
    """Where the server sorts parcels by receiver."""

    def __init__(self, clients: Collection[PartyId]) -> None:
        self._boxes: dict[PartyId, dict[PartyId, Buffer]] = {client: {} for client in clients}

    def post(self, sender: PartyId, parcels: Mapping[PartyId, Buffer]) -> None:
        """Take a client's parcels. Those for clients that have left are dropped."""
        for receiver, parcel in parcels.items():
            if receiver in self._boxes:
                self._boxes[receiver][sender] = bytes(parcel)

    def take(self, receiver: PartyId) -> dict[PartyId, Buffer]:
        """Hand over a client's parcels, by sender."""
        return self._boxes.pop(receiver)


def relay(
    me: Member,
    step: str,
    clients: Collection[PartyId],
    max_bytes: int,
    *,
    at_least: int | None = None,
    peers: Mapping[PartyId, Collection[PartyId]] | None = None,
) -> Program[list[PartyId]]:
    """As the server, pass on the parcels of one `exchange`, and return who took part.

    Args:
        me: The server.
        step: As the clients name it.
        clients: Those who should take part.
        max_bytes: The longest body, before it is sealed.
        at_least: With how many to go on. By default, all.
        peers: If given, a client that does not write to exactly these counts as dropped out.
    """
    mailroom = Mailroom(clients)

    def take(sender: PartyId, body: Buffer) -> None:
        parcels = unpack_table(body, me.setting.clients)
        if peers is not None:
            check_addressed(parcels, peers[sender])
        mailroom.post(sender, parcels)

    limit = parcels_bytes(me.setting.clients, max_bytes)
    senders = yield Expect(step, clients, limit, at_least, take)
    for client in senders:
        yield Send(step, {client: pack_table(mailroom.take(client))})
    return list(senders)


def unpack_post(me: Member, body: Buffer) -> tuple[dict[PartyId, memoryview], memoryview]:
    """Return the parcels of a table, and its open row, which is to or from the server."""
    parcels = unpack_table(body, me.setting.server + 1)
    if me.setting.server not in parcels:
        raise ProtocolError("a message lacks the server's part")
    return parcels, parcels.pop(me.setting.server)


def check_addressed(parcels: Collection[PartyId], due: Collection[PartyId]) -> None:
    """Refuse parcels that are not for exactly the parties that are due one."""
    if set(parcels) != set(due):
        raise ProtocolError("its parcels are not for exactly its peers")


def check_relay_size(parcels: int, body_bytes: int) -> None:
    """Refuse a setting in which the server would have to hold too much at one step."""
    if (size := parcels * (body_bytes + _UPKEEP_BYTES)) > MAX_RELAY_BYTES:
        raise ArgumentError(
            f"the server would hold {size / 1e9:,.0f} GB of shares, and the limit is "
            f"{MAX_RELAY_BYTES / 1e9:.0f} GB; lower the sizes or the rates, or try bell or falkor"
        )


def parcels_bytes(count: int, body_bytes: int) -> int:
    """Return the size of a table of sealed bodies."""
    return table_bytes(count, body_bytes + sealing.SEAL_BYTES)

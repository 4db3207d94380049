"""Bonawitz et al., Bell et al. and ACORN: one protocol, on different graphs and masks.

A client adds a mask of its own, and one for each peer, which that peer subtracts. It shares out
the seed of the first and the private key behind the others. A holder then gives the server its
share of the seed if the client was counted, or of the key if it was not, and never both.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import ClassVar

from torch import Tensor
from typing_extensions import override

from falkor_torch.crypto.agreement import KeyPair
from falkor_torch.errors import ProtocolError
from falkor_torch.parties import Expect, PartyId, Program, Send
from falkor_torch.schemes import views
from falkor_torch.schemes.bodies import (
    ID_BYTES,
    check_size,
    pack_ids,
    pack_table,
    table_bytes,
    unpack_ids,
    unpack_table,
)
from falkor_torch.schemes.graphs import CompleteGraph, Graph, Holders, peers_of, sparse_graph
from falkor_torch.schemes.masks import AesMasks, LweMasks, Masks, Seeds
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.protocol import INPUT, Protocol, RoundProgram, Total
from falkor_torch.schemes.relay import (
    KEYS,
    Advert,
    Channels,
    Mailroom,
    agree_with,
    check_relay_size,
    collect_adverts,
    parcels_bytes,
    relay,
    unpack_post,
)
from falkor_torch.schemes.setting import Setting
from falkor_torch.schemes.sharing import SEED_WORDS, Sharing, residues_as_seeds, seeds_as_residues
from falkor_torch.wire import WORD_BYTES, Buffer

SHARES = "shares"
UNMASK = "unmask"

_SHARE_BYTES = SEED_WORDS * WORD_BYTES
_MASKING_KEY = 1  # apart from the channels' key, so that recovering it opens no share


class Bonawitz(Protocol):
    """Bonawitz et al. (2017): every client is every other's peer."""

    make_graph: ClassVar[Callable[[Setting], Graph]] = CompleteGraph
    make_masks: ClassVar[type[Masks]] = AesMasks

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.graph = type(self).make_graph(setting)
        self.masks = self.make_masks(setting)
        self.sharing = Sharing(privacy=self.graph.degree.threshold - 1)
        check_relay_size(setting.clients * self.graph.degree.holders, 2 * _SHARE_BYTES)

    @property
    @override
    def input_bound(self) -> int:
        return self.masks.sum_bound // self.setting.clients

    @override
    def client(self, me: Member, values: Tensor) -> RoundProgram:
        advert, own_seed = Advert(me, signed=self.setting.active_server, keys=2), me.secret()
        masking_key = advert.pairs[_MASKING_KEY]
        chosen = yield from self.graph.choose(me)
        adverts = yield from advert.show(self.graph.most_peers)
        channels = advert.connect(adverts)

        holders = [peer for peer in adverts if peer in chosen]
        self._insist(holders, "were introduced")
        shares = self.sharing.split(seeds_as_residues(own_seed, masking_key.private), holders)
        parcels = {peer: shares.get(peer, b"") for peer in adverts}
        held = yield from channels.exchange(me, SHARES, parcels, 2 * _SHARE_BYTES)

        holders = [holder for holder in holders if holder in held]
        self._insist(holders, "shared their own secrets")
        seeds = Seeds([own_seed])
        others = {peer: adverts[peer] for peer in held if peer != me.id}
        for peer, seed in _pair_seeds(me, me.id, masking_key, others):
            (seeds.added if me.id < peer else seeds.subtracted).append(seed)
        # A receipt proves to a holder that this input bears its mask.
        receipts = dict.fromkeys(holders if self.setting.active_server else (), b"")
        yield channels.post(me, INPUT, receipts, self.masks.hide(me, values, seeds))

        missing = yield from self._hear_who_is_missing(me, channels, chosen, held)
        released = {
            owner: both[_SHARE_BYTES:] if owner in missing else both[:_SHARE_BYTES]
            for owner, both in held.items()
            if both
        }
        yield me.tell(UNMASK, pack_table(released))
        return None

    @override
    def server(self, me: Member) -> RoundProgram:
        setting, active = self.setting, self.setting.active_server
        adverts = yield from collect_adverts(
            me, Advert.size(signed=active, keys=2), setting.survivors
        )
        holders = yield from self.graph.arrange(me, set(adverts))
        peers = peers_of(holders)
        for client, its in peers.items():
            yield Send(KEYS, {client: pack_table({peer: adverts[peer] for peer in its})})
        sharers = yield from relay(
            me, SHARES, peers, 2 * _SHARE_BYTES, at_least=setting.survivors, peers=peers
        )

        total, mailroom = self.masks.zeros(), Mailroom(sharers)

        def take(client: PartyId, body: Buffer) -> None:
            receipts, masked = unpack_post(me, body)
            self.masks.add(total, masked)
            mailroom.post(client, receipts)

        limit = parcels_bytes(self.graph.most_peers + 1, 0) + self.masks.body_bytes
        counted = yield Expect(INPUT, sharers, limit, setting.survivors, take)
        missing = set(setting.everyone) - counted.keys()
        everyone_missing = pack_ids(missing) if active else b""
        for client in counted:
            notice = everyone_missing if active else pack_ids(missing & peers[client])
            yield Send(INPUT, {client: pack_table({**mailroom.take(client), me.id: notice})})
        left = (yield from views.relay_confirmations(me, counted)) if active else list(counted)

        recovered = yield from self._recover(left, {owner: holders[owner] for owner in sharers})
        seeds = Seeds([recovered[client] for client in counted])
        for dropout in missing.intersection(sharers):
            key = KeyPair(recovered[dropout])
            if key.public != Advert.key(adverts[dropout], _MASKING_KEY):
                raise ProtocolError(f"client {dropout} shared out another key than it showed")
            others = {peer: adverts[peer] for peer in peers[dropout] - missing}
            for peer, seed in _pair_seeds(me, dropout, key, others):
                (seeds.added if peer < dropout else seeds.subtracted).append(seed)
        return Total(self.masks.reveal(me, total, seeds), counted.keys())

    def _hear_who_is_missing(
        self,
        me: Member,
        channels: Channels,
        chosen: Collection[PartyId],
        held: Mapping[PartyId, bytes],
    ) -> Program[set[PartyId]]:
        """Return whose keys the server wants. Against a cheat, prove that ours is not one."""
        limit = parcels_bytes(len(held) + 1, 0) + self.setting.dropouts * ID_BYTES
        receipts, notice = unpack_post(me, (yield from me.hear(INPUT, limit)))
        missing = set(unpack_ids(notice, self.setting.clients))
        views.insist(self.setting.clients - len(missing), self.setting.survivors, "are counted")
        if me.id in missing:
            raise ProtocolError("the server asks for our shares, and says that we dropped out")
        if self.setting.active_server:
            if not all(holder in held or holder in missing for holder in chosen):
                raise ProtocolError("the server left out holders that it does not name as missing")
            owners = {owner for owner, both in held.items() if both} - missing
            if channels.open(me, INPUT, receipts).keys() != owners:
                raise ProtocolError("the server's receipts are not those of the counted clients")
            digests = dict.fromkeys(held.keys() - missing, views.digest(notice))
            confirmed = yield from views.confirm(me, channels, digests)
            self._insist(confirmed.intersection(chosen), "confirmed the set")
        return missing

    def _recover(self, clients: list[PartyId], holders: Holders) -> Program[dict[PartyId, bytes]]:
        """Collect shares, and return one secret of each client in `holders`."""
        shares: dict[PartyId, dict[PartyId, bytes]] = {owner: {} for owner in holders}

        def take(holder: PartyId, body: Buffer) -> None:
            rows = unpack_table(body, self.setting.clients)
            for owner, share in rows.items():
                check_size(share, _SHARE_BYTES)
                if holder not in holders.get(owner, ()):
                    raise ProtocolError("it sent a share that it does not hold")
            for owner, share in rows.items():
                shares[owner][holder] = bytes(share)

        limit = table_bytes(self.graph.most_peers, _SHARE_BYTES)
        yield Expect(UNMASK, clients, limit, self.sharing.needed, take)
        batches = defaultdict(list)  # secrets with the same holders are joined at once
        for owner, its in shares.items():
            batches[tuple(its)].append(owner)
        recovered: dict[PartyId, bytes] = {}
        for batch, owners in batches.items():
            rows = {holder: b"".join(shares[o][holder] for o in owners) for holder in batch}
            joined = self.sharing.join(rows, len(owners) * SEED_WORDS)
            recovered.update(zip(owners, residues_as_seeds(joined), strict=True))
        return recovered

    def _insist(self, holders: Collection[PartyId], what: str) -> None:
        views.insist(len(holders), self.sharing.needed, f"of our holders {what}")


class Bell(Bonawitz):
    """Bell et al. (2020): a client has a number of peers that grows with log(clients)."""

    make_graph = sparse_graph


class Acorn(Bell):
    """ACORN's aggregation (Bell et al., 2023), without its proofs that inputs are valid.

    The seeds add up to one short key, so a party masks the long vector only once.
    """

    make_masks = LweMasks


def _pair_seeds(
    me: Member, owner: PartyId, key: KeyPair, adverts: Mapping[PartyId, Buffer]
) -> Iterable[tuple[PartyId, bytes]]:
    return agree_with(owner, key, adverts, _MASKING_KEY, me.label("pairwise mask")).items()

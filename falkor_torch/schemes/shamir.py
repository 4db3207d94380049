"""Shamir sharing, Stevens et al. and sharing-sharing: one protocol, on other secrets and groups.

A client shares a secret out in its group. Each member adds up the shares that it holds, which
gives the server shares of the sum alone.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch import ops
from falkor_torch.errors import ProtocolError
from falkor_torch.lattice import PRIME
from falkor_torch.parties import Expect, PartyId, Program, Send
from falkor_torch.schemes import bounds, field, views
from falkor_torch.schemes.bodies import (
    check_size,
    pack_ids,
    pack_table,
    pack_words,
    unpack_table,
)
from falkor_torch.schemes.masks import LweMasks
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.protocol import INPUT, Protocol, RoundProgram, Total
from falkor_torch.schemes.relay import (
    KEYS,
    Advert,
    Channels,
    Mailroom,
    check_addressed,
    check_relay_size,
    collect_adverts,
    parcels_bytes,
    unpack_post,
)
from falkor_torch.schemes.setting import Setting
from falkor_torch.schemes.sharing import Sharing, stack
from falkor_torch.wire import WORD_BYTES, Buffer

SUMS = "sums"

Group: TypeAlias = Sequence[PartyId]


class Shamir(Protocol):
    """Packed sharing of the inputs themselves, in one group of all clients."""

    packed = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        size, self._corrupt, self._dropouts = self._group_bounds()
        quorum = views.quorum(size, self._corrupt) if setting.active_server else 0
        setting.require(quorum <= size - self._dropouts, f"a quorum of {quorum:,}")
        privacy = max(1, self._corrupt)  # at 0, a holder would get the secret itself
        packing = min(size - self._dropouts - privacy, self._secret_length) if self.packed else 1
        self.sharing = Sharing(privacy, packing)
        self._width = self.sharing.width(self._secret_length)
        self._share_bytes = self._width * WORD_BYTES
        groups = 1 if size == setting.clients else 2
        check_relay_size(setting.clients * groups * size, self._share_bytes)

    @property
    @override
    def input_bound(self) -> int:
        return PRIME // 2 // self.setting.clients

    @override
    def client(self, me: Member, values: Tensor) -> RoundProgram:
        groups = self._groups(me)
        peers = set().union(*groups)
        advert = Advert(me, signed=self.setting.active_server)
        channels = advert.connect((yield from advert.show(len(peers))))
        if not peers.issuperset(channels.peers):
            raise ProtocolError("the server introduced a client from another group")
        yield self._deal(me, channels, groups, values)

        limit = parcels_bytes(len(peers), len(groups) * self._share_bytes)
        counted, sums = self._add_up(me, channels, groups, (yield from me.hear(INPUT, limit)))
        if self.setting.active_server:
            yield from self._confirm(me, channels, groups, counted)
        yield me.tell(SUMS, sums)
        return None

    @override
    def server(self, me: Member) -> RoundProgram:
        setting, groups = self.setting, self._groups(me)
        size = Advert.size(signed=setting.active_server)
        adverts = yield from collect_adverts(me, size, setting.survivors)
        places: dict[PartyId, tuple[int, ...]] = dict.fromkeys(adverts, ())
        for index, group in enumerate(groups):
            for client in places.keys() & group:
                places[client] += (index,)
        peers = {
            place: {peer for index in place for peer in groups[index] if peer in adverts}
            for place in set(places.values())
        }
        tables = {place: pack_table({p: adverts[p] for p in its}) for place, its in peers.items()}
        yield Send(KEYS, {client: tables[place] for client, place in places.items()})

        total, mailroom = self._zeros(), Mailroom(adverts)

        def take(client: PartyId, body: Buffer) -> None:
            parcels, masked = unpack_post(me, body)
            check_addressed(parcels, peers[places[client]])
            self._add(total, masked)
            mailroom.post(client, parcels)

        most = max(map(len, peers.values())) + 1
        limit = parcels_bytes(most, 2 * self._share_bytes) + setting.length * WORD_BYTES
        counted = yield Expect(INPUT, adverts, limit, setting.survivors, take)
        for client in counted:
            yield Send(INPUT, {client: pack_table(mailroom.take(client))})
        left = list(counted)
        if setting.active_server:
            left = yield from views.relay_confirmations(me, left)
        secret = yield from self._join_sums({each: places[each] for each in left}, len(groups))
        return Total(self._reveal(me, total, secret), counted.keys())

    def _deal(self, me: Member, channels: Channels, groups: list[Group], values: Tensor) -> Send:
        """Cut the secret into a random part for each group, and share each part out there."""
        secret, masked = self._hide(me, values)
        parts = [secret]
        if len(groups) == 2:
            part = field.uniform(1, len(secret))
            parts = [part[0], field.combine([1, -1], torch.cat([secret[None], part]))]
        shares = _by_member(list(map(self.sharing.split, parts, groups)))
        return channels.post(me, INPUT, {peer: shares[peer] for peer in channels.peers}, masked)

    def _add_up(
        self, me: Member, channels: Channels, groups: list[Group], body: Buffer
    ) -> tuple[list[Group], bytes]:
        """Return who is counted in each group, and our shares of their sums."""
        parcels = channels.open(me, INPUT, unpack_table(body, self.setting.clients))
        unread = {peer: memoryview(parcel) for peer, parcel in parcels.items()}
        counted: list[Group] = [[peer for peer in group if peer in parcels] for group in groups]
        sums = []
        for group, members in zip(groups, counted, strict=True):
            views.insist(len(members), len(group) - self._dropouts, "of our group are counted")
            rows = stack([unread[peer][: self._share_bytes] for peer in members], self._width)
            unread.update({peer: unread[peer][self._share_bytes :] for peer in members})
            sums.append(pack_words(field.combine([1] * len(members), rows)))
        return counted, b"".join(sums)

    def _confirm(
        self, me: Member, channels: Channels, groups: list[Group], counted: list[Group]
    ) -> Program[None]:
        """Make sure that the server gets one sum from a group: two could differ by one input."""
        sets = [dict.fromkeys(members, views.digest(pack_ids(members))) for members in counted]
        digests = {peer: views.digest(common) for peer, common in _by_member(sets).items()}
        confirmed = yield from views.confirm(me, channels, digests)
        for group in groups:
            quorum = views.quorum(len(group), self._corrupt)
            views.insist(len(confirmed.intersection(group)), quorum, "confirmed the set")

    def _join_sums(self, places: dict[PartyId, tuple[int, ...]], groups: int) -> Program[Tensor]:
        shares: list[dict[PartyId, Buffer]] = [{} for _ in range(groups)]
        size = self._share_bytes

        def take(client: PartyId, body: Buffer) -> None:
            check_size(body, len(places[client]) * size)
            for at, index in enumerate(places[client]):
                shares[index][client] = memoryview(body)[at * size : (at + 1) * size]

        yield Expect(SUMS, places, 2 * size, self.sharing.needed, take)
        sums = torch.stack([self.sharing.join(each, self._secret_length) for each in shares])
        return field.combine([1] * groups, sums)

    # What the protocols below change: the groups, and what is shared in them.

    def _group_bounds(self) -> tuple[int, int, int]:
        """Return the fewest members of a group, and the most that are corrupt or drop out."""
        return self.setting.clients, self.setting.corrupt, self.setting.dropouts

    def _groups(self, me: Member) -> list[Group]:
        """Return a client's one or two groups, or all for the server, in one order."""
        return [self.setting.everyone]

    @property
    def _secret_length(self) -> int:
        return self.setting.length

    def _hide(self, me: Member, values: Tensor) -> tuple[Tensor, Buffer]:
        """Return the secret to share, and what the server may see."""
        return field.lift(values), b""

    def _zeros(self) -> Tensor:
        return torch.zeros(0)

    def _add(self, total: Tensor, masked: Buffer) -> None:
        check_size(masked, 0)

    def _reveal(self, me: Member, total: Tensor, secret: Tensor) -> Tensor:
        return field.centre(secret)


class UnpackedShamir(Shamir):
    """One input to a polynomial, so every share is as long as the vector."""

    packed = False


class Stevens(Shamir):
    """Stevens et al. (2022): the input goes out under an LWE mask, and only the key is shared."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.masks = LweMasks(setting)

    @property
    @override
    def input_bound(self) -> int:
        return self.masks.sum_bound // self.setting.clients

    @property
    @override
    def _secret_length(self) -> int:
        return LweMasks.RING.degree

    @override
    def _hide(self, me: Member, values: Tensor) -> tuple[Tensor, Buffer]:
        key = field.uniform(1, self._secret_length)[0]
        return key, self.masks.hide_by_key(me, values, key)

    @override
    def _zeros(self) -> Tensor:
        return self.masks.zeros()

    @override
    def _add(self, total: Tensor, masked: Buffer) -> None:
        self.masks.add(total, masked)

    @override
    def _reveal(self, me: Member, total: Tensor, secret: Tensor) -> Tensor:
        return self.masks.reveal_by_key(me, total, secret)


class SharingSharing(Stevens):
    """Secret sharing sharing (Stevens et al., 2022): half of the key goes to each of two groups.

    The clients are put in a random order and cut into halves of groups. A group is two halves in
    a row, so the even groups and the odd ones are the two groupings, and they form a ring. The
    order follows from the session. Too few clients for a ring make one group.
    """

    def __init__(self, setting: Setting) -> None:
        self.halves = bounds.group_halves(setting)
        super().__init__(setting)

    @override
    def _group_bounds(self) -> tuple[int, int, int]:
        if self.halves is None:
            return super()._group_bounds()
        number, corrupt, dropouts = self.halves
        return self.setting.clients // number * 2, corrupt, dropouts

    @override
    def _groups(self, me: Member) -> list[Group]:
        if self.halves is None:
            return super()._groups(me)
        number = self.halves.number
        # The client at place p is in the half p mod `number`.
        order = torch.randperm(
            self.setting.clients, generator=ops.secure_generator(me.label("groups"))
        ).numpy()
        indices: Sequence[int] = range(number)
        if me.id != self.setting.server:
            half = int((order == me.id).argmax()) % number
            indices = sorted({(half - 1) % number, half})
        return [
            [*order[index::number].tolist(), *order[(index + 1) % number :: number].tolist()]
            for index in indices
        ]


def _by_member(groups: Sequence[Mapping[PartyId, Buffer]]) -> dict[PartyId, Buffer]:
    """Join what each peer is due from the groups that it has in common with us."""
    joined = dict(groups[0])
    for group in groups[1:]:
        for peer, part in group.items():
            joined[peer] = b"".join([joined[peer], part]) if peer in joined else part
    return joined

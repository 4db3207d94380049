"""Aggregation by homomorphic encryption under many secret keys, with no joint public key.

Client i sends b = a (s + r) + e + (Q / p) m, where the r of all clients add up to zero. Its share
of the decryption is d = a s, rounded to p'. The sum of the b, rounded to p', less the sum of the d,
is the sum of the m in its top bits.
"""

from collections.abc import Sequence

from torch import Tensor
from typing_extensions import override

from falkor_torch.crypto import sealing
from falkor_torch.errors import ProtocolError
from falkor_torch.lattice import Ring, samplers
from falkor_torch.lattice.parameters import DEVIATION, ERROR_BOUND, secure_ring
from falkor_torch.parties import Expect, Program, Send
from falkor_torch.schemes import relay
from falkor_torch.schemes.bodies import pack_table, pack_words, table_bytes, unpack_table
from falkor_torch.schemes.homomorphic.forms import Numbers, Polynomials
from falkor_torch.schemes.homomorphic.keys import Keys, receive_group_key, relay_group_key
from falkor_torch.schemes.homomorphic.scheme import MOST_CHECKS, Scheme, Slice
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.protocol import INPUT, RoundProgram

SHARES = "decryption shares"
KAPPA = 128  # the noise shows in some rounding of a whole run with a chance below 2^-KAPPA
_WORD_BITS = 64


class OwnKeys(Keys):
    """A client's secret s, and s + r, both in values."""

    def __init__(self, me: Member, ring: Ring, group_key: bytes, channels: relay.Channels) -> None:
        super().__init__(group_key)
        if len(channels.peers) != me.setting.clients:  # with none, r would be zero
            raise ProtocolError("the server did not introduce every client")
        self.secret = ring.ternary(me.secret())
        self.blinded = self.secret.clone()
        for peer in set(channels.peers) - {me.id}:
            part = ring.uniform(channels.secret(peer, me.label("share of zero")), 1)
            (ring.add_ if me.id < peer else ring.subtract_)(self.blinded, part)


class MultiKey(Scheme):
    """The keys and the algebra of both versions.

    Attributes:
        ring: Whose modulus is Q.
        sum_bits: The size of p.
        share_bits: The size of p', which leaves room for every client's rounding.
    """

    @override
    def _choose_parameters(self, input_bound: int | None) -> int:
        clients, length = self.setting.clients, self.setting.length
        guard_bits = (clients + 1).bit_length()
        self.sum_bits = min(self._needed_bits(input_bound), _WORD_BITS - guard_bits)
        self.share_bits = 8 * -(-(self.sum_bits + guard_bits) // 8)
        slices = -(-length // self.slice_length)

        def least(degree: int) -> int:
            blocks = slices * -(-(min(length, self.slice_length) + MOST_CHECKS) // degree)
            spread = (2 * degree * clients * ERROR_BOUND) ** 2
            return spread * self.setting.rounds * blocks << (self.sum_bits + KAPPA)

        self.ring = secure_ring(least)
        return self._largest_input(self.sum_bits)

    @override
    def set_up_client(self, me: Member) -> Program[object]:
        group_key = yield from receive_group_key(me)  # first, as it tells when settings differ
        return OwnKeys(me, self.ring, group_key, (yield from relay.meet(me)))

    @override
    def set_up_server(self, me: Member) -> Program[object]:
        yield from relay_group_key(me)
        yield from relay.introduce(me)
        return None

    def _send_input(self, me: Member, piece: Slice, message: Tensor) -> Program[Tensor]:
        """Send b, and return d."""
        ring, keys = self.ring, me.state
        a = ring.uniform(keys.shared(me, f"a of {piece.name}"), ring.blocks(piece.size))
        b = ring.add_error_(ring.multiply(a, keys.blinded), me.secret(), DEVIATION)
        yield me.tell(INPUT, pack_words(ring.add_fraction_(b, message, self.sum_bits)))
        return ring.to_bits(ring.multiply(a, keys.secret, out=a), self.share_bits)[: piece.size]

    def _gather_inputs(self, me: Member, size: int) -> Program[Tensor]:
        """Return the sum of the b, rounded to p'."""
        total = yield from Polynomials(self.ring, self.ring.blocks(size)).gather(me, INPUT)
        return self.ring.to_bits(total, self.share_bits)[:size]

    def _decrypt(self, rounded: Tensor, shares: Tensor) -> Tensor:
        """Return the signed sum of the messages, and use up `rounded`."""
        half_step = 1 << (self.share_bits - self.sum_bits - 1)
        form = Numbers(len(rounded), self.share_bits)
        return form.top_bits_(rounded.sub_(shares).add_(half_step), self.sum_bits)


class MultiKeyV1(MultiKey):
    """Two exchanges. Clients pass each other their d, sealed, so each downloads one from all."""

    @override
    def _add(self, me: Member, slices: Sequence[Slice]) -> Program[None]:
        for piece in slices:
            form = Numbers(piece.size, self.share_bits)
            own = yield from self._send_input(me, piece, piece.frame(self.ring.degree))
            rounded = yield from form.hear(me, INPUT)

            key = me.state.shared(me, f"shares of {piece.name}")
            parcel = sealing.seal(key, form.write(own), str(me.id).encode())
            table = yield from me.ask(SHARES, parcel, table_bytes(me.setting.clients, len(parcel)))
            parcels = unpack_table(table, me.setting.clients)
            if len(parcels) != me.setting.clients:
                raise ProtocolError("the server did not pass on every client's share")
            for peer in parcels.keys() - {me.id}:
                form.add_(own, sealing.unseal(key, parcels[peer], str(peer).encode()))
            piece.deliver(self._decrypt(rounded, own))

    @override
    def server(self, me: Member) -> RoundProgram:
        everyone = self.setting.everyone
        for size in self.frame_sizes:
            form = Numbers(size, self.share_bits)
            yield form.announce(me, INPUT, (yield from self._gather_inputs(me, size)))
            parcels = yield Expect(SHARES, everyone, form.bytes + sealing.SEAL_BYTES)
            yield Send(SHARES, dict.fromkeys(everyone, pack_table(parcels)))
        return None


class MultiKeyV2(MultiKey):
    """One exchange. The server decrypts, but each m carries a mask z that only clients know.

    Client i's mask is stream i less stream i + 1, and the last one's is its stream alone. So the
    masks are independent and uniform, and all of them together are stream 0.
    """

    @override
    def _add(self, me: Member, slices: Sequence[Slice]) -> Program[None]:
        for piece in slices:
            message = piece.frame(self.ring.degree)
            message[: piece.size] += self._stream(me, piece, me.id)
            if me.id + 1 < self.setting.clients:
                message[: piece.size] -= self._stream(me, piece, me.id + 1)
            share = yield from self._send_input(me, piece, message)
            yield me.tell(SHARES, Numbers(piece.size, self.share_bits).write(share))

            form = Numbers(piece.size, self.sum_bits)
            total = (yield from form.hear(me, INPUT)).sub_(self._stream(me, piece, 0))
            piece.deliver(form.top_bits_(total, self.sum_bits))

    @override
    def server(self, me: Member) -> RoundProgram:
        for size in self.frame_sizes:
            rounded = yield from self._gather_inputs(me, size)
            shares = yield from Numbers(size, self.share_bits).gather(me, SHARES)
            yield Numbers(size, self.sum_bits).announce(me, INPUT, self._decrypt(rounded, shares))
        return None

    @staticmethod
    def _stream(me: Member, piece: Slice, index: int) -> Tensor:
        return samplers.words(me.state.shared(me, f"mask {index} of {piece.name}"), piece.size)

"""Threshold BFV, in which the threshold is every client."""

from collections.abc import Sequence

from typing_extensions import override

from falkor_torch.lattice import PRIME, Ring
from falkor_torch.lattice.bfv import Bfv
from falkor_torch.parties import Program
from falkor_torch.schemes.homomorphic import joint_sum
from falkor_torch.schemes.homomorphic.scheme import MOST_CHECKS, Scheme, Slice
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.protocol import INPUT, RoundProgram


class ThresholdBfv(Scheme):
    """Clients encrypt under a joint key, and switch the sum to a key that the server lacks."""

    longest_frame = 2**17
    values_in_flight = 2**20

    @override
    def _choose_parameters(self, input_bound: int | None) -> int:
        setting = self.setting
        slices = -(-setting.length // self.slice_length)
        longest = min(setting.length, self.slice_length) + MOST_CHECKS
        self.bfv = Bfv.choose(setting.clients, longest, setting.rounds * slices)
        return PRIME // 2 // setting.clients

    @override
    def set_up_client(self, me: Member) -> Program[object]:
        return (yield from joint_sum.make_keys(me, self.bfv))

    @override
    def set_up_server(self, me: Member) -> Program[object]:
        yield from joint_sum.serve_keys(me, self.bfv)
        return None

    @override
    def _add(self, me: Member, slices: Sequence[Slice]) -> Program[None]:
        keys: joint_sum.JointKeys = me.state
        plaintexts = Ring(self.bfv.ring.degree, (PRIME,))
        for piece in slices:
            residues = yield from keys.add(me, INPUT, piece.frame(plaintexts.degree))
            piece.deliver(plaintexts.centre(residues).flatten())

    @override
    def server(self, me: Member) -> RoundProgram:
        for size in self.frame_sizes:
            yield from joint_sum.serve_sum(me, self.bfv, INPUT, size)
        return None

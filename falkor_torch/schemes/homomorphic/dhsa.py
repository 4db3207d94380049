"""Doubly homomorphic secure aggregation, with a generator from ring learning with rounding.

A client masks its input with G(seed), and takes G(the sum of all seeds) off the sum. The sums of
the seeds are agreed ahead, for many rounds at once.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from torch import Tensor
from typing_extensions import override

from falkor_torch.errors import checked_integer
from falkor_torch.lattice import PRIME, Ring
from falkor_torch.lattice.bfv import Bfv
from falkor_torch.parties import Program
from falkor_torch.schemes.bodies import check_size
from falkor_torch.schemes.homomorphic import joint_sum
from falkor_torch.schemes.homomorphic.forms import Numbers
from falkor_torch.schemes.homomorphic.keys import receive_group_key
from falkor_torch.schemes.homomorphic.scheme import Scheme, Slice
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.protocol import INPUT, Round
from falkor_torch.schemes.setting import Setting

SEEDS = "seeds"
SEED_RING = Ring(2048, (PRIME,))
_WIDTHS = (24, 32, 40)  # wider outputs would round too little off to be secure
_MOST_BATCH_ROUNDS = 1024


def generate(public: bytes, seed: Tensor, count: int, bits: int) -> Tensor:
    """Return floor(2^bits a_b seed / q) for the blocks b = 0, 1, ..., from a seed's values.

    The outputs for n seeds add up to the output for their sum, less 0 to n - 1.
    """
    blocks = SEED_RING.uniform(public, SEED_RING.blocks(count))
    SEED_RING.multiply(blocks, seed, out=blocks)
    return SEED_RING.to_bits(blocks, bits, nearest=False)[:count]


class SeedKeys(joint_sum.JointKeys):
    """With, for each of the coming rounds, this client's seed and the sum of all."""

    seeds: deque[tuple[Tensor, Tensor]]

    def agree(self, me: Member, rounds: int) -> Program[None]:
        """Draw seeds for so many rounds, and learn their sums."""
        own = SEED_RING.uniform(me.secret(), rounds)
        sums = yield from self.add(me, SEEDS, own.flatten())
        self.seeds = deque(zip(own, sums.split(SEED_RING.degree), strict=False))


class Dhsa(Scheme):
    """One exchange a round, with messages about the size of a float32 model.

    Inputs are shifted up by guard bits, which take the generator's error, so the sum is exact.

    Attributes:
        batch_rounds: τ, for how many rounds seeds are agreed at once.
        bits: The size of a masked number.
    """

    def __init__(
        self, setting: Setting, *, input_bound: int | None = None, batch_rounds: int = 64
    ) -> None:
        self.batch_rounds = checked_integer("batch_rounds", batch_rounds, 1, _MOST_BATCH_ROUNDS)
        self._guard_bits = (setting.clients - 1).bit_length()
        super().__init__(setting, input_bound=input_bound)

    @override
    def _choose_parameters(self, input_bound: int | None) -> int:
        batches = -(-self.setting.rounds // self.batch_rounds)
        self.bfv = Bfv.choose(self.setting.clients, self._batch(0) * SEED_RING.degree, batches)
        needed = self._needed_bits(input_bound, self._guard_bits)
        self.bits = next((bits for bits in _WIDTHS if bits >= needed), _WIDTHS[-1])
        return self._largest_input(self.bits - self._guard_bits)

    @override
    def set_up_client(self, me: Member) -> Program[object]:
        keys = SeedKeys(me, self.bfv, (yield from receive_group_key(me)))
        yield from keys.join(me)
        yield from keys.agree(me, self._batch(0))
        return keys

    @override
    def set_up_server(self, me: Member) -> Program[object]:
        yield from joint_sum.serve_keys(me, self.bfv)
        yield from self._serve_seeds(me)
        return None

    @override
    def _add(self, me: Member, slices: Sequence[Slice]) -> Program[None]:
        keys: SeedKeys = me.state
        if self._seeds_ran_out(me):
            yield from keys.agree(me, self._batch(me.round))
        own_seed, summed_seed = keys.seeds.popleft()

        upload = self._message.blank()
        for piece, form, place in self._places(slices, upload):
            masked = generate(keys.shared(me, piece.name), own_seed, piece.size, self.bits)
            form.write(masked.add_(piece.frame(), alpha=2**self._guard_bits), place)
        answer = yield from me.ask(INPUT, upload, len(upload))

        check_size(answer, len(upload))
        for piece, form, place in self._places(slices, memoryview(answer)):
            mask = generate(keys.shared(me, piece.name), summed_seed, piece.size, self.bits)
            # ~mask is -mask - 1, so this raises the error to between 0 and clients - 1.
            total = form.add_(mask.bitwise_not_().add_(self.setting.clients), place)
            piece.deliver(form.top_bits_(total, self.bits - self._guard_bits))

    @override
    def server(self, me: Member) -> Round:
        if self._seeds_ran_out(me):
            yield from self._serve_seeds(me)
        yield self._message.announce(me, INPUT, (yield from self._message.gather(me, INPUT)))
        return None

    @property
    def _message(self) -> Numbers:
        return Numbers(sum(self.frame_sizes), self.bits)

    def _places(
        self, slices: Sequence[Slice], body: memoryview
    ) -> Iterator[tuple[Slice, Numbers, memoryview]]:
        for piece in slices:
            form = Numbers(piece.size, self.bits)
            yield piece, form, body[: form.bytes]
            body = body[form.bytes :]

    def _batch(self, first_round: int) -> int:
        return min(self.batch_rounds, self.setting.rounds - first_round)

    def _seeds_ran_out(self, me: Member) -> bool:
        return me.round > 0 and me.round % self.batch_rounds == 0

    def _serve_seeds(self, me: Member) -> Program[None]:
        return joint_sum.serve_sum(me, self.bfv, SEEDS, self._batch(me.round) * SEED_RING.degree)

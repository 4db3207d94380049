"""Doubly homomorphic secure aggregation, with a generator from ring learning with rounding.

A client masks its input with G(seed), and takes G(the sum of all seeds) off the sum. The sums of
the seeds are agreed ahead, for many rounds at once.
"""

from collections import deque
from collections.abc import Sequence
from itertools import zip_longest

from torch import Tensor
from typing_extensions import override

from falkor_torch.errors import checked_integer
from falkor_torch.lattice import PRIME, Ring
from falkor_torch.lattice.bfv import Bfv
from falkor_torch.parties import Program
from falkor_torch.schemes.homomorphic import joint_sum
from falkor_torch.schemes.homomorphic.forms import Numbers
from falkor_torch.schemes.homomorphic.keys import receive_group_key
from falkor_torch.schemes.homomorphic.scheme import Scheme, Slice
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.protocol import INPUT, RoundProgram
from falkor_torch.schemes.setting import Setting
from falkor_torch.wire import Buffer

SEEDS = "seeds"
SEED_RING = Ring(2048, (PRIME,))
_WIDTHS = (24, 32, 40)  # wider outputs would round too little off to be secure
_MOST_BATCH_ROUNDS = 1024
_SEEDS_IN_A_CIPHERTEXT = 4

# The server may have to hold all that it has not answered, so all clients share these budgets.
_UNANSWERED_VALUES = 2**25
_UNANSWERED_CIPHERTEXTS = 256
_MOST_AHEAD = 16  # slices or ciphertexts, from one client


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
        batch_rounds: τ, for how many rounds seeds are agreed at once: by default 64, or fewer past
            16 clients.
        bits: The size of a masked number.
    """

    values_in_flight = 2**24  # as a value takes a tenth of what it does in the other schemes

    def __init__(
        self, setting: Setting, *, input_bound: int | None = None, batch_rounds: int | None = None
    ) -> None:
        if batch_rounds is None:
            batch_rounds = _SEEDS_IN_A_CIPHERTEXT * _share(_UNANSWERED_CIPHERTEXTS, setting)
        self.batch_rounds = checked_integer("batch_rounds", batch_rounds, 1, _MOST_BATCH_ROUNDS)
        super().__init__(setting, input_bound=input_bound)

    @override
    def _choose_parameters(self, input_bound: int | None) -> int:
        self._guard_bits = (self.setting.clients - 1).bit_length()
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

        window = _share(_UNANSWERED_VALUES // self.slice_length, self.setting)
        for ahead, behind in zip_longest(slices, [*[None] * window, *slices]):
            if behind is not None:
                yield from self._unmask(me, behind, summed_seed)
            if ahead is not None:
                yield me.tell(INPUT, self._masked(me, ahead, own_seed))

    @override
    def server(self, me: Member) -> RoundProgram:
        if self._seeds_ran_out(me):
            yield from self._serve_seeds(me)
        for size in self.frame_sizes:
            form = Numbers(size, self.bits)
            yield form.announce(me, INPUT, (yield from form.gather(me, INPUT)))
        return None

    def _masked(self, me: Member, piece: Slice, seed: Tensor) -> Buffer:
        mask = generate(me.state.shared(me, piece.name), seed, piece.size, self.bits)
        mask.add_(piece.frame(), alpha=2**self._guard_bits)
        return Numbers(piece.size, self.bits).write(mask)

    def _unmask(self, me: Member, piece: Slice, seed: Tensor) -> Program[None]:
        form = Numbers(piece.size, self.bits)
        body = yield from me.hear(INPUT, form.bytes)
        mask = generate(me.state.shared(me, piece.name), seed, piece.size, self.bits)
        # This also raises the error to between 0 and clients - 1, which the guard bits hold.
        total = form.add_(mask.neg_().add_(self.setting.clients - 1), body)
        piece.deliver(form.top_bits_(total, self.bits - self._guard_bits))

    def _batch(self, first_round: int) -> int:
        return min(self.batch_rounds, self.setting.rounds - first_round)

    def _seeds_ran_out(self, me: Member) -> bool:
        return me.round > 0 and me.round % self.batch_rounds == 0

    def _serve_seeds(self, me: Member) -> Program[None]:
        return joint_sum.serve_sum(me, self.bfv, SEEDS, self._batch(me.round) * SEED_RING.degree)


def _share(budget: int, setting: Setting) -> int:
    return max(1, min(budget // int(setting.clients), _MOST_AHEAD))

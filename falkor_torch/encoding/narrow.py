"""Updates and check words for schemes that add integers much narrower than a word."""

from dataclasses import dataclass

import torch
from torch import Tensor

from falkor_torch import ops
from falkor_torch.encoding.codec import Codec
from falkor_torch.encoding.compact import LANE_BITS
from falkor_torch.encoding.decoder import Decoder
from falkor_torch.encoding.encoder import Encoder
from falkor_torch.encoding.fixed_point import Encoding
from falkor_torch.encoding.layout import Entry, Layout, StateDict
from falkor_torch.encoding.sections import TRAILER_WORDS
from falkor_torch.errors import ArgumentError
from falkor_torch.ops.masks import no_streams

LEAST_BOUND = 255
_WORD_BITS = 64
_CHECK_WORDS = 3  # the constant 1, and two checksums
_HALF_LANE = 2 ** (LANE_BITS - 1)


@dataclass(frozen=True)
class Digits:
    """Words as digits from 0 to at most `bound`. The digits' sums give the words' sum mod 2^64."""

    bound: int

    @property
    def per_word(self) -> int:
        """How many digits a word has."""
        return -(-_WORD_BITS // self._bits)

    def split(self, words: Tensor) -> Tensor:
        """Return each word's digits, the lowest first."""
        return (words[:, None] >> self._shifts).bitwise_and_(2**self._bits - 1).flatten()

    def join(self, digits: Tensor) -> Tensor:
        """Return the words that digits, or their sums, stand for."""
        return (digits.view(-1, self.per_word) << self._shifts).sum(1)

    @property
    def _bits(self) -> int:
        return (self.bound + 1).bit_length() - 1

    @property
    def _shifts(self) -> Tensor:
        return torch.arange(0, _WORD_BITS, self._bits, device="cpu")


@dataclass(frozen=True)
class Checks:
    """Check words that still hold for a sum of vectors. They find accidents, not lies."""

    digits: Digits

    @property
    def size(self) -> int:
        """How many numbers they take."""
        return _CHECK_WORDS * self.digits.per_word

    def of(self, values: Tensor) -> Tensor:
        """Return those of one client's vector."""
        return self.digits.split(torch.tensor([1, *ops.fold(values)], device="cpu"))

    def hold(self, total: Tensor, checks: Tensor, clients: int) -> bool:
        """Tell whether a sum goes with the sum of its clients' check words."""
        return self.digits.join(checks).tolist() == [clients, *ops.fold(total)]


class NarrowEncoding:
    """The compact encoding, as one integer within ±`input_bound` for each float.

    Its scale is that for so many clients that each has no more room in a lane. What must stay
    exact, which is the integer tensors, the weight and the checksums, follows as digits.
    """

    def __init__(
        self, layout: Layout, clients: int, input_bound: int, *, bound: float, max_weight: int
    ) -> None:
        self._names = [entry.name for entry in layout.entries]
        floats_first = Layout(tuple(sorted(layout.entries, key=_is_whole)), layout.metadata)
        encoding = Encoding.compact(bound=bound, max_weight=max_weight)
        self._clients = clients
        room = max(clients, -(-_HALF_LANE // input_bound))
        try:
            self._codec = Codec(floats_first, encoding, room)
        except ArgumentError:
            raise ArgumentError(
                f"each of {clients:,} clients has only ±{_HALF_LANE // room:,} steps for "
                f"values up to {bound:g}, which is too coarse; lower the bound, use fewer "
                "clients, ask for more value_bits, or pick a wider scheme"
            ) from None
        self._digits = Digits(input_bound)
        whole = sum(entry.numbers for entry in layout.entries if _is_whole(entry)) + TRAILER_WORDS
        self._pairs = self._codec.whole.stop - whole
        self.length = 2 * self._pairs + whole * self._digits.per_word
        self.step = 2.0**-self._codec.fraction_bits

    def encode(self, update: StateDict, weight: int) -> Tensor:
        """Return int64[length], on the CPU."""
        codec = self._codec
        tensors = codec.layout.arrange(update)
        scaling = codec.encoding.scaling(weight, codec.max_clients)
        words = Encoder(codec, tensors, no_streams("cpu"), scaling).whole().cpu()
        pairs, vector = words[: self._pairs], ops.zero_words(self.length, "cpu")
        low, high, digits = self._parts(vector)
        torch.add(pairs, _HALF_LANE, out=high).bitwise_right_shift_(LANE_BITS)
        torch.sub(pairs, high, alpha=2**LANE_BITS, out=low)
        digits.copy_(self._digits.split(words[self._pairs :]))
        return vector

    def decode(self, total: Tensor) -> tuple[dict[str, Tensor], int]:
        """Return the mean and its weight from the sum of all clients' vectors, which is used up."""
        low, high, digits = self._parts(total)
        low.add_(high, alpha=2**LANE_BITS)
        whole = self._digits.join(digits)
        words = total[: self._pairs + len(whole)]
        words[self._pairs :] = whole
        decoder = Decoder(self._codec, self._clients)
        mean = decoder.mean([self._codec.whole], lambda _: [words])
        for name in self._names:  # back in the template's order
            mean[name] = mean.pop(name)
        return mean, decoder.weight

    def _parts(self, vector: Tensor) -> tuple[Tensor, ...]:
        return vector.tensor_split([self._pairs, 2 * self._pairs])


def _is_whole(entry: Entry) -> bool:
    return not entry.has_fractions

"""What the four schemes have in common: limits, slices, check words and single use."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch.encoding.narrow import LEAST_BOUND, Checks, Digits
from falkor_torch.errors import (
    ArgumentError,
    EncodingError,
    ProtocolError,
    check_type,
    checked_integer,
)
from falkor_torch.lattice.parameters import SECURE_BITS
from falkor_torch.ops import lattice as native
from falkor_torch.parties import Program
from falkor_torch.schemes.homomorphic.keys import Keys
from falkor_torch.schemes.member import Member
from falkor_torch.schemes.protocol import Protocol, Total
from falkor_torch.schemes.setting import Setting

_LARGEST_DEGREE = max(SECURE_BITS)
_USUAL_BOUND = 2**21 - 1
_USUAL_BITS = 32
MOST_CHECKS = Checks(Digits(LEAST_BOUND)).size


@dataclass(frozen=True, repr=False)
class Slice:
    """A stretch of a client's input, and the place for its sum."""

    name: str
    values: Tensor
    total: Tensor
    checks: Checks
    clients: int

    @property
    def size(self) -> int:
        """The length with the check words."""
        return len(self.values) + self.checks.size

    def frame(self, multiple: int = 1) -> Tensor:
        """Return the values, their check words, and zeros up to a multiple."""
        padding = self.values.new_zeros(-self.size % multiple)
        return torch.cat([self.values, self.checks.of(self.values), padding])

    def deliver(self, frame: Tensor) -> None:
        """Take the sum of all clients' frames, if it passes its check."""
        total, checks = frame[: len(self.values)], frame[len(self.values) : self.size]
        if not self.checks.hold(total, checks, self.clients):
            raise ProtocolError(
                "the sum failed its check: a message was damaged, or a party has other keys or "
                "settings; set up again"
            )
        self.total.copy_(total)


class Scheme(Protocol):
    """An exact sum that every client learns, and the server does not.

    Args:
        setting: Its rates are ignored: no client may drop out, and all but two may collude.
        input_bound: The largest magnitude that an input must be able to have.
    """

    tolerates_dropouts = False
    has_active_form = False
    longest_frame = 2**18  # whose polynomials stay in the cache
    values_in_flight = 2**21  # from all clients together, which bounds the server's memory

    def __init__(self, setting: Setting, *, input_bound: int | None = None) -> None:
        sizes: dict[str, Any] = {
            n: int(getattr(setting, n)) for n in ("clients", "length", "rounds")
        }
        super().__init__(replace(setting, **sizes))  # numpy's integers would overflow below
        if input_bound is not None:
            input_bound = max(checked_integer("input_bound", input_bound, 1, 2**63), LEAST_BOUND)
        self._input_bound = self._choose_parameters(input_bound)
        if self._input_bound < (needed := input_bound or LEAST_BOUND):
            raise ArgumentError(
                f"with {setting.clients:,} clients, {type(self).__name__} takes inputs up to "
                f"±{self._input_bound:,}, not ±{needed:,}; use smaller values, fewer clients, or "
                "threshold_bfv, which is the widest"
            )
        self._checks = Checks(Digits(self._input_bound))

    @property
    @override
    def input_bound(self) -> int:
        return self._input_bound

    @property
    def slice_length(self) -> int:
        """How many values go in a message. With their check words they fill whole polynomials."""
        share = min(self.longest_frame, self.values_in_flight // self.setting.clients)
        return max(share // _LARGEST_DEGREE, 1) * _LARGEST_DEGREE - MOST_CHECKS

    @property
    def frame_sizes(self) -> list[int]:
        """The length of each slice with its check words."""
        length, step = self.setting.length, self.slice_length
        return [min(step, length - start) + self._checks.size for start in range(0, length, step)]

    @override
    def client(self, me: Member, values: Tensor) -> Program[Total]:
        total = yield from self.add(me, values, in_place=False)
        return Total(total, self.setting.everyone)

    def add(self, me: Member, values: Tensor, *, in_place: bool) -> Program[Tensor]:
        """Run a client's round, and return the sum. Values that are refused spend nothing."""
        check_type("me.state, which set_up_client returns,", me.state, Keys)
        values = self._checked(values)
        total = values if in_place else native.empty(len(values))
        pairs = zip(values.split(self.slice_length), total.split(self.slice_length), strict=True)
        slices = [
            Slice(f"slice {index}", part, place, self._checks, self.setting.clients)
            for index, (part, place) in enumerate(pairs)
        ]
        with me.state.spend(me):
            yield from self._add(me, slices)
        return total

    @abstractmethod
    def _choose_parameters(self, input_bound: int | None) -> int:
        """Get as close to a bound as is secure, or pick a usual one, and return what is reached."""

    @abstractmethod
    def _add(self, me: Member, slices: Sequence[Slice]) -> Program[None]:
        """As a client, deliver the sum of each slice."""

    def _needed_bits(self, input_bound: int | None, guard_bits: int = 0) -> int:
        bits = (self.setting.clients * (input_bound or _USUAL_BOUND)).bit_length() + 1 + guard_bits
        return bits if input_bound else max(bits, _USUAL_BITS)

    def _largest_input(self, sum_bits: int) -> int:
        return ((1 << (sum_bits - 1)) - 1) // self.setting.clients

    def _checked(self, values: Tensor) -> Tensor:
        check_type("an input", values, Tensor)
        if values.dtype != torch.int64 or values.shape != (self.setting.length,):
            raise EncodingError(
                f"an input must be int64[{self.setting.length}], "
                f"not {values.dtype}{list(values.shape)}"
            )
        values = values.cpu().contiguous()
        low, high = map(int, torch.aminmax(values))
        if max(-low, high) > self._input_bound:
            raise EncodingError(
                f"an input is beyond ±{self._input_bound:,}, so the sum could overflow; "
                "give all parties a larger input_bound"
            )
        return values

"""Adaptive server optimisers (Reddi et al., "Adaptive Federated Optimization").

g is the weighted mean of the updates. m starts at 0 and v at τ². There is no bias correction.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch.errors import ArgumentError, EncodingError, ProtocolError, settle_number
from falkor_torch.mpc.arithmetic import multiply, truncate
from falkor_torch.mpc.comparison import is_negative, times_bit
from falkor_torch.mpc.division import divide, divide_by_root
from falkor_torch.mpc.inputs import Inputs, Memory
from falkor_torch.mpc.optimizers import Optimizer
from falkor_torch.mpc.session import Session
from falkor_torch.mpc.shared import Shared, bits_of, constant
from falkor_torch.parties import Program
from falkor_torch.tensors import Source, extreme

MAX_BOUND = 2.0**16
_DEFAULT_BOUND = 8.0
_MAX_BETA = 1 - 1e-9
_FIRST_MOMENT_BITS = 56
_SECOND_MOMENT_BITS = 84  # which leaves 40 for a beta


@dataclass(frozen=True, kw_only=True)
class _Adaptive(Optimizer):
    """m ← β1·m + (1 - β1)·g, and the step is lr·m / (√v + τ).

    Attributes:
        bound: On shares, the largest value that an update may hold. Clients refuse more.
    """

    lr: float = 0.01
    beta1: float = 0.9
    tau: float = 1e-3
    bound: float = _DEFAULT_BOUND

    HAS_STATE = True
    _most_steps: ClassVar[int] = 2**63
    _squares_in_v: ClassVar[int] = 2  # v is at most this many times the largest g²

    def __post_init__(self) -> None:
        super().__post_init__()
        settle_number(self, "beta1", 0, _MAX_BETA)
        settle_number(self, "tau", self._least_tau(_DEFAULT_BOUND), 1)
        settle_number(self, "bound", 1, MAX_BOUND)

    @override
    def check_job(self, inputs: Inputs) -> None:
        super().check_job(inputs)
        if (inputs.noisy_bound or 0) > MAX_BOUND:
            raise ArgumentError(
                f"a noisy mean could reach {inputs.noisy_bound:.3g}, and {type(self).__name__} "
                f"takes up to {MAX_BOUND:,.0f}; lower clip_norm or raise min_clients"
            )
        bound = inputs.noisy_bound or self.bound
        if self.tau < (least := self._least_tau(bound)):
            cure = "clip_norm" if inputs.noisy_bound else "bound="
            raise ArgumentError(
                f"on shares, a mean of up to {bound:.6g} leaves too few bits for tau={self.tau:g}; "
                f"raise tau above {least:.3g}, lower {cure}, or use mpc.PlainOptimizer"
            )

    @override
    def check_resolution(self, step: float) -> None:
        if self._least_divisor < step:
            raise ArgumentError(
                f"with tau={self.tau:g}, updates of {self._least_divisor:.3g} move the model, but "
                f"the encoding rounds them to steps of {step:.3g}; raise tau, or use "
                f"Encoding(fraction_bits={math.ceil(-math.log2(self._least_divisor))}) or more"
            )

    @property
    def _least_divisor(self) -> float:
        return self.tau

    @override
    def check_update(self, inputs: Inputs, update: Mapping[str, Source]) -> None:
        super().check_update(inputs, update)
        for name in sorted(self.optimized(inputs.layout)):
            if abs(value := extreme(update[name])) > self.bound:
                raise EncodingError(
                    f"the change to {name!r} holds {value:.6g}, but on shares "
                    f"{type(self).__name__} takes updates within ±{self.bound:g}; name buffers in "
                    'buffers=, raise bound=, or for trained models use updates="models"'
                )

    @override
    def direction(self, g: Tensor, moments: dict[str, Tensor]) -> Tensor:
        if not moments:
            moments.update(m=torch.zeros_like(g), v=torch.full_like(g, self._first_v))
        m = moments["m"].lerp_(g, 1 - self.beta1)
        self._advance(moments["v"], g, m)
        return self._quotient(m, moments["v"])

    @override
    def _shared_direction(
        self, session: Session, inputs: Inputs, g: Shared, memory: Memory, block: int
    ) -> Program[Shared]:
        if memory.steps >= self._most_steps:
            raise ProtocolError(
                f"{type(self).__name__} on shares has room for {self._most_steps:,} steps, and "
                "they are used up; start a new job"
            )
        # The rounding of the encoding comes on top.
        bound = max(inputs.noisy_bound or self.bound, 1) * 1.001 + 2.0**-inputs.fraction_bits
        m_scale = _FIRST_MOMENT_BITS - bits_of(bound)
        v_scale = _SECOND_MOMENT_BITS - bits_of(2 * bound**2)
        v_bound = bound**2 * self._squares_in_v

        def recall(name: str, first: float, scale: int, limit: float) -> Shared:
            if (words := memory.read(name, block)) is None:
                return constant(first, scale, session.leads).within(limit)
            return session.shared(words.view(-1, 2), scale, limit)

        m, v = recall("m", 0, m_scale, bound), recall("v", self._first_v, v_scale, v_bound)
        g = yield from truncate(session, g.within(bound), m_scale)
        m += yield from truncate(session, (g - m).times(1 - self.beta1), m_scale)
        m = m.within(bound)
        v += yield from self._shared_change(session, v, g, m)
        v = v.within(v_bound)
        memory.write("m", block, m.words)
        memory.write("v", block, v.words)
        return (yield from self._shared_quotient(session, m, v))

    @abstractmethod
    def _advance(self, v: Tensor, g: Tensor, m: Tensor) -> None:
        """Update v in place."""

    @abstractmethod
    def _shared_change(self, session: Session, v: Shared, g: Shared, m: Shared) -> Program[Shared]:
        """Return what to add to v, at its scale."""

    def _quotient(self, m: Tensor, v: Tensor) -> Tensor:
        return m / v.sqrt().add_(self.tau)

    def _shared_quotient(self, session: Session, m: Shared, v: Shared) -> Program[Shared]:
        unit = 2.0**-v.scale  # a v of 0 has a wrong inverse root, but that is multiplied by 0
        root = yield from divide_by_root(session, v, v, lowest=unit, bound=1.01 * v.bound**0.5)
        bound = 1.01 * m.bound / self.tau
        return (yield from divide(session, m, root + self.tau, lowest=self.tau, bound=bound))

    def _least_tau(self, bound: float) -> float:
        """The moments have a fixed number of bits, so their resolution goes with the bound."""
        return 1e-9 * (bound / _DEFAULT_BOUND)

    @property
    def _first_v(self) -> float:
        return self.tau**2


@dataclass(frozen=True, kw_only=True)
class FedAdagrad(_Adaptive):
    """v ← v + g², and the step is lr·m / (√v + τ)."""

    beta1: float = 0.0

    _most_steps = 2**20
    _squares_in_v = _most_steps + 1

    @override
    def _advance(self, v: Tensor, g: Tensor, m: Tensor) -> None:
        v.addcmul_(g, g)

    @override
    def _shared_change(self, session: Session, v: Shared, g: Shared, m: Shared) -> Program[Shared]:
        return (yield from _square(session, g, v.scale))


@dataclass(frozen=True, kw_only=True)
class FedYogi(_Adaptive):
    """v ← v - (1 - β2)·g²·sign(v - g²), and the step is lr·m / (√v + τ). A tie counts as +1."""

    beta2: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        settle_number(self, "beta2", 0, _MAX_BETA)

    @override
    def _advance(self, v: Tensor, g: Tensor, m: Tensor) -> None:
        square = g * g
        v.add_(square.where(v < square, -square), alpha=1 - self.beta2)

    @override
    def _shared_change(self, session: Session, v: Shared, g: Shared, m: Shared) -> Program[Shared]:
        square = yield from _square(session, g, v.scale)
        grows = yield from is_negative(session, v - square)
        signed = ((yield from times_bit(session, square, grows)) * 2 - square).within(square.bound)
        return (yield from truncate(session, signed.times(1 - self.beta2), v.scale))


@dataclass(frozen=True, kw_only=True)
class FedAdam(_Adaptive):
    """v ← β2·v + (1 - β2)·g², and the step is lr·m / (√v + τ).

    Attributes:
        variant: "falkor" is that paper's Algorithm 5. There v starts at 0 and follows m², and the
            step is lr·m / √(v + τ).
    """

    beta2: float = 0.99
    variant: Literal["reddi", "falkor"] = "reddi"

    def __post_init__(self) -> None:
        if self.variant not in ("reddi", "falkor"):
            raise ArgumentError(f"variant must be 'reddi' or 'falkor', not {self.variant!r}")
        super().__post_init__()
        settle_number(self, "beta2", 0, _MAX_BETA)

    @override
    def _advance(self, v: Tensor, g: Tensor, m: Tensor) -> None:
        v.lerp_((g if self.variant == "reddi" else m).square(), 1 - self.beta2)

    @override
    def _shared_change(self, session: Session, v: Shared, g: Shared, m: Shared) -> Program[Shared]:
        square = yield from _square(session, g if self.variant == "reddi" else m, v.scale)
        change = (square - v).within(v.bound).times(1 - self.beta2)
        return (yield from truncate(session, change, v.scale))

    @override
    def _quotient(self, m: Tensor, v: Tensor) -> Tensor:
        return super()._quotient(m, v) if self.variant == "reddi" else m / (v + self.tau).sqrt_()

    @override
    def _shared_quotient(self, session: Session, m: Shared, v: Shared) -> Program[Shared]:
        if self.variant == "reddi":
            return (yield from super()._shared_quotient(session, m, v))
        bound = 1.01 * m.bound / math.sqrt(self.tau)
        return (yield from divide_by_root(session, m, v + self.tau, lowest=self.tau, bound=bound))

    @override
    def _least_tau(self, bound: float) -> float:
        if self.variant == "reddi":
            return super()._least_tau(bound)
        return 1e-12 * (bound / _DEFAULT_BOUND) ** 2

    @property
    @override
    def _least_divisor(self) -> float:
        return self.tau if self.variant == "reddi" else math.sqrt(self.tau)

    @property
    @override
    def _first_v(self) -> float:
        return super()._first_v if self.variant == "reddi" else 0


def _square(session: Session, x: Shared, scale: int) -> Program[Shared]:
    return (yield from truncate(session, (yield from multiply(session, x, x)), scale))

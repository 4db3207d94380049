"""The Newton step: a linear solve by Newton-Schulz, which opens only uniform values and one bit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import override

from falkor_torch.encoding import Layout
from falkor_torch.errors import ArgumentError, ProtocolError, settle_number
from falkor_torch.mpc.arithmetic import lift, mask, matmul, multiply, truncate
from falkor_torch.mpc.comparison import inside, reveal_all_negative, round_exactly
from falkor_torch.mpc.division import normalize
from falkor_torch.mpc.inputs import OUTPUT, Inputs, Memory
from falkor_torch.mpc.release import Release
from falkor_torch.mpc.session import Session
from falkor_torch.mpc.shared import Masked, Shared, constant
from falkor_torch.ops import wide
from falkor_torch.parties import Program

MAX_DIMENSION = 1024
_STEP_BITS = 30
MAX_STEP = 2.0**_STEP_BITS
_RIDGE_BITS = 40  # beyond the encoding's
_OUTPUT_SCALE = 48

# Of the matrix once its trace is near 1, and of its inverse. Their product cannot wrap.
_MATRIX_SCALE = 50
_INVERSE_SCALE = 34
_MAX_INVERSE = 2.0**32
_TOLERANCE = 2.0**-24
# A client's Hessian is taken to be off by 2^3 epsilons, which lets float32 reach condition 1e6.
_TRUSTED_BITS = {torch.float32: 23 - 3, torch.float64: 52 - 3}


@dataclass(frozen=True, kw_only=True)
class Newton(Release):
    """Releases (ΣH + ridge·I)⁻¹ Σg as `step["gradient"]`.

    It hides both sums only while the funnels are honest: one that shifts ΣH can read Σg.

    Updates have the keys "gradient", of shape [d], and "hessian", [d, d]. Weights multiply both.
    The matrix must be positive definite, with a trace of at most 2^30 times its least eigenvalue.
    """

    UPDATES = "changes"

    ridge: float = 0.0

    def __post_init__(self) -> None:
        settle_number(self, "ridge", 0, 2.0**62)

    @override
    def check_job(self, inputs: Inputs) -> None:
        entries = inputs.layout.entries
        shapes = {entry.name: entry.shape for entry in entries}
        d = math.prod(shapes.get("gradient", ()))
        if shapes != {"gradient": (d,), "hessian": (d, d)} or not 0 < d <= MAX_DIMENSION:
            raise ArgumentError(
                'Newton needs a template with just "gradient", of shape [d], and "hessian", of '
                f"shape [d, d], for a d from 1 to {MAX_DIMENSION:,}"
            )
        if not all(entry.dtype in _TRUSTED_BITS for entry in entries):
            raise ArgumentError("Newton needs torch.float32 or torch.float64; convert the template")
        if self.ridge >= (most := 2.0 ** (62 - inputs.fraction_bits)):
            raise ArgumentError(f"ridge must be below {most:.6g}; or lower the fraction_bits")

    @override
    def outputs(self, layout: Layout) -> int:
        return layout.entries[0].shape[0]

    @override
    def compute(
        self, session: Session, inputs: Inputs, words: Tensor, clients: int, memory: Memory
    ) -> Program[None]:
        layout, scale = inputs.layout, inputs.fraction_bits
        d = self.outputs(layout)
        lifted = yield from lift(session, words[: layout.numbers + 1], scale)
        *parts, weight = lifted.words.split([entry.numbers for entry in layout.entries] + [1])
        sums = {
            entry.name: session.shared(part.view(d, -1, 2), scale, lifted.bound)
            for entry, part in zip(layout.entries, parts, strict=True)
        }
        gradient, hessian = sums["gradient"], sums["hessian"]
        if inputs.noisy_bound is not None:
            hessian = (hessian + _transposed(hessian)).doubled(-1)
        hessian += _diagonal(session, d, self.ridge, scale + _RIDGE_BITS)
        trace = _diagonal_of(hessian).sum()

        # An eigenvalue of fewer units may be the encoding's rounding, which like updates add up.
        units = clients + 1
        resolution = constant(units * 2.0**-scale, scale, session.leads)
        # There is a step if all of these are negative. Each rules out a wrap in those after it.
        checks = [resolution - trace, *inside(hessian, trace + resolution)]
        checks += *inside(gradient.doubled(-_STEP_BITS), trace), -session.shared(weight, 0, 2**62)

        one, unit = constant(1, 0, session.leads), 2.0**-scale
        _, factor = yield from normalize(session, trace, one, lowest=unit, bound=1 / unit)
        (factor,) = yield from mask(session, factor)
        hessian = (yield from multiply(session, hessian, factor)).within(2)
        gradient = (yield from multiply(session, gradient, factor)).within(MAX_STEP)

        (rough,) = yield from mask(session, (yield from truncate(session, hessian, _MATRIX_SCALE)))
        inverse = yield from _invert(session, rough, checks)
        # A float's rounding goes with its size, so each feature has a floor of its own.
        floors = _diagonal_of(rough).doubled(-_TRUSTED_BITS[_dtype(layout, "hessian")])
        floors += (factor.doubled(-scale) * units).within(1)
        checks.append((yield from _dominance_below(session, inverse, floors)))
        step = yield from _solve(session, hessian, inverse, gradient, checks)
        if not (yield from reveal_all_negative(session, checks)):
            raise ProtocolError(
                "there is no Newton step: the summed Hessian is singular, not positive definite or "
                "too badly conditioned, the step is beyond ±2^30, or every weight is 0. "
                "Standardise the features, or start a job with a larger ridge; for a tiny Hessian, "
                "raise Encoding(fraction_bits=)."
            )
        memory.write(OUTPUT, 0, (yield from round_exactly(session, step, _OUTPUT_SCALE)).words)

    @override
    def decode(self, layout: Layout, output: Tensor) -> dict[str, Tensor]:
        step = wide.to_float(output) * 2.0**-_OUTPUT_SCALE
        return {"gradient": step.to(_dtype(layout, "gradient"))}


def _dtype(layout: Layout, name: str) -> torch.dtype:
    return next(entry.dtype for entry in layout.entries if entry.name == name)


def _invert(session: Session, matrix: Masked, checks: list[Shared]) -> Program[Masked]:
    """Invert a matrix of trace near 1 roughly, and add the checks that this has worked."""
    d = matrix.shape[0]
    inverse = _diagonal(session, d, 1, _INVERSE_SCALE)
    for stretch in _stretches():
        (inverse,) = yield from mask(session, inverse)
        product = (yield from matmul(session, matrix, inverse)).doubled(-16) * stretch**2
        change = (_diagonal(session, d, stretch / 128, 7) - product).within(4)
        change = yield from truncate(session, change, _MATRIX_SCALE)
        inverse = (yield from matmul(session, inverse, change)).within(_MAX_INVERSE)
        inverse = yield from truncate(session, inverse, _INVERSE_SCALE)
    (final,) = yield from mask(session, inverse)
    residual = _diagonal(session, d, 1, 0) - (yield from matmul(session, matrix, final))
    checks += *inside(final, _MAX_INVERSE), *inside(residual, _TOLERANCE)
    return final


def _stretches() -> Iterator[int]:
    """Yield each iteration's s, in 256ths, for X ← sX(2 - sHX).

    Plain Newton-Schulz, with s = 1, doubles the small eigenvalues of HX. An s near 2 nearly
    quadruples them (Pan and Schreiber), and 1.9 keeps the large ones clear of zero.
    """
    least = 1 / _MAX_INVERSE
    while 1 - least > _TOLERANCE / 64:
        stretch = int(256 * min(2 / (1 + least), 1.9))
        yield stretch
        least = min(t * (2 - t) for t in (least * stretch / 256, stretch / 256))


def _dominance_below(session: Session, inverse: Masked, floors: Shared) -> Program[Shared]:
    """Return a value that is negative unless a direction below the floors dominates the inverse.

    With z the eigenvalues of inverse · diag(floors), Σz² > Σz needs a z above 1.
    """
    floors = yield from truncate(session, floors, _MATRIX_SCALE)
    rows = floors.rearranged(lambda words: words.expand(*inverse.shape, 2))
    z = yield from truncate(session, (yield from multiply(session, inverse, rows)), 20)
    squares = (yield from multiply(session, z, _transposed(z))).sum()
    return squares - _diagonal_of(z).sum() - 1 / 32  # which covers the rounding


def _solve(
    session: Session, matrix: Shared, inverse: Masked, vector: Shared, checks: list[Shared]
) -> Program[Shared]:
    """Apply the rough inverse, refine twice with exact residuals, and add checks of the range."""
    (matrix,) = yield from mask(session, (yield from truncate(session, matrix, 64)))
    solution = yield from matmul(session, inverse, (yield from truncate(session, vector, 18)))
    checks += inside(solution, 16 * MAX_STEP)
    for solution_scale, residual_scale, largest in ((28, 44, 2.0**32), (48, 72, 2.0**13)):
        solution = yield from truncate(session, solution.within(32 * MAX_STEP), solution_scale)
        # The product may wrap, since only the small difference counts.
        residual = vector - (yield from matmul(session, matrix, solution))
        residual = yield from truncate(session, residual.within(largest), residual_scale)
        correction = (yield from matmul(session, inverse, residual)).within(64 * largest)
        solution += yield from truncate(session, correction, 64)
    checks += inside(solution, MAX_STEP)
    return solution.within(MAX_STEP)


def _diagonal(session: Session, d: int, value: float, scale: int) -> Shared:
    eye = pad(torch.eye(d, dtype=torch.int64, device="cpu").unsqueeze(-1), (0, 1))
    terms = ((round(math.ldexp(value, scale)), eye),) if session.leads else ()
    return Shared(terms, (d, d), scale, value, session.leads)


def _diagonal_of(matrix: Shared) -> Shared:
    return matrix.rearranged(lambda words: words.diagonal().T)


def _transposed(matrix: Shared) -> Shared:
    return matrix.rearranged(lambda words: words.transpose(0, 1))

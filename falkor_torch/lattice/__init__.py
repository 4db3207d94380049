"""Polynomials modulo X^n + 1 in a residue number system, with their samplers.

An LWE mask over one prime, for signed `values` and a secret of small coefficients:

    ring = Ring(4096, (PRIME,))
    public = ring.uniform(public_seed, ring.blocks(len(values)))
    masked = ring.multiply(public, ring.transform_(ring.lift(secret)))
    ring.add_error_(masked, fresh_seed, 4.5)
    ring.add_scaled_(masked, values, delta)

`ring.add_` and `ring.subtract_` add up masked vectors and take the mask of the summed secret off,
and `ring.centre` gives what is left as signed integers.
"""

from falkor_torch.lattice.primes import PRIME, primes_below
from falkor_torch.lattice.ring import Ring
from falkor_torch.lattice.samplers import gaussian, gaussian_bound, ternary
from falkor_torch.ops.seeds import SEED_BYTES

__all__ = ["PRIME", "SEED_BYTES", "Ring", "gaussian", "gaussian_bound", "primes_below", "ternary"]

"""Oracles on integers of any size."""

import flint


def flint_product(ring, a, b):
    full = [int(c) for c in (flint.fmpz_poly(a) * flint.fmpz_poly(b)).coeffs()]
    full += [0] * (2 * ring.degree - len(full))
    return [low - high for low, high in zip(full, full[ring.degree :], strict=False)]


def centred_integers(ring, batch):
    """Put residues together by the Chinese remainder theorem."""
    q = ring.modulus
    units = [q // p * pow(q // p, -1, p) for p in ring.primes]
    rows = batch.transpose(1, 2).reshape(-1, len(units)).tolist()
    return [(sum(map(int.__mul__, row, units)) + q // 2) % q - q // 2 for row in rows]

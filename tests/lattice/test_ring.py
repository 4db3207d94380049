"""The ring against FLINT's polynomials and Python's integers."""

import random
from itertools import islice

import flint
import pytest
import torch

from falkor_torch.errors import ArgumentError
from falkor_torch.lattice import PRIME, Ring, primes_below
from tests.lattice.integers import flint_product

WIDE = tuple(islice(primes_below(62), 8))
RINGS = [
    Ring(8, (PRIME,)),
    Ring(16, WIDE),
    Ring(256, (*islice(primes_below(55), 2), PRIME)),
    Ring(512, (PRIME, next(primes_below(37)))),
    Ring(4096, (PRIME,)),
]
each_ring = pytest.mark.parametrize("ring", RINGS, ids=lambda r: f"{r.degree}x{len(r.primes)}")


def batch_of(ring, numbers):
    rows = torch.tensor([[x % prime for x in numbers] for prime in ring.primes])
    return rows.view(len(ring.primes), -1, ring.degree).transpose(0, 1).contiguous()


def numbers(ring, seed, blocks=2, edges=()):
    rng, q = random.Random(seed), ring.modulus
    edges = [0, 1, q - 1, q // 2, q // 2 + 1, *edges]
    return [
        rng.choice(edges) % q if rng.random() < 0.3 else rng.randrange(q)
        for _ in range(blocks * ring.degree)
    ]


def test_primes_are_flints():
    for bits in (37, 44, 55, 62):
        candidates = range(2**bits - 2**32 + 1, 1, -(2**32))
        expected = (n for n in candidates if flint.fmpz(n).is_prime())
        assert list(islice(primes_below(bits), 8)) == list(islice(expected, 8))
    assert WIDE[0] == PRIME


@each_ring
def test_sums_of_products_match_flint(ring):
    n = ring.degree
    a, b, c, d = numbers(ring, 1), numbers(ring, 2, 1), numbers(ring, 3), [-1] * (2 * n)
    factors = [ring.transform_(batch_of(ring, x)) for x in (a, b, c, d)]
    first = flint_product(ring, a[:n], b) + flint_product(ring, a[n:], b)
    second = flint_product(ring, c[:n], d[:n]) + flint_product(ring, c[n:], d[n:])
    both = [x + y for x, y in zip(first, second, strict=True)]
    assert torch.equal(ring.multiply(*factors), batch_of(ring, both))
    assert torch.equal(ring.multiply(*factors[:2], out=factors[0]), batch_of(ring, first))


@each_ring
def test_sums_and_differences(ring):
    a, b = numbers(ring, 4), numbers(ring, 5)
    total = ring.add_(batch_of(ring, a), batch_of(ring, b))
    assert torch.equal(total, batch_of(ring, [x + y for x, y in zip(a, b, strict=True)]))
    assert torch.equal(ring.subtract_(total, batch_of(ring, b)), batch_of(ring, a))


@each_ring
@pytest.mark.parametrize("factor", [0, 1, -1, 2**200 + 12345])
def test_scaled_integers(ring, factor):
    a, rng = numbers(ring, 6), random.Random(7)
    words = [-(2**63), 2**63 - 1, -1, 0] + [rng.randrange(-(2**63), 2**63) for _ in a[7:]]
    total = ring.add_scaled_(batch_of(ring, a), torch.tensor(words), factor)
    expected = [x + factor * w for x, w in zip(a, [*words, 0, 0, 0], strict=True)]
    assert torch.equal(total, batch_of(ring, expected))


@each_ring
@pytest.mark.parametrize("bits", [1, 24, 32, 47, 64])
def test_rounding_to_a_power_of_two_is_exact(ring, bits):
    q, t = ring.modulus, 2**bits
    a = numbers(ring, 8, edges=[k * q // (2 * t) + d for k in (1, 2, 2 * t - 1) for d in (0, 1)])
    for nearest in (False, True):
        rounded = ring.to_bits(batch_of(ring, a), bits, nearest=nearest).tolist()
        assert [x % 2**64 for x in rounded] == [(x * t + q // 2 * nearest) // q % t for x in a]


@each_ring
def test_rounding_to_the_last_prime_is_exact(ring):
    q, t = ring.modulus, ring.primes[-1]
    a = numbers(ring, 9, edges=[k * q // (2 * t) + d for k in (1, 2, 2 * t - 1) for d in (0, 1)])
    assert ring.to_last_prime(batch_of(ring, a)).tolist() == [(x * t + q // 2) // q % t for x in a]


@each_ring
@pytest.mark.parametrize("bits", [1, 30, 63])
def test_fractions(ring, bits):
    rng = random.Random(10)
    words = [rng.randrange(-(2**63), 2**63) for _ in range(ring.degree)]
    total = ring.add_fraction_(ring.zeros(1), torch.tensor(words), bits)
    assert torch.equal(total, batch_of(ring, [ring.modulus * w >> bits for w in words]))


def test_centring_undoes_lifting():
    ring = RINGS[0]
    values = torch.tensor([0, 1, -1, PRIME // 2, -(PRIME // 2), 5, -7, 8, 9])
    assert torch.equal(ring.centre(ring.lift(values)).flatten()[:9], values)


@pytest.mark.parametrize("residue", [PRIME, -1, -(2**63), 2**63 - 1])
def test_an_unreduced_summand_is_refused(residue):
    ring = RINGS[0]
    part = ring.zeros(3)
    part[1, 0, 5] = residue
    with pytest.raises(ArgumentError, match="not below its prime"):
        ring.add_(ring.zeros(3), part)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: Ring(12, (PRIME,)), "power of two"),
        (lambda r: Ring(8, ()), "number of primes"),
        (lambda r: Ring(8, (PRIME, PRIME)), "distinct"),
        (lambda r: Ring(8, (2**32 + 1,)), "primes_below"),
        (lambda r: r.uniform(bytes(16), 1), "32 bytes"),
        (lambda r: r.uniform(bytes(32), 1, first=-1), "first"),
        (lambda r: r.transform_(torch.zeros(9, dtype=torch.int64)), "does not divide"),
        (lambda r: r.transform_(torch.zeros(8)), "int64"),
        (lambda r: r.multiply(r.zeros(2), r.zeros(3)), "1 or 3"),
        (lambda r: r.multiply(r.zeros(2)), "pairs"),
        (lambda r: r.add_(r.zeros(2), r.zeros(1)), "16 words"),
        (lambda r: r.add_scaled_(r.zeros(1), torch.arange(9)), "8 words"),
        (lambda r: r.to_bits(r.zeros(1), 65), "bits"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(RINGS[0])

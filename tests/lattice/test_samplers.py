"""The samplers against OpenSSL's stream and the distributions that they claim."""

import decimal

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from falkor_torch.errors import ArgumentError
from falkor_torch.lattice import PRIME, Ring, gaussian, gaussian_bound, primes_below, samplers

SEED = bytes(range(32))


def stream(number, count):
    encryptor = Cipher(algorithms.AES(SEED), modes.CTR((number << 64).to_bytes(16))).encryptor()
    return np.frombuffer(encryptor.update(bytes(8 * count)), np.uint64).tolist()


def test_uniform_rows_are_openssls_words_with_those_past_the_prime_replaced():
    ring = Ring(1024, (PRIME, next(primes_below(37))))
    batch, replaced = ring.uniform(SEED, 2, first=5), 0
    for block in range(2):
        for index, prime in enumerate(ring.primes):
            words = [w % 2 ** prime.bit_length() for w in stream((5 + block) * 8 + index, 4096)]
            spares = (w for w in words[1024:] if w < prime)
            expected = [w if w < prime else next(spares) for w in words[:1024]]
            assert batch[block, index].tolist() == expected
            replaced += sum(w >= prime for w in words[:1024])
    assert replaced > 200


def test_words_are_openssls():
    assert samplers.words(SEED, 101).numpy().view(np.uint64).tolist() == stream(0, 101)


@pytest.mark.parametrize("deviation", [3.2, 4.5])
def test_the_gaussian_has_its_shape(deviation):
    draws = gaussian(SEED, 2_000_003, deviation)
    assert draws.abs().max() <= gaussian_bound(deviation)
    assert draws.double().std() == pytest.approx(deviation, rel=2e-3)
    edge, support = int(4 * deviation), np.arange(-60, 61)
    mass = np.bincount(support.clip(-edge, edge) + edge, np.exp(-((support / deviation) ** 2) / 2))
    found = torch.bincount(draws.clamp(-edge, edge) + edge).numpy()
    assert stats.chisquare(found, mass / mass.sum() * len(draws)).pvalue > 1e-3
    assert len(draws[:1_998_848].view(-1, 4096).unique(dim=0)) == 488  # no tile repeats another


def test_the_gaussian_ignores_the_callers_decimal_context():
    expected = gaussian(SEED, 100_000, 3.2)
    samplers._gaussian_thresholds.cache_clear()
    with decimal.localcontext(prec=2):
        assert torch.equal(gaussian(SEED, 100_000, 3.2), expected)


def test_ternary_is_even():
    assert stats.chisquare(torch.bincount(samplers.ternary(SEED, 300_001) + 1)).pvalue > 1e-3


@pytest.mark.parametrize("deviation", [0, 0.5, 1e9, float("nan")])
def test_a_useless_deviation_is_refused(deviation):
    with pytest.raises(ArgumentError, match="deviation"):
        gaussian(SEED, 8, deviation)

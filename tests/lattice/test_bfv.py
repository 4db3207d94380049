"""BFV's noise, measured with Python's integers, and the choice of rings."""

import os

import pytest
import torch

from falkor_torch.errors import ArgumentError
from falkor_torch.lattice import PRIME
from falkor_torch.lattice.bfv import Bfv, PublicKey
from falkor_torch.lattice.parameters import secure_ring
from tests.lattice.integers import centred_integers


def key_pair(bfv):
    secret, a = bfv.ring.ternary(os.urandom(32)), bfv.ring.uniform(os.urandom(32), 1)
    return secret, PublicKey(a, bfv.ring.transform_(bfv.key_body(a, secret, os.urandom(32))))


def phase(ring, secret, ciphertext):
    body, masks = ciphertext.clone().chunk(2)
    return ring.subtract_(body, ring.multiply(ring.transform_(masks), secret))


def test_a_fresh_ciphertext_has_the_predicted_noise():
    bfv = Bfv.choose(2, 1, 1)
    secret, key = key_pair(bfv)
    ciphertext = bfv.encrypt(key, torch.zeros(5, dtype=torch.int64))
    noise = torch.tensor(centred_integers(bfv.ring, phase(bfv.ring, secret, ciphertext))).double()
    assert noise.std() == pytest.approx(3.2 * (4 * bfv.ring.degree / 3) ** 0.5, rel=0.1)


@pytest.mark.parametrize(("parties", "sums"), [(2, 1), (10**6, 10**6)])
def test_a_share_is_smudged_in_every_bit(parties, sums):
    bfv = Bfv.choose(parties, 2**18, sums)
    ring, (target_secret, target) = bfv.ring, key_pair(bfv)
    share = bfv.switch_share(ring.ternary(os.urandom(32)), ring.zeros(1), target)
    noise = centred_integers(ring, phase(ring, target_secret, share))
    assert 0.99 < max(map(abs, noise)) / 2**bfv.smudging_bits < 1.0001
    for bit in range(bfv.smudging_bits + 1):
        assert 0.45 < sum(x >> bit & 1 for x in noise) / len(noise) < 0.55
    assert bfv.smudging_bits >= 96
    assert 2 * parties * (max(map(abs, noise)) + 2**64) < ring.modulus // PRIME


@pytest.mark.parametrize("bits", [50, 104, 105, 106, 123, 212, 213, 214, 247, 428])
def test_a_ring_is_large_enough_and_within_the_guidelines(bits):
    ring = secure_ring(lambda _: 2**bits)
    assert 2**bits < ring.modulus < 2 ** {4096: 106, 8192: 214, 16384: 430}[ring.degree]


def test_a_modulus_past_the_table_is_refused():
    with pytest.raises(ArgumentError, match="only 430 are secure"):
        secure_ring(lambda _: 2**380, (PRIME,))

"""Every back end and number of threads gives the same words, since parties must agree on them."""

import hashlib
from itertools import islice

import pytest
import torch

from falkor_torch.lattice import Ring, primes_below, samplers
from falkor_torch.ops import lattice as native
from tests.tools import python


def digest():
    seed, ring = bytes(32), Ring(2048, (*islice(primes_below(62), 2), next(primes_below(40))))
    a = ring.uniform(seed, 33)
    batch = ring.add_error_(ring.multiply(a, ring.ternary(seed), a, a), seed, 3.2)
    ring.add_fraction_(ring.subtract_(batch, a), samplers.words(seed, 60_000), 30)
    parts = [ring.to_bits(batch, 40), ring.to_last_prime(batch), ring.transform_(batch)]
    return hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()


def test_the_portable_kernels_on_three_threads_agree_with_these():
    code = f"import torch, {__name__} as t; torch.set_num_threads(3); print(t.digest())"
    assert python("-c", code, FALKOR_AES_BACKEND="portable").stdout.strip() == digest()


@pytest.mark.parametrize("width", range(1, 9))
@pytest.mark.parametrize("count", [1, 9, 70_001])
def test_packing_keeps_the_low_bytes_and_stays_in_its_buffer(width, count):
    words = samplers.words(bytes(32), count)
    buffer = torch.full((width * count + 9,), 7, dtype=torch.uint8)
    packed = buffer[1:-8]
    native.pack(words, width, packed)
    assert torch.equal(packed.view(-1, width), words.view(torch.uint8).view(-1, 8)[:, :width])
    assert buffer[0] == 7
    assert buffer[-8:].eq(7).all()
    total = -words
    native.add_packed(total, packed, width)
    assert not (total << (64 - 8 * width)).any()

"""The generator's kernels and the ciphers, on every back end and on the CUDA shim."""

import math

import numpy as np
import pytest
import torch

import falkor_torch as ft
from tests import oracle
from tests.inputs import carrying_streams, raw_bytes

KEY, CALL = bytes(range(32)), 5
FORMATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64]
FORMATS += [torch.uint64, torch.int32, torch.int16, torch.int8]
F64, F32, F16, BF16, I64, _, I32, I16, I8 = FORMATS


def check_draw(driver, expected, name="", scalars=(0, 0), size=0, parameters=((), ())):
    """`expected` draws with the real library, whose results tests/generators checks."""
    generator = ft.secure_generator(KEY)
    generator.set_offset(CALL)
    values = expected(generator)
    request = KEY + CALL.to_bytes(8, "little"), name, np.array(scalars, np.float64), size
    arrays = [torch.as_tensor(each).double().numpy() for each in parameters]
    out = bytes(values.nbytes), FORMATS.index(values.dtype), len(values)
    (found,) = driver.call("draw", *request, *arrays, *out, returns=[np.uint8])
    assert found.tobytes() == raw_bytes(values), (name, values.dtype)


def test_integers_are_the_same_everywhere(kernels):
    cases = [(I64, 2**62, 9001), (I64, 3 * 2**61, 77), (I64, 10**9, 78), (I32, 1000, 9003)]
    cases += [(I16, 256, 7), (I8, 100, 1), (F32, 2**20, 33), (F16, 99, 34), (F64, 7, 35)]
    for dtype, size, n in cases:
        out = torch.empty(n, dtype=dtype)
        check_draw(kernels, lambda g: out.random_(-3, size - 3, generator=g), "", (-3, 0), size)  # noqa: B023


@pytest.mark.parametrize(("dtype", "n"), [(F32, 4097), (F64, 1024), (F16, 3), (BF16, 50)], ids=str)
def test_floats_are_the_same_everywhere(kernels, dtype, n):
    out = torch.empty(n, dtype=dtype)
    check_draw(kernels, lambda g: out.normal_(1, 2, generator=g), "normal", (1, 2))
    check_draw(kernels, lambda g: out.log_normal_(1, 2, generator=g), "log_normal", (1, 2))
    check_draw(kernels, lambda g: out.cauchy_(1, 2, generator=g), "cauchy", (1, 2))
    check_draw(kernels, lambda g: out.exponential_(4, generator=g), "exponential", (0.25, 0))
    check_draw(kernels, lambda g: out.bernoulli_(0.25, generator=g), "bernoulli", (0.25, 0))
    check_draw(kernels, lambda g: out.uniform_(-2, 0, generator=g), "uniform", (-2, 2))
    rate = -math.log1p(-0.01)
    check_draw(kernels, lambda g: out.geometric_(0.01, generator=g), "geometric", (rate, math.inf))


def test_rejection_samplers_are_the_same_everywhere(kernels):
    sizes = torch.logspace(-3, 18, 700, dtype=F64)
    chances = torch.linspace(0, 1, 700, dtype=F64)
    tiny = (torch.finfo(F64).tiny, 0)
    check_draw(kernels, lambda g: torch.poisson(sizes, g), "poisson", parameters=(sizes, ()))
    check_draw(kernels, lambda g: torch._standard_gamma(sizes, g), "gamma", tiny, 0, (sizes, ()))
    check_draw(
        kernels,
        lambda g: chances.bernoulli(generator=g),
        "bernoulli_each",
        parameters=(chances, ()),
    )
    pairs = (sizes.round(), chances[torch.randperm(700)])
    check_draw(kernels, lambda g: torch.binomial(*pairs, g), "binomial", parameters=pairs)


def test_the_ends_of_the_bits(kernels):
    lowest, highest = 0, 1  # the last bit says from which end the others count
    bits = np.array([[lowest, 0], [highest, 0], [2**64 - 1, 2**64 - 1]], np.uint64)
    (values,) = kernels.call("edges", bits, returns=[np.float32])
    far, near, middle = values.reshape(3, 3)
    assert far[0] > 9  # deviations
    assert 0 < near[2] < 1e-18
    assert middle[2] == pytest.approx(math.log(2))
    assert np.isfinite(values).all()


def test_elementary_functions(kernels, rng):
    x = np.concatenate([rng.uniform(-1, 1, 3000), rng.uniform(-760, 760, 3000), [65519.9, 65520]])
    x = np.concatenate([x, np.exp(rng.uniform(-80, 80, 3000)), np.arange(1, 5000) * 2.0**-26])
    (values,) = kernels.call("elementary", x, returns=[np.float64])
    exp, log, log1p, single_exp, half, brain = values.reshape(-1, 6).T
    narrow = torch.tensor(x).float()
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(exp, np.exp(x), 1e-15, 1e-320)
    np.testing.assert_allclose(log, np.log(abs(x)), 1e-15)
    np.testing.assert_allclose(log1p, np.log1p(abs(x)), 2e-15)
    np.testing.assert_allclose(single_exp, narrow.double().exp().float(), 4e-7, 3e-45)
    np.testing.assert_array_equal(half, narrow.half().double())
    np.testing.assert_array_equal(brain, narrow.bfloat16().double())


@pytest.mark.parametrize("key_bytes", [16, 24, 32])
def test_aes_ctr(kernels, rng, key_bytes):
    ivs = carrying_streams(rng, [600])[1]
    for iv, size, skipped in zip(
        ivs[[0, 4, 7, 15]], [1, 20_003, 16_000, 270_001], [0, 3, 0, 0], strict=True
    ):
        key, data = rng.bytes(key_bytes), rng.bytes(size)
        (found,) = kernels.call(
            "aes_ctr", key, iv, bytes(skipped) + data, skipped, returns=[np.uint8]
        )
        assert found[skipped:].tobytes() == oracle.xor(data, oracle.keystream(key, bytes(iv), size))


@pytest.mark.parametrize(("mode", "forward", "back"), [("ecb", 0, 1), ("ctr", 2, 2)])
def test_legacy_cipher(kernels, rng, mode, forward, back):
    for size in (1, 128, 5003):
        key, data = rng.bytes(16), rng.bytes(size)
        expected = oracle.legacy_encrypt(key, mode, data)
        (found,) = kernels.call(
            "legacy_cipher", key, data, len(expected), forward, returns=[np.uint8]
        )
        assert found.tobytes() == expected
        (found,) = kernels.call("legacy_cipher", key, expected, size, back, returns=[np.uint8])
        assert found.tobytes() == data

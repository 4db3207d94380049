"""Which keystream a call reads, and what becomes of it."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from tests import oracle
from tests.inputs import RANDOM_OPS, raw_bytes

KEY = bytes(range(100, 132))


def stream(call, size, key=KEY):
    return oracle.keystream(key, (call << 64).to_bytes(16), size)


def all_bits(generator, n=4):
    return raw_bytes(torch.empty(n, dtype=torch.int64).random_(-(2**63), None, generator=generator))


def test_call_c_reads_openssls_stream_from_c_times_2_to_the_64(threads):
    generator = ft.secure_generator(KEY)
    for call, n in enumerate([100_001, 1, 0, 5]):
        assert all_bits(generator, n) == stream(call, 8 * n)


def test_every_form_of_key():
    as_floats = torch.frombuffer(bytearray(KEY), dtype=torch.float32).view(2, 4)
    for key in (bytearray(KEY), memoryview(KEY), as_floats, as_floats.t().contiguous().t()):
        assert all_bits(ft.secure_generator(key)) == stream(0, 32)
    hashed = hashlib.sha256(KEY[:16]).digest()
    assert all_bits(ft.secure_generator(KEY[:16])) == stream(0, 32, hashed)


@pytest.mark.parametrize("key", [b"", b"my secret", bytes(24), "s" * 32, 12345, torch.zeros(3)])
def test_bad_keys_are_refused_unseen(key):
    with pytest.raises(ft.ArgumentError, match="key") as caught:
        ft.secure_generator(key)
    assert not any(shown in str(caught.value) for shown in ("my secret", "sss", "12345"))


@given(
    st.integers(-(2**63), 2**63 - 2),
    st.integers(2, 2**17) | st.integers(2, 2**33) | st.integers(2, 2**64),
)
def test_bounded_integers_are_the_digits_of_a_128_bit_fraction(low, size):
    size = min(size, 2**63 - 1 - low)
    found = torch.randint(low, low + size, (8,), generator=ft.secure_generator(KEY)).tolist()
    data = stream(0, 128)
    if size & (size - 1) == 0:
        words = np.frombuffer(data, np.uint32 if size <= 2**32 else np.uint64)
        expected = [word % size for word in words.tolist()]
    else:
        digits = max(count for count in (1, 2, 4) if size**count <= 2**64)
        fractions = [int.from_bytes(data[at : at + 16], "little") for at in range(0, 128, 16)]
        expected = [(x * size**i >> 128) % size for x in fractions for i in range(1, digits + 1)]
    assert found == [low + value for value in expected[:8]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_normals_are_box_mullers_to_rounding(dtype):
    rows = np.frombuffer(stream(0, 128 * 500), np.uint32).reshape(-1, 4, 8).astype(np.int64)
    low, high = rows[:, ::2], rows[:, 1::2]
    fractions = (high >> 1) * 2.0**-31 + (low >> 2 | 1) * 2.0**-61
    distance, angle = fractions[:, 0] / 2, fractions[:, 1] * np.pi / 4
    radius = np.sqrt(-2 * np.where(low[:, 0] & 1, np.log1p(-distance), np.log(distance)))
    x, y = np.where(low[:, 1] & 1, [np.sin(angle), np.cos(angle)], [np.cos(angle), np.sin(angle)])
    pairs = [radius * np.where(low[:, 1] & 2, -x, x), radius * np.where(low[:, 1] & 4, -y, y)]
    found = torch.randn(8000, dtype=dtype, generator=ft.secure_generator(KEY))
    np.testing.assert_allclose(found, np.stack(pairs, 1).ravel(), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", RANDOM_OPS)
def test_every_op_takes_one_call_and_leaves_torchs_generator_alone(name):
    generator, default = ft.secure_generator(KEY), torch.get_rng_state()
    outputs = [torch.zeros(50, 60), torch.zeros(0, 60), torch.zeros(50, 60, device="meta")]
    for calls, out in enumerate(outputs, 1):
        assert RANDOM_OPS[name](out, generator).device == out.device
        assert generator.get_offset() == calls
    assert torch.equal(torch.get_rng_state(), default)


@pytest.mark.parametrize("name", RANDOM_OPS)
def test_threads_and_strides_change_no_value(name):
    def draw(out, threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return RANDOM_OPS[name](out, ft.secure_generator(KEY))
        finally:
            torch.set_num_threads(before)

    expected, gaps = draw(torch.zeros(301, 401), 1), torch.zeros(602, 401)
    for out in (torch.zeros(301, 401), torch.zeros(401, 301).t(), gaps[::2]):
        assert torch.equal(draw(out, 3), expected)
    assert not gaps[1::2].any()


def test_threads_that_share_a_generator_get_different_calls():
    generator = ft.secure_generator(KEY)
    with ThreadPoolExecutor(8) as pool:
        drawn = list(pool.map(all_bits, [generator] * 2000))
    assert sorted(drawn) == sorted(stream(call, 32) for call in range(2000))


def test_more_than_four_gigabytes():
    n = 2**29 + 1001
    tail = torch.empty(n, dtype=torch.int64).random_(
        -(2**63), None, generator=ft.secure_generator(KEY)
    )
    assert raw_bytes(tail[-2000:]) == oracle.keystream(KEY, bytes(16), 16_000, 8 * (n - 2000))
    ft.aes_ctr(tail, KEY, bytes(16), out=tail)
    assert not tail[-2000:].any()

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import falkor_torch as ft
from tests import oracle
from tests.inputs import every_dtype, every_memory_format, raw_bytes

KEY, IV = bytes(range(32)), bytes(range(16))

# NIST SP 800-38A, F.5.
NIST_COUNTER = "f0f1f2f3f4f5f6f7f8f9fafbfcfdfeff"
NIST_PLAIN = """6bc1bee22e409f96e93d7e117393172a ae2d8a571e03ac9c9eb76fac45af8e51
                30c81c46a35ce411e5fbc1191a0a52ef f69f2445df4f9b17ad2b417be66c3710"""
NIST_ANSWERS = {
    "2b7e151628aed2a6abf7158809cf4f3c": """
        874d6191b620e3261bef6864990db6ce 9806f66b7970fdff8617187bb9fffdff
        5ae4df3edbd5d35e5b4f09020db03eab 1e031dda2fbe03d1792170a0f3009cee""",
    "8e73b0f7da0e6452c810f32b809079e562f8ead2522c6b7b": """
        1abc932417521ca24f2b0459fe7e6e0b 090339ec0aa6faefd5ccc2c6f4ce8e94
        1e36b26bd1ebc670d1bd1d665620abf7 4f78a7f6d29809585a97daec58c6b050""",
    "603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4": """
        601ec313775789a5b7a7f504bbf3d228 f443e3ca4d62b59aca84e990cacaf5c5
        2b0930daa23de94ce87017ba2d84988d dfc9c58db67aada613c2dd08457941a6""",
}


def tensor_of(data):
    return torch.tensor(np.frombuffer(data, np.uint8))


def encrypted(tensor):
    data = raw_bytes(tensor.detach().resolve_conj().resolve_neg())
    return oracle.xor(data, oracle.keystream(KEY, IV, len(data)))


@pytest.mark.parametrize("key", NIST_ANSWERS)
def test_nist_answers(key):
    plain, key_bytes, iv = map(bytes.fromhex, (NIST_PLAIN, key, NIST_COUNTER))
    for form in (bytes, tensor_of):
        found = ft.aes_ctr(tensor_of(plain), form(key_bytes), form(iv))
        assert raw_bytes(found) == bytes.fromhex(NIST_ANSWERS[key])


@given(
    st.sampled_from([16, 24, 32]),
    st.integers(0, 600_000),
    st.integers(0, 2**128 - 1),
    st.integers(0),
)
def test_it_equals_openssl(key_bytes, size, distance_to_wrap, seed):
    rng, iv = np.random.default_rng(seed), (2**128 - 1 - distance_to_wrap).to_bytes(16)
    key, data = rng.bytes(key_bytes), rng.bytes(size)
    found = ft.aes_ctr(tensor_of(data), key, iv)
    assert found.numpy().tobytes() == oracle.xor(data, oracle.keystream(key, iv, size))


def test_any_dtype_and_strides_there_and_back():
    for name, tensor in {**every_dtype(), **every_memory_format()}.items():
        found = ft.aes_ctr(tensor, KEY, IV)
        dtype = torch.uint8 if tensor.dtype == torch.bool else tensor.dtype
        assert (found.dtype, found.shape) == (dtype, tensor.shape)
        if tensor.numel():
            assert raw_bytes(found) == encrypted(tensor), name
        torch.testing.assert_close(
            ft.aes_ctr(found.clone(), KEY, IV), tensor.to(dtype), rtol=0, atol=0
        )


def test_out_may_be_the_data_or_overlap_it_or_have_gaps(threads):
    whole = torch.randint(256, (2_000_000,), dtype=torch.uint8)
    flags = torch.zeros(5, 4, dtype=torch.bool)
    for data, out in [
        (whole, whole),
        (whole[:-3], whole[3:]),
        (whole[:1000], whole[:2000:2]),
        (whole[:400].view(20, 20), whole[:400].view(20, 20).t()),
        (whole[:64], torch.empty(2, 2, dtype=torch.complex128).t()),
        (flags.t(), flags.t()),
    ]:
        expected = encrypted(data)
        assert ft.aes_ctr(data, KEY, IV, out=out) is out
        assert raw_bytes(out.view(torch.uint8) if out.dtype == torch.bool else out) == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"key": bytes(20)}, "16, 24 or 32 bytes, not 20"),
        ({"key": "k" * 32}, "bytes or a tensor, not str"),
        ({"key": torch.empty(32, dtype=torch.uint8, device="meta")}, "meta"),
        ({"iv": bytes(12)}, "iv must have 16 bytes, not 12"),
        ({"iv": None}, "iv must be bytes or a tensor"),
        ({"data": b"plain text"}, "data must be of type Tensor"),
        ({"data": torch.ones(4).to_sparse()}, "data is sparse"),
        ({"out": torch.empty(5)}, "the 16 bytes that data has, not 20"),
        ({"out": torch.empty(4, device="meta")}, "meta"),
    ],
)
def test_bad_arguments_name_the_cause(changes, cause):
    with pytest.raises(ft.ArgumentError, match=cause):
        ft.aes_ctr(**{"data": torch.zeros(4), "key": KEY, "iv": IV, **changes})


def test_autograd_notices_encryption_in_place():
    data = torch.ones(4)
    product = (data * torch.ones(4, requires_grad=True)).sum()
    ft.aes_ctr(data, KEY, IV, out=data)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_opcheck():
    arguments = tensor_of(bytes(40)), tensor_of(KEY), tensor_of(IV), tensor_of(bytes(40))
    assert set(torch.library.opcheck(torch.ops.falkor.aes_ctr, arguments).values()) == {"SUCCESS"}

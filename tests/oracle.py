"""The right answers, from OpenSSL and exact arithmetic. Nothing here calls falkor_torch."""

import hashlib
from fractions import Fraction

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes


def keystream(key, iv, size, first_byte=0):
    block, skipped = divmod(first_byte, 16)
    counter = ((int.from_bytes(iv) + block) % 2**128).to_bytes(16)
    cipher = Cipher(algorithms.AES(key), modes.CTR(counter))
    return cipher.encryptor().update(bytes(skipped + size))[skipped:]


def mask_sum(keys, ivs, n, offset=0):
    total = np.zeros(n, np.int64)
    for key, iv in zip(keys, ivs, strict=True):
        total += np.frombuffer(keystream(bytes(key), bytes(iv), 8 * n, 8 * offset), np.int64)
    return total


def derive_keys(secrets, salts):
    pairs = zip(secrets, salts, strict=True)
    output = b"".join(hashlib.pbkdf2_hmac("sha256", bytes(a), bytes(b), 1, 48) for a, b in pairs)
    rows = np.frombuffer(output, np.uint8).reshape(-1, 48)
    return rows[:, :32], rows[:, 32:]


def signed(value):
    return (value + 2**63) % 2**64 - 2**63


def checksums(words, position=0):
    words = [int(word) for word in words]
    return [signed(sum(words)), signed(sum(i * word for i, word in enumerate(words, position + 1)))]


def numbers(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten().tolist()


def encode(tensors, weight, fraction_bits=24):
    words = [
        round(weight * x * 2.0**fraction_bits) if isinstance(x, float) else weight * x
        for tensor in tensors
        for x in numbers(tensor)
    ]
    return with_trailer(words, weight)


def with_trailer(payload, weight):
    words = [*payload, weight, 1]
    return np.array(words + checksums(words), np.int64)


def encode_in_pairs(tensors, weight, fraction_bits, seed):
    def lane(x, index):
        coin = (seed + index) % 2**32
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            coin = (coin ^ coin >> shift) * factor % 2**32
        return (round(weight * x * 2.0 ** (fraction_bits + 32)) + coin) // 2**32

    words = []
    for tensor in tensors:
        if tensor.is_floating_point():
            lanes = [lane(x, i) for i, x in enumerate([*numbers(tensor), 0], 2 * len(words))]
            words += [a + b * 2**32 for a, b in zip(lanes[::2], lanes[1::2], strict=False)]
        else:
            words += [weight * x for x in numbers(tensor)]
    return with_trailer(words, weight)


def assert_is_mean(mean, updates, weights, fraction_bits=24):
    """Integers are rounded exactly. Floats are within half a step, then rounded to their dtype."""
    assert set(mean) == set(updates[0])
    for name, tensor in mean.items():
        assert (tensor.dtype, tensor.shape) == (updates[0][name].dtype, updates[0][name].shape)
        columns = zip(numbers(tensor), *(numbers(update[name]) for update in updates), strict=True)
        for found, *values in columns:
            exact = sum(Fraction(x) * w for x, w in zip(values, weights, strict=True)) / sum(
                weights
            )
            if isinstance(found, float):
                info = torch.finfo(tensor.dtype)
                size = max(*map(abs, values), info.smallest_normal)
                assert abs(found - exact) <= 2.0 ** -(fraction_bits + 1) + info.eps * size, name
            else:
                assert found == round(exact), name


def legacy_encrypt(key, mode, data):
    """torchcsprng's format: zero padding, and for CTR a little-endian counter from 0."""
    data += bytes(-len(data) % 16)
    encrypt = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update
    if mode == "ecb":
        return encrypt(data)
    return xor(data, encrypt(b"".join(i.to_bytes(16, "little") for i in range(len(data) // 16))))


def xor(a, b):
    return (np.frombuffer(a, np.uint8) ^ np.frombuffer(b, np.uint8)).tobytes()

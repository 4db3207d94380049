"""AES over the bytes of a tensor."""

from enum import IntEnum
from typing import TypeAlias

import torch
from torch import Tensor

from falkor_torch.errors import ArgumentError, check_type
from falkor_torch.ops.registry import define

KeyBytes: TypeAlias = bytes | bytearray | memoryview | Tensor


class LegacyMode(IntEnum):
    """torchcsprng's modes. Its counter is little-endian, and always starts at 0."""

    ECB_ENCRYPT = 0
    ECB_DECRYPT = 1
    CTR = 2


def _fake_in_place(*tensors: object) -> None:
    devices = {str(tensor.device) for tensor in tensors if isinstance(tensor, Tensor)}
    if "meta" in devices:  # one such tensor would otherwise leave `out` unencrypted
        raise ArgumentError("a tensor on the meta device has no bytes to encrypt")


_aes_ctr = define(
    "aes_ctr(Tensor data, Tensor key, Tensor iv, Tensor(a!) out) -> ()", _fake_in_place
)
_legacy_cipher = define(
    "legacy_cipher(Tensor data, Tensor key, int mode, Tensor(a!) out) -> ()", _fake_in_place
)


def _check_dense(name: str, tensor: Tensor) -> None:
    check_type(name, tensor, Tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError(f"{name} is sparse or nested; convert it, as with .to_dense()")


def cpu_tensor(name: str, value: KeyBytes) -> Tensor:
    """Return a key or an IV as a CPU tensor of any dtype, without showing it in an error."""
    if isinstance(value, Tensor):
        _check_dense(name, value)
        return value if value.is_meta else value.cpu()
    if not isinstance(value, bytes | bytearray | memoryview):
        raise ArgumentError(f"{name} must be bytes or a tensor, not {type(value).__name__}")
    if not (copy := bytearray(value)):
        raise ArgumentError(f"{name} is empty; take one from secrets.token_bytes")
    return torch.frombuffer(copy, dtype=torch.uint8)


def aes_ctr(data: Tensor, key: KeyBytes, iv: KeyBytes, *, out: Tensor | None = None) -> Tensor:
    """Encrypt or decrypt a tensor's bytes, in row-major order, with standard AES-CTR.

    Never use an IV twice with one key. CTR hides the data, but does not detect changes to it.

    Args:
        data: Of any dtype, on the CPU or a GPU.
        key: 16, 24 or 32 bytes.
        iv: 16 bytes: the first counter, which is big-endian and wraps.
        out: A tensor with as many bytes, on the same device. It may be `data`.

    Returns:
        `out`, or else a new tensor with the shape and dtype of `data`. For bools it is uint8,
        since copying a bool tensor turns every byte into 0 or 1.
    """
    _check_dense("data", data)
    if out is None:
        dtype = torch.uint8 if data.dtype == torch.bool else data.dtype
        out = torch.empty_like(data, dtype=dtype, memory_format=torch.contiguous_format)
    _check_dense("out", out)
    with torch.no_grad():
        _aes_ctr(data, cpu_tensor("key", key), cpu_tensor("iv", iv), out)
    return out


def legacy_cipher(data: Tensor, key: KeyBytes, mode: LegacyMode, out: Tensor) -> None:
    """Run AES-128 over whole blocks. A short `data` is padded with zeros, and a short `out` cut."""
    with torch.no_grad():
        _legacy_cipher(data, cpu_tensor("key", key), mode.value, out)

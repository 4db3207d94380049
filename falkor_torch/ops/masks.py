"""Keys from secrets, and sums of AES-CTR masks from keys."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from falkor_torch.errors import ArgumentError, check_type, checked_integer
from falkor_torch.ops.registry import Device, define

MaskSum: TypeAlias = Callable[[Tensor, Tensor, int], Tensor]  # as `mask_sum`, computed elsewhere

KEY_BYTES = 32
IV_BYTES = 16
_MAX_WORDS = 2**48
_MAX_OFFSET = 2**63 - 1


def _check_one_device(names: str, first: Tensor, second: Tensor) -> None:
    # A single meta tensor is enough to send a call to the fake kernel.
    if first.device != second.device:
        raise ArgumentError(
            f"{names} must be on one device, not on {first.device} and {second.device}"
        )


def _fake_mask_sum(
    keys: Tensor, ivs: Tensor, n: int, offset: int = 0, *, negate: bool = False
) -> Tensor:
    _check_one_device("keys and ivs", keys, ivs)
    return keys.new_empty(n, dtype=torch.int64)


def _fake_derive_keys(secrets: Tensor, salts: Tensor) -> tuple[Tensor, Tensor]:
    _check_one_device("secrets and salts", secrets, salts)
    rows = secrets.shape[0]
    return secrets.new_empty(rows, KEY_BYTES), secrets.new_empty(rows, IV_BYTES)


_mask_sum = define(
    "mask_sum(Tensor keys, Tensor ivs, SymInt n, SymInt offset=0, *, bool negate=False) -> Tensor",
    _fake_mask_sum,
)
_derive_keys = define(
    "derive_keys(Tensor secrets, Tensor salts) -> (Tensor, Tensor)", _fake_derive_keys
)


def mask_sum(keys: Tensor, ivs: Tensor, n: int, *, offset: int = 0) -> Tensor:
    """Sum words `offset` to `offset + n` of many AES-256-CTR streams, mod 2^64.

    The counter is the IV as a big-endian 128-bit integer, and wraps. Words are little-endian.

    Args:
        keys: uint8[C, 32], on the CPU or a GPU. C may be 0.
        ivs: uint8[C, 16], on the same device.
        n: How many words, 0 or more.
        offset: The first word.

    Returns:
        int64[n], on that device.
    """
    # torch's own error for a wrong type would print the value.
    check_type("keys", keys, Tensor)
    check_type("ivs", ivs, Tensor)
    if not torch.compiler.is_compiling():  # where they may be symbols
        n = checked_integer("n", n, 0, _MAX_WORDS)
        offset = checked_integer("offset", offset, 0, _MAX_OFFSET)
    words: Tensor = _mask_sum(keys, ivs, n, offset)
    return words


def negated_mask_sum(keys: Tensor, ivs: Tensor, n: int, offset: int = 0) -> Tensor:
    """Return minus `mask_sum` without a second pass over memory."""
    words: Tensor = _mask_sum(keys, ivs, n, offset, negate=True)
    return words


def no_streams(device: Device) -> tuple[Tensor, Tensor]:
    """Return keys and IVs that mask nothing."""
    no_keys = torch.empty(0, KEY_BYTES, dtype=torch.uint8, device=device)
    return no_keys, no_keys[:, :IV_BYTES]


def advanced(ivs: Tensor, blocks: int) -> Tensor:
    """Return the IVs of the same streams, from a later block on."""
    halves = ivs.cpu().contiguous().numpy().view(">u8").copy()
    halves[:, 1] += np.uint64(blocks)
    halves[:, 0] += halves[:, 1] < np.uint64(blocks)
    return torch.from_numpy(halves.view(np.uint8)).to(ivs.device)


def zero_words(n: int, device: Device) -> Tensor:
    """Return the sum of no masks: unlike `torch.zeros`, it lies on huge pages."""
    return mask_sum(*no_streams(device), n)


def derive_keys(secrets: Tensor, salts: Tensor) -> tuple[Tensor, Tensor]:
    """Run one iteration of PBKDF2-HMAC-SHA256 on each row.

    Args:
        secrets: uint8[C, 48], on the CPU or a GPU.
        salts: uint8[C, S] with S up to 51, on the same device.

    Returns:
        The keys, uint8[C, 32], and the IVs, uint8[C, 16]: bytes 0-31 and 32-47 of the output.
    """
    check_type("secrets", secrets, Tensor)
    check_type("salts", salts, Tensor)
    keys, ivs = _derive_keys(secrets, salts)
    return keys, ivs

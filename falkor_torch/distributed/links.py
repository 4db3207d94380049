"""How tensors are sealed for the links between ranks, and how a broken link is reported."""

import hmac
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from falkor_torch import wire
from falkor_torch.crypto import sealing
from falkor_torch.errors import ProtocolError


@contextmanager
def reporting_loss() -> Iterator[None]:
    """Turn torch.distributed's errors into ours."""
    try:
        yield
    except RuntimeError as error:
        raise ProtocolError(
            "a rank of the mask sum has died or cannot be reached; see its log, and restart "
            f"every rank. torch.distributed says: {error}"
        ) from error


def subkey(key: bytes, purpose: bytes, *place: int) -> bytes:
    """Derive a key for one purpose, at the place that some numbers name."""
    return hmac.digest(key, purpose + b"".join(number.to_bytes(8) for number in place), "sha256")


def room_to_seal(size: int) -> Tensor:
    """Return a buffer for `size` bytes and their seal."""
    return torch.empty(size + sealing.SEAL_BYTES, dtype=torch.uint8, device="cpu")


def seal(tensor: Tensor, key: bytes) -> Tensor:
    """Return a sealed copy, on the CPU."""
    sealed = room_to_seal(tensor.nbytes)
    sealing.seal_into(key, wire.bytes_of(tensor), b"", wire.bytes_of(sealed))
    return sealed


def unseal_into(out: Tensor, sealed: Tensor, key: bytes) -> None:
    """Fill a contiguous CPU tensor with what was sealed."""
    try:
        sealing.unseal_into(key, wire.bytes_of(sealed), b"", wire.bytes_of(out))
    except ProtocolError:
        raise ProtocolError(
            "a message between the ranks was damaged, or they have different secrets; "
            "give every rank the same one"
        ) from None

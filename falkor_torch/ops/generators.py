"""Real `torch.Generator` objects that draw from AES-256-CTR."""

import copyreg
import functools
import hashlib
import multiprocessing.context
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import torch

from falkor_torch.errors import ArgumentError, checked_integer
from falkor_torch.ops.cipher import KeyBytes, cpu_tensor
from falkor_torch.ops.registry import call_cpu_library, check_storage, define

_STATE_BYTES = 64
_STATE_MAGIC = b"FLKR"
_KIND_AT, _KEYED = 8, 1  # as GeneratorState lays them out

# The generator lives in the CPU library, and reaches a GPU through this.
define("draw(Tensor(a!) out, Tensor request, Tensor[] parameters) -> ()")


def secure_generator(key: KeyBytes | None = None) -> torch.Generator:
    """Return a cryptographically secure generator, for tensors on the CPU and on GPUs.

    Args:
        key: With none, every call takes a new key from the operating system, and the generator
            holds no secret. With 32 secret bytes, or 16 that are then hashed, everyone who has the
            key draws the same numbers. Each call to this function starts that stream again.
    """
    if key is None:
        return _make("system_generator")
    tensor = cpu_tensor("key", key)
    check_storage(tensor)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_meta or tensor.nbytes not in {16, 32}:
        raise ArgumentError(f"key must hold 16 or 32 bytes, not {tensor.nbytes} on {tensor.device}")
    data = bytes(tensor.contiguous().view(-1).view(torch.uint8).tolist())
    data = hashlib.sha256(data).digest() if len(data) == 16 else data
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return _make("inherited_generator")  # a worker is running its parent's imports again
    return _make("keyed_generator", cpu_tensor("key", data))


def seeded_generator(seed: int) -> torch.Generator:
    """Return a generator that repeats for the same 64-bit seed. It is for tests, not secrets."""
    seed = checked_integer("seed", seed, -(2**63), 2**64 - 1)
    return _make("seeded_generator").manual_seed(seed)


def restore_generator(state: bytes) -> torch.Generator:
    """Rebuild a generator from the bytes of its `get_state()`. Pickles refer to this by name."""
    tensor = cpu_tensor("state", state)
    try:
        return _make("restored_generator", tensor)
    except RuntimeError as error:  # which set_state raises, as it does for torch's generators
        raise ArgumentError(str(error)) from None


def is_ours(generator: torch.Generator) -> bool:
    """Tell our generators from torch's own, which have the same type."""
    state = generator.get_state()
    return len(state) == _STATE_BYTES and bytes(state[:4].tolist()) == _STATE_MAGIC


def _make(op: str, *arguments: torch.Tensor) -> torch.Generator:
    return cast(torch.Generator, call_cpu_library(op, *arguments))


def _reduce(generator: torch.Generator, for_process: bool = False) -> Any:  # noqa: ANN401
    if not is_ours(generator):  # torch's own way would rebuild ours as a Mersenne Twister
        return generator.__reduce__()
    # What is sent to a new worker may pickle its own parts, as a DataPipe does.
    for_process |= multiprocessing.context.get_spawning_popen() is not None
    if for_process and generator.get_state()[_KIND_AT] == _KEYED:
        # As after a fork, the error comes on use, so a worker may hold one or replace it.
        return _make, ("inherited_generator",)
    return restore_generator, (bytes(generator.get_state().tolist()),)


copyreg.pickle(torch.Generator, _reduce)
ForkingPickler.register(torch.Generator, functools.partial(_reduce, for_process=True))
torch.serialization.add_safe_globals([restore_generator])  # for torch.load

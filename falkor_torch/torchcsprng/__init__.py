"""torchcsprng's interface on falkor_torch, for code that was written against it."""

import torch
from torch import Tensor

from falkor_torch import _native, ops
from falkor_torch.errors import ArgumentError, BuildError, check_type

from .version import __version__, git_version

__all__ = [
    "__version__",
    "aes128_key_tensor",
    "create_const_generator",
    "create_mt19937_generator",
    "create_random_device_generator",
    "decrypt",
    "encrypt",
    "git_version",
    "supports_cuda",
]

_BLOCK_BYTES = 16


class _CipherError(ArgumentError, RuntimeError):
    """torchcsprng raised RuntimeError."""


def create_random_device_generator(token: str | None = None) -> torch.Generator:
    """Return `secure_generator()`. Its keys come from the system, whatever the token names."""
    return ops.secure_generator()


def create_mt19937_generator(seed: int | None = None) -> torch.Generator:
    """Return `seeded_generator(seed)`, which is not secret, or with no seed a secure generator."""
    return ops.secure_generator() if seed is None else ops.seeded_generator(seed)


def create_const_generator(key: ops.KeyBytes) -> torch.Generator:
    """Return `secure_generator(key)`. Unlike torchcsprng's, it advances with each call."""
    if key is None:
        raise ArgumentError("key must be bytes or a tensor, such as from aes128_key_tensor")
    return ops.secure_generator(key)


def aes128_key_tensor(generator: torch.Generator) -> Tensor:
    """Draw 16 bytes, on the CPU."""
    check_type("generator", generator, torch.Generator)
    if not ops.is_ours(generator):
        raise ArgumentError("torch's own generators can be predicted; use one from torchcsprng")
    return torch.empty(16, dtype=torch.uint8, device="cpu").random_(generator=generator)


def supports_cuda() -> bool:
    """Tell whether there is a GPU, and its kernels are built or can be."""
    try:
        return torch.cuda.is_available() and (
            _native.locate(_native.CUDA).exists() or _native.find_cuda_home().exists()
        )
    except BuildError:
        return False


def encrypt(input: Tensor, output: Tensor, key: Tensor, cipher: str, mode: str) -> Tensor:
    """Encrypt `input`, padded with zeros to whole blocks, into `output`.

    This format has no nonce, so equal data gives equal ciphertext. Use `falkor_torch.aes_ctr` for
    anything new.
    """
    modes = {"ecb": ops.LegacyMode.ECB_ENCRYPT, "ctr": ops.LegacyMode.CTR}
    return _run(input, output, key, cipher, modes.get(mode), whole="output")


def decrypt(input: Tensor, output: Tensor, key: Tensor, cipher: str, mode: str) -> Tensor:
    """Decrypt `input` into `output`, which drops the padding by being up to 15 bytes shorter."""
    modes = {"ecb": ops.LegacyMode.ECB_DECRYPT, "ctr": ops.LegacyMode.CTR}
    return _run(input, output, key, cipher, modes.get(mode), whole="input")


def _run(
    source: Tensor,
    target: Tensor,
    key: Tensor,
    cipher: str,
    mode: ops.LegacyMode | None,
    whole: str,
) -> Tensor:
    check_type("input", source, Tensor)
    check_type("output", target, Tensor)
    if cipher != "aes128" or mode is None:
        raise _CipherError('the cipher must be "aes128", and the mode "ecb" or "ctr"')
    sizes = {"input": source.nbytes, "output": target.nbytes}
    plain = sizes["input" if whole == "output" else "output"]
    if sizes[whole] != (padded := plain + -plain % _BLOCK_BYTES):
        raise _CipherError(
            f"the {whole} has {sizes[whole]:,} bytes, but {plain:,} bytes of plain text, rounded "
            f"up to whole 16-byte blocks, need {padded:,}"
        )
    try:
        ops.legacy_cipher(_in_memory_order(source), key, mode, _in_memory_order(target))
    except ArgumentError as error:
        raise _CipherError(str(error)) from None
    return target


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Follow torchcsprng, which walks a tensor by its strides and not by its shape."""
    strides = tensor.stride()
    if tensor.numel() and any(
        stride == 0 and size > 1 for stride, size in zip(strides, tensor.shape, strict=True)
    ):
        raise ArgumentError("an expanded tensor has no order in memory; call .contiguous() on it")
    return tensor.permute(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))

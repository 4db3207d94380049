"""The system's OpenSSL, called from a native loop that is compiled for this very CPU."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor


@functools.cache
def _library() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".cpp")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/openssl.so"
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        if subprocess.run(["c++", *flags, source, "-lcrypto", "-o", path], check=False).returncode:
            raise click.ClickException(
                "the baseline needs OpenSSL's headers: apt install libssl-dev"
            )
        library = ctypes.CDLL(path)
    library.version.restype = ctypes.c_char_p
    library.mask_sum.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_size_t] * 2, ctypes.c_void_p]
    library.aes_ctr.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int]
    return library


def version() -> str:
    """Return its name and number."""
    return " ".join(_library().version().decode().split()[:2])


def mask_sum(keys: Tensor, ivs: Tensor, n: int) -> Tensor:
    """Do the work of `ft.mask_sum`."""
    total = torch.from_numpy(np.zeros(n, np.int64))  # on huge pages, as ours is
    _library().mask_sum(keys.data_ptr(), ivs.data_ptr(), len(keys), n, total.data_ptr())
    return total


def keystreams(keys: Tensor, ivs: Tensor, n: int) -> None:
    """Make the keystreams alone, without keeping them."""
    _library().mask_sum(keys.data_ptr(), ivs.data_ptr(), len(keys), n, None)


def aes_ctr(data: Tensor, key: bytes, iv: bytes, out: Tensor) -> None:
    """Do the work of `ft.aes_ctr` with a 32-byte key."""
    _library().aes_ctr(key, iv, data.data_ptr(), out.data_ptr(), data.nbytes)

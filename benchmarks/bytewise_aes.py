"""Builds and calls bytewise_aes.cu."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from torch import Tensor

from falkor_torch import _native
from falkor_torch._native.recipe import SOURCE_ROOT

SOURCE = Path(__file__).with_suffix(".cu")


@functools.cache
def library(architecture: str = "native") -> ctypes.CDLL:
    """Compile it, by default for the GPUs that are here."""
    home = _native.find_cuda_home()
    flags = ["-O3", f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC", f"-L{home / 'lib'}"]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/bytewise_aes.so"
        subprocess.run(
            [home / "bin/nvcc", *flags, f"-I{SOURCE_ROOT}", SOURCE, "-o", path], check=True
        )
        loaded = ctypes.CDLL(path)
    loaded.keystream.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    return loaded


def fill(out: Tensor, key: bytes) -> None:
    """Write the keystream for a zero IV to a CUDA tensor, on the default stream."""
    library().keystream(key, out.data_ptr(), out.nbytes // 16, None)

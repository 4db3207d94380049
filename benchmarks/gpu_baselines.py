"""Builds, calls and times the kernels of bytewise_aes.cu and thread_per_client.cu."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import falkor_torch as ft
from benchmarks.measure import best_times
from benchmarks.scaling import Timing
from falkor_torch import _native
from falkor_torch._native.recipe import SOURCE_ROOT

SOURCES = [Path(__file__).with_name(name) for name in ("bytewise_aes.cu", "thread_per_client.cu")]


class Baseline(NamedTuple):
    """A kernel that does the work of `ft.mask_sum`."""

    name: str
    variant: int
    most_words: int  # of each stream, in a timed call

    def mask_sum(self, keys: Tensor, ivs: Tensor, n: int) -> Tensor:
        """Queue it, for one or more contiguous streams and one or more words."""
        clients, pairs = len(keys), (n + 1) // 2
        partial = keys.new_empty(library().partial_rows(clients), 2 * pairs, dtype=torch.int64)
        out = keys.new_empty(2 * pairs, dtype=torch.int64)
        inputs = keys.data_ptr(), ivs.data_ptr(), clients, pairs
        library().mask_sum(self.variant, *inputs, partial.data_ptr(), out.data_ptr(), _stream())
        return out[:n]

    def time(self, keys: Tensor, ivs: Tensor, n: int, repeats: int) -> Timing:
        """Compare its output with ours, then time it.

        Long streams are cut short. Leaving out clients instead would leave threads idle.
        """
        words = min(n, self.most_words)
        if not torch.equal(self.mask_sum(keys, ivs, words), ft.mask_sum(keys, ivs, words)):
            raise AssertionError(f"{self.name} differs from mask_sum")
        call = waited_for(lambda: self.mask_sum(keys, ivs, words))
        return Timing.scaled_up(best_times(call, repeats=repeats)[0], fraction=words / n)


PAPER = Baseline("the paper's kernel", 0, 200_000)
PAPER_TUNED = Baseline("the paper's kernel without its address add", 1, 200_000)
BYTEWISE = Baseline("byte-wise AES", 2, 2_048)
BASELINES = (PAPER, PAPER_TUNED, BYTEWISE)


def fill_bytewise(out: Tensor, key: bytes) -> None:
    """Write the keystream for a zero IV to a CUDA tensor."""
    library().keystream(key, out.data_ptr(), out.nbytes // 16, _stream())


def waited_for(call: Callable[[], object]) -> Callable[[], None]:
    """Make a call that queues GPU work return only when that is done."""

    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize()

    return call_and_wait


@functools.cache
def library() -> ctypes.CDLL:
    """Compile the kernels for the current GPU."""
    major, minor = torch.cuda.get_device_capability()
    with tempfile.TemporaryDirectory() as folder:
        return load(build(Path(folder), f"sm_{major}{minor}"))


def build(folder: Path, architecture: str) -> Path:
    """Compile the kernels into a shared library."""
    home, path = _native.find_cuda_home(), folder / "baselines.so"
    flags = ["-O3", "-std=c++17", f"-arch={architecture}", f"-I{SOURCE_ROOT}"]
    linking = ["-shared", "-Xcompiler=-fPIC", f"-L{home / 'lib'}"]
    subprocess.run([home / "bin/nvcc", *flags, *linking, *SOURCES, "-o", path], check=True)
    return path


def load(path: Path) -> ctypes.CDLL:
    """Open such a library, and declare its functions."""
    loaded, pointer, size = ctypes.CDLL(str(path)), ctypes.c_void_p, ctypes.c_size_t
    loaded.keystream.argtypes = [ctypes.c_char_p, pointer, size, pointer]
    loaded.mask_sum.argtypes = [ctypes.c_int, pointer, pointer, size, size, *[pointer] * 3]
    loaded.partial_rows.argtypes = [size]
    loaded.partial_rows.restype = size
    return loaded


def _stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)

"""Times each way to sum masks on one shape."""

from typing import Literal, NamedTuple

from torch import Tensor

import falkor_torch as ft
from benchmarks import gpu_baselines, openssl
from benchmarks.gpu_baselines import waited_for
from benchmarks.measure import best_times
from benchmarks.scaling import Timing, on_fewer_clients

Device = Literal["cpu", "cuda"]

CORE = "falkor_torch on a CPU core"
GPU = "falkor_torch on the GPU"
OPENSSL = "OpenSSL and an add"
TINY_AES = "tiny-AES-c"

_TINY_AES_SLOWDOWN = 500  # it gets this many times fewer words
_SETUP_WORDS = 64  # a key schedule, in words of equal cost


class Effort(NamedTuple):
    """How long to spend on a shape."""

    cpu_words: int  # in one timed call
    repeats: int


def time_shape(
    device: Device, keys: Tensor, ivs: Tensor, n: int, effort: Effort
) -> dict[str, Timing]:
    """Time the contenders of a device, on streams that start in the CPU's memory."""
    # The shortest calls are the noisiest, and the cheapest to repeat.
    spare = effort.cpu_words // (20 * len(keys) * (n + _SETUP_WORDS))
    effort = effort._replace(repeats=max(effort.repeats, min(spare, 100)))
    return (_on_cpu if device == "cpu" else _on_gpu)(keys, ivs, n, effort)


def _on_cpu(keys: Tensor, ivs: Tensor, n: int, effort: Effort) -> dict[str, Timing]:
    words, repeats = effort
    few = keys[:4], ivs[:4], n
    if not ft.mask_sum(*few).equal(openssl.mask_sum(*few)):
        raise AssertionError("mask_sum differs from OpenSSL")
    ours, theirs = on_fewer_clients(
        [ft.mask_sum, openssl.mask_sum], keys, ivs, n, most_words=words, repeats=repeats
    )
    (tiny,) = on_fewer_clients(
        [_tiny_aes], keys, ivs, n, most_words=words // _TINY_AES_SLOWDOWN, repeats=repeats
    )
    return {CORE: ours, OPENSSL: theirs, TINY_AES: tiny}


def _tiny_aes(keys: Tensor, ivs: Tensor, n: int) -> None:
    """Make the keystreams with AES-128, which is all that the package has, and add nothing."""
    import tinyaes

    stream, key_bytes, iv_bytes = bytearray(8 * n), keys.numpy().tobytes(), ivs.numpy().tobytes()
    for at in range(0, len(iv_bytes), 16):
        cipher = tinyaes.AES(key_bytes[2 * at : 2 * at + 16], iv_bytes[at : at + 16])
        cipher.CTR_xcrypt_buffer_inplace(stream)


def _on_gpu(keys: Tensor, ivs: Tensor, n: int, effort: Effort) -> dict[str, Timing]:
    words, repeats = effort
    inputs = keys.cuda(), ivs.cuda(), n
    total = ft.mask_sum(*inputs)
    ours, copies = best_times(
        waited_for(lambda: ft.mask_sum(*inputs)),
        waited_for(lambda: (keys.cuda(), ivs.cuda(), total.cpu())),
        repeats=repeats,
    )
    kernels = {GPU: Timing(ours, 1)}
    for baseline in gpu_baselines.BASELINES:
        kernels[baseline.name] = baseline.time(*inputs, repeats)
    (core,) = on_fewer_clients([ft.mask_sum], keys, ivs, n, most_words=words, repeats=repeats)
    # As in the paper, a GPU's time includes the copies to and from it.
    return {CORE: core} | {
        name: Timing(seconds + copies, fraction) for name, (seconds, fraction) in kernels.items()
    }

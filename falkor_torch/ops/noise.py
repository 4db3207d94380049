"""Exact noise for differential privacy."""

from torch import Tensor

from falkor_torch.ops.cipher import cpu_tensor
from falkor_torch.ops.registry import define

SAMPLER_VERSION = 1  # rises whenever a key and a sigma would give other values

_discrete_gaussian = define("discrete_gaussian(Tensor key, int sigma, int n) -> Tensor")


def discrete_gaussian(key: bytes, sigma: int, n: int) -> Tensor:
    """Return int64[n] on the CPU, where y has a probability proportional to exp(-y² / 2 sigma²).

    The values depend only on the 32 bytes of `key` and on `sigma`, which is from 1 to 2^58.
    """
    noise: Tensor = _discrete_gaussian(cpu_tensor("key", key).view(1, -1), sigma, n)
    return noise

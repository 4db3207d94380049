"""Exact noise for differential privacy."""

from torch import Tensor

from falkor_torch.ops.cipher import cpu_tensor
from falkor_torch.ops.registry import define

SAMPLER_VERSION = 1  # rises whenever a key and a sigma would give other values

_discrete_gaussian = define(
    "discrete_gaussian(Tensor key, int sigma, int n, int position) -> Tensor"
)


def discrete_gaussian(key: bytes, sigma: int, n: int, position: int = 0) -> Tensor:
    """Return int64[n] on the CPU, where y has a probability proportional to exp(-y² / 2 sigma²).

    They are the values from `position` on of one sequence, which depends only on the 32 bytes of
    `key` and on `sigma`, from 1 to 2^58.
    """
    noise: Tensor = _discrete_gaussian(cpu_tensor("key", key).view(1, -1), sigma, n, position)
    return noise

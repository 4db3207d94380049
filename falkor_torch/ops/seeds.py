"""The one way in which a seed becomes uniform words."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from falkor_torch.errors import ArgumentError
from falkor_torch.ops.masks import IV_BYTES, KEY_BYTES, mask_sum

SEED_BYTES = KEY_BYTES


def expand(seeds: Sequence[bytes], count: int, *, offset: int = 0) -> Tensor:
    """Return `count` words of the sum of the seeds' streams, from word `offset`, on the CPU.

    A seed is the key of an AES-256-CTR stream whose IV is 0, so it must serve one purpose only.
    """
    if any(len(seed) != SEED_BYTES for seed in seeds):
        raise ArgumentError(f"a seed must have {SEED_BYTES} bytes")
    keys = np.frombuffer(bytearray().join(seeds), np.uint8).reshape(-1, SEED_BYTES)
    ivs = np.zeros((len(seeds), IV_BYTES), np.uint8)
    return mask_sum(torch.from_numpy(keys), torch.from_numpy(ivs), count, offset=offset)

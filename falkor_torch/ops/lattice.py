"""The native ops under `falkor_torch.lattice`. All run on the CPU, and most work in place."""

import math

import torch
from torch import Tensor

from falkor_torch.ops.registry import define

TABLE_ROWS = 4

_RING = "int[] primes, int degree"

fill_tables = define(f"lattice_tables({_RING}, Tensor(a!) tables) -> ()")
transform = define(f"lattice_transform({_RING}, Tensor tables, Tensor(a!) batch) -> ()")
multiply = define(
    f"lattice_multiply({_RING}, Tensor tables, Tensor[] factors, Tensor(a!) out) -> ()"
)
accumulate = define(
    f"lattice_accumulate({_RING}, Tensor(a!) total, Tensor part, bool subtract) -> bool"
)
add_scaled = define(
    f"lattice_add_scaled({_RING}, Tensor(a!) total, Tensor integers, int[] factor) -> ()"
)
rescale = define(
    f"lattice_rescale({_RING}, Tensor batch, int bits, bool nearest, Tensor(a!) out) -> ()"
)
sample_uniform = define(f"lattice_uniform({_RING}, Tensor key, int first, Tensor(a!) out) -> ()")
sample_small = define("lattice_small(Tensor key, int[] thresholds, Tensor(a!) out) -> ()")
pack = define("lattice_pack(Tensor words, int width, Tensor(a!) out) -> ()")
add_packed = define("lattice_add_packed(Tensor(a!) total, Tensor packed, int width) -> ()")

_empty = define("lattice_empty(Tensor like, int count) -> Tensor")
_ON_CPU = torch.empty(0, device="cpu")


def empty(*shape: int) -> Tensor:
    """Return unfilled words on the CPU, in huge pages if they are many."""
    words: Tensor = _empty(_ON_CPU, math.prod(shape))
    return words.view(shape)

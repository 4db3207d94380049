"""Integers mod 2^128 on the CPU: int64 tensors whose last dimension is a low and a high word."""

import math
import struct
from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from falkor_torch.ops.registry import define

BITS = 128

Shape: TypeAlias = tuple[int, ...]  # without the last dimension
Term: TypeAlias = tuple[int, *tuple[Tensor, ...]]  # a coefficient and up to two factors

_sum = define("wide_sum(Tensor[] factors, int[] terms, Tensor(a!) out) -> ()")
_shift = define("wide_shift(Tensor x, int bits) -> Tensor")
_matmul = define("wide_matmul(Tensor left, Tensor right) -> Tensor")
_planes = define("wide_planes(Tensor x, int first, int end) -> Tensor")
_bits = define("wide_bits(Tensor plane, int n) -> Tensor")


def sum_terms(terms: Iterable[Term], shape: Shape) -> Tensor:
    """Add up products in one pass. A factor has as many elements as the sum, or just one."""
    factors: list[Tensor] = []
    integers: list[int] = []
    for coefficient, *own in terms:
        factors += own
        integers += *struct.unpack("<qq", (coefficient % 2**BITS).to_bytes(16, "little")), len(own)
    out = torch.empty(*shape, 2, dtype=torch.int64, device="cpu")
    _sum(factors, integers, out)
    return out


def shift_right(x: Tensor, bits: int) -> Tensor:
    """Shift in zeros."""
    shifted: Tensor = _shift(x, bits)
    return shifted


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices."""
    product: Tensor = _matmul(left, right)
    return product


def planes(x: Tensor, first: int, end: int) -> Tensor:
    """Return a row for each of the bits `first` to `end - 1`, with 64 elements to a word."""
    rows: Tensor = _planes(x, first, end)
    return rows


def from_plane(plane: Tensor, shape: Shape) -> Tensor:
    """Return the bits of one such row as zeros and ones."""
    bits: Tensor = _bits(plane, math.prod(shape))
    return bits.view(*shape, 2)


def to_float(x: Tensor) -> Tensor:
    """Read the integers as signed, in float64."""
    low, high = x.unbind(-1)
    return (high + (low < 0)).double().mul_(2.0**64).add_(low.double())

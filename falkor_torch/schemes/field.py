"""Vectors modulo the lattice prime, so that keys of its ring can be shared as they are."""

import secrets
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from falkor_torch.lattice import PRIME, SEED_BYTES, Ring
from falkor_torch.ops import field as native

_LONGEST_ROW = 4096


def uniform(rows: int, columns: int) -> Tensor:
    """Draw a secret matrix, by rejection."""
    count = rows * columns
    ring = _ring(min(_LONGEST_ROW, 8 << (count // 8).bit_length()))
    batch = ring.uniform(secrets.token_bytes(SEED_BYTES), ring.blocks(count))
    return batch.view(-1)[:count].view(rows, columns)


def lift(integers: Tensor) -> Tensor:
    """Return signed integers, of magnitude below the prime, as residues."""
    return (integers >> 63).bitwise_and_(PRIME).add_(integers)


def centre(residues: Tensor) -> Tensor:
    """Return a vector of residues as the signed integers of the least magnitude."""
    return _ring(_LONGEST_ROW).centre(residues).view(-1)


def combine(weights: Sequence[int], rows: Tensor) -> Tensor:
    """Return a weighted sum of a matrix's rows, which may hold any unsigned words."""
    return _multiply(_residues(weights)[None], rows)[0]


def interpolate(known: Sequence[int], values: Tensor, wanted: Sequence[int]) -> Tensor:
    """Extend each column, as a polynomial, from distinct known points to the wanted ones."""
    weights = torch.empty(len(wanted), len(known), dtype=torch.int64)
    native.lagrange(PRIME, _residues(known), _residues(wanted), weights)
    return _multiply(weights, values)


def _multiply(weights: Tensor, values: Tensor) -> Tensor:
    out = values.new_empty(len(weights), values.shape[1])
    native.combine(PRIME, weights, values.contiguous(), out)
    return out


def _residues(integers: Sequence[int]) -> Tensor:
    return torch.tensor([integer % PRIME for integer in integers], dtype=torch.int64)


@cache
def _ring(degree: int) -> Ring:
    return Ring(degree, (PRIME,))

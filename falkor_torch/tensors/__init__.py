"""Tensors by range, wherever they lie: in memory, in a file, or spread over ranks."""

from falkor_torch.tensors.lazy import (
    Change,
    LazyTensor,
    Source,
    change_of,
    elements_of,
    extreme,
    numbers_of,
    pieces_of,
    real_view,
    whole,
)
from falkor_torch.tensors.stored import Snapshot, StoredTensor, snapshot

__all__ = [
    "Change",
    "LazyTensor",
    "Snapshot",
    "Source",
    "StoredTensor",
    "change_of",
    "elements_of",
    "extreme",
    "numbers_of",
    "pieces_of",
    "real_view",
    "snapshot",
    "whole",
]

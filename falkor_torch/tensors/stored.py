"""Tensors whose bytes lie in a file, in row-major order."""

from collections.abc import Mapping

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch import wire
from falkor_torch.storage.blobs import Blob, scratch
from falkor_torch.tensors.lazy import LazyTensor, Source, pieces_of


class StoredTensor(LazyTensor):
    """The tensor that starts at `offset`."""

    def __init__(self, blob: Blob, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__(shape, dtype)
        self.blob = blob
        self.offset = offset

    @override
    def read(self, start: int, stop: int) -> Tensor:
        elements = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        self.blob.read_into(wire.bytes_of(elements), self.offset + start * self.dtype.itemsize)
        return elements


class Snapshot(dict[str, StoredTensor]):
    """A `state_dict` in a file that nobody else changes, so that it needs no further copy.

    Attributes:
        _metadata: The modules' versions, under the name that torch gives them.
    """

    _metadata: dict[str, dict[str, object]]


def snapshot(tensors: Mapping[str, Source]) -> Snapshot:
    """Copy tensors to a temporary file."""
    blob = scratch(sum(each.numel() * each.dtype.itemsize for each in tensors.values()))
    copy, offset = Snapshot(), 0
    for name, tensor in tensors.items():
        copy[name] = StoredTensor(blob, offset, tuple(tensor.shape), tensor.dtype)
        for piece in pieces_of(tensor):
            blob.write(wire.bytes_of(piece), offset)
            offset += piece.nbytes
    return copy

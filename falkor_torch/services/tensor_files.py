"""A round's global model and its result, as files that are written and read by range.

Each is a head, which has the layout, and then the tensors' bytes. Since format version 2 every
tensor starts at a multiple of 64 bytes, so that it can be used where it lies.
"""

import itertools
import json
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Self, TypeVar

import numpy as np
from torch import Tensor
from typing_extensions import override

from falkor_torch import wire
from falkor_torch.aggregation.result import MeanResult, Result, StepResult
from falkor_torch.encoding import Layout, Model, tensors_of
from falkor_torch.storage.blobs import Blob, FileBlob
from falkor_torch.tensors import Snapshot, StoredTensor, elements_of, whole
from falkor_torch.tensors.mapped import FileMapping, loadable

_ALIGNMENT = 64
_PIECE_BYTES = 2**21


@dataclass(frozen=True)
class ModelHead(wire.Message):
    """The names, shapes and dtypes of a `state_dict`, with its order and its modules' versions."""

    KIND = wire.Kind.MODEL
    VERSION = 2

    layout: Layout

    @override
    def write(self, writer: wire.Writer) -> None:
        self.layout.write(writer)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        return cls(Layout.read(reader))


@dataclass(frozen=True)
class ResultHead(ModelHead):
    """The same for the result of a round."""

    KIND = wire.Kind.RESULT

    number: int
    clients: int
    weight: int  # 0 for a step, whose weight is hidden

    def result(self, tensors: dict[str, Tensor]) -> Result:
        """Put the result together."""
        if self.weight == 0:
            return StepResult(tensors, self.clients)
        return MeanResult(tensors, self.clients, self.weight)

    @override
    def write(self, writer: wire.Writer) -> None:
        for figure in (self.number, self.clients, self.weight):
            writer.integer(figure)
        super().write(writer)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        figures = reader.integer(), reader.integer(), reader.integer()
        return cls(Layout.read(reader), *figures)


H = TypeVar("H", bound=ModelHead)


class TensorFile(Generic[H]):
    """A head and its tensors, in a blob that nobody else changes."""

    def __init__(self, blob: Blob, head: H, head_bytes: int, version: int) -> None:
        self.blob = blob
        self.head = head
        self._is_aligned = version > 1
        *self._offsets, self.size = _offsets(head.layout, head_bytes, version)

    @classmethod
    def create(cls, head: H, blob: Blob) -> Self:
        """Make room for the tensors. Any that the blob has stay."""
        data = head.to_bytes()
        size = _offsets(head.layout, len(data), head.VERSION)[-1]
        blob.write(data, 0)
        blob.truncate(size)
        return cls(blob, head, len(data), head.VERSION)

    @classmethod
    def open(cls, kind: type[H], blob: Blob) -> Self:
        """Read the head, and no tensor yet."""
        reader = wire.Reader(blob.view(), kind.KIND, kind.VERSION)
        file = cls(blob, kind.read_checked(reader), reader.position, reader.version)
        reader.take(file.size - reader.position)
        reader.finish()
        return file

    def write(self, entry: int, first_byte: int, values: Tensor) -> None:
        """Write some of one entry's bytes."""
        self.blob.write(wire.bytes_of(values), self._offsets[entry] + first_byte)

    @cached_property
    def snapshot(self) -> Snapshot:
        """The tensors, to read by range."""
        entries = zip(self.head.layout.entries, self._offsets, strict=True)
        return Snapshot(
            (name, StoredTensor(self.blob, offset, shape, dtype))
            for (name, shape, dtype), offset in entries
        )

    def state_dict(self) -> dict[str, Tensor]:
        """Return tensors for a user. Those in a file are mapped, and changing them leaves it be."""
        blob = self.blob
        mapping = FileMapping(blob) if isinstance(blob, FileBlob) and self._is_aligned else None
        state = OrderedDict(
            (name, mapping.tensor(each) if mapping and each.numel() else loadable(whole(each)))
            for name, each in self.snapshot.items()
        )
        state._metadata = json.loads(self.head.layout.metadata)  # type: ignore[attr-defined]
        return state


class FileBytes:
    """The bytes that a file would have, made on demand from a head and its tensors."""

    def __init__(self, head: ModelHead, tensors: Model) -> None:
        self._head = head.to_bytes()
        self._tensors = head.layout.arrange(tensors)
        self._offsets = _offsets(head.layout, len(self._head), head.VERSION)
        self.size = self._offsets[-1]

    @classmethod
    def of_model(cls, model: Model) -> Self:
        """Return those of a global model."""
        model = tensors_of(model)
        return cls(ModelHead(Layout.of(model)), model)

    def piece_at(self, offset: int) -> wire.Buffer:
        """Return a few megabytes."""
        stop = min(offset + _PIECE_BYTES, self.size)
        piece = np.zeros(stop - offset, np.uint8).data
        piece[: max(min(len(self._head), stop) - offset, 0)] = self._head[offset:stop]
        first, end = (
            max(bisect_right(self._offsets, offset) - 1, 0),
            bisect_left(self._offsets, stop),
        )
        for tensor, start in zip(self._tensors[first:end], self._offsets[first:end], strict=True):
            itemsize = tensor.dtype.itemsize
            low, high = max(offset - start, 0), min(stop - start, tensor.numel() * itemsize)
            if low < high:
                data = wire.bytes_of(elements_of(tensor, low // itemsize, -(-high // itemsize)))
                piece[start + low - offset : start + high - offset] = data[low % itemsize :][
                    : high - low
                ]
        return piece

    def pieces(self) -> Iterator[wire.Buffer]:
        """Yield all in order."""
        return map(self.piece_at, range(0, self.size, _PIECE_BYTES))

    def write_to(self, blob: Blob) -> None:
        """Make them a blob's."""
        for offset in range(0, self.size, _PIECE_BYTES):
            blob.write(self.piece_at(offset), offset)
        blob.truncate(self.size)


def digest_of(file: Blob | FileBytes) -> bytes:
    """Return the hash by which a round is bound to its model's file, or a result's is checked."""
    return wire.sha256(file.pieces())


def _offsets(layout: Layout, head_bytes: int, version: int) -> list[int]:
    """Return where each tensor starts, and then where the file ends."""
    alignment = _ALIGNMENT if version > 1 else 1
    sizes = [head_bytes, *(entry.nbytes for entry in layout.entries)]
    return list(itertools.accumulate(size + -size % alignment for size in sizes))

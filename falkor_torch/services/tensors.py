"""The messages that carry plain tensors: a round's global model, and its result."""

import hashlib
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch import wire
from falkor_torch.aggregation import Job, Result
from falkor_torch.encoding import Layout, StateDict


@dataclass(frozen=True, eq=False)
class Model(wire.Message):
    """A `state_dict` of any dtypes, with its order and its module versions."""

    KIND = wire.Kind.MODEL

    state: StateDict = field(repr=False)

    @override
    def write(self, writer: wire.Writer) -> None:
        layout = Layout.of(self.state)
        layout.write(writer)
        for tensor in layout.arrange(self.state):
            writer.raw(wire.bytes_of(tensor))

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        return cls(_read_tensors(reader))


@dataclass(frozen=True, eq=False)
class Published(wire.Message):
    """The result of a round."""

    KIND = wire.Kind.RESULT

    number: int
    clients: int
    weight: int  # 0 for a step, whose weight is hidden
    tensors: dict[str, Tensor] = field(repr=False)

    @classmethod
    def of(cls, job: Job, number: int, result: Result) -> Self:
        """Take a result apart."""
        if job.works_on_shares:
            return cls(number, result.clients, 0, result.step)
        return cls(number, result.clients, result.weight, result.mean)

    @property
    def result(self) -> Result:
        """The result again."""
        if self.weight == 0:
            return Result(None, None, self.clients, self.tensors)
        return Result(self.tensors, self.weight, self.clients)

    @override
    def write(self, writer: wire.Writer) -> None:
        writer.integer(self.number)
        writer.integer(self.clients)
        writer.integer(self.weight)
        Model(self.tensors).write(writer)

    @classmethod
    @override
    def read(cls, reader: wire.Reader) -> Self:
        return cls(reader.integer(), reader.integer(), reader.integer(), _read_tensors(reader))


def metadata_of(model: wire.Buffer) -> str:
    """Return the `_metadata` in a model's bytes, as JSON."""
    return Layout.read(wire.Reader(model, Model.KIND, Model.VERSION)).metadata


def context_of(model: wire.Buffer) -> bytes:
    """Return what binds a round to the bytes of its global model."""
    return hashlib.sha256(model).digest()


def _read_tensors(reader: wire.Reader) -> dict[str, Tensor]:
    layout = Layout.read(reader)
    # Every size is checked against the message before anything is allocated.
    fields = [reader.take(torch.Size(e.shape).numel() * e.dtype.itemsize) for e in layout.entries]
    state = layout.empty()
    for tensor, data in zip(state.values(), fields, strict=True):
        wire.bytes_of(tensor)[:] = data
    return state

"""Ranks that are one client or one coordinator. The first does the network work for all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from falkor_torch import wire
from falkor_torch.aggregation.first_rank import on_first_rank
from falkor_torch.encoding import Model
from falkor_torch.errors import ArgumentError, ProtocolError, StoreError
from falkor_torch.services.tensor_files import H, TensorFile
from falkor_torch.storage.blobs import Blob, scratch
from falkor_torch.tensors.ranks import Ranks
from falkor_torch.tensors.sharded import ranks_of

T = TypeVar("T")

_PIECE_BYTES = 2**23


class PartyRanks:
    """A party's processes: this one alone, until a group or a sharded model names others.

    Each `call` below says what is wanted, as words that can follow "wants to".

    Args:
        party: Says who the party is, with nothing secret. All its ranks must say the same.
        group: Its ranks, if they are known from the start.
    """

    def __init__(self, party: str, group: dist.ProcessGroup | None) -> None:
        self._party = party
        self._ranks = None if group is None else _ranks_in(group)

    @property
    def are_known(self) -> bool:
        """Whether the party has been found to be a set of ranks."""
        return self._ranks is not None

    @property
    def is_first(self) -> bool:
        """Whether this process does the network work."""
        return self._ranks is None or self._ranks.is_first

    def learn_from(self, model: Model, call: str) -> None:
        """Take the ranks of a model's DTensors, if they all want the same as the same party."""
        if self._ranks is not None or not isinstance(model, Mapping):
            return
        if (ranks := ranks_of(model.values())) is not None:
            try:
                ranks.agree(self._named(call))
            except ProtocolError as error:
                raise ProtocolError(
                    f"{error}. The ranks of a sharded model need one job and one identity, and "
                    "with group= they get the same rounds from the start"
                ) from None
            self._ranks = ranks

    def run(self, call: str, work: Callable[[], T]) -> T | None:
        """Return the work's result on the first rank, and None on others. All raise if it does."""
        return on_first_rank(self._ranks, self._named(call), lambda _: work(), None)

    def run_on(self, model: Model, call: str, work: Callable[[Model], T]) -> T:
        """Let the first rank work on a model. All get its result, which must fit in JSON."""
        self.learn_from(model, call)
        result: T = self.from_first(on_first_rank(self._ranks, self._named(call), work, model))
        return result

    def fetch(self, call: str, work: Callable[[], wire.Buffer]) -> wire.Buffer:
        """Return the few bytes that the first rank's work does."""
        if self._ranks is None:
            return work()
        return bytes.fromhex(self.from_first(self.run(call, lambda: work().hex())))

    def from_first(self, value: object) -> Any:  # noqa: ANN401
        """Return the first rank's value, which must fit in JSON."""
        return value if self._ranks is None else self._ranks.from_first(value)

    def copy(self, kind: type[H], file: TensorFile[H] | None) -> TensorFile[H]:
        """Return the first rank's file there, and on every other a temporary copy."""
        if self._ranks is not None:
            blob = _copy(self._ranks, None if file is None else file.blob)
            return file or TensorFile.open(kind, blob)
        assert file is not None
        return file

    def _named(self, call: str) -> str:
        return f"{call} as {self._party}"


def _ranks_in(group: dist.ProcessGroup) -> Ranks:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup) and dist.is_initialized()):
        raise ArgumentError(
            "group must be a process group that this rank is in, such as "
            "torch.distributed.group.WORLD after init_process_group"
        )
    return Ranks.of(dist.get_process_group_ranks(group))


def _copy(ranks: Ranks, source: Blob | None) -> Blob:
    """A rank whose disk fails still takes every piece, so that all can be told in the end."""
    size = ranks.from_first(None if source is None else source.size)
    piece = torch.zeros(min(size, _PIECE_BYTES), dtype=torch.uint8, device="cpu")
    blob, fault = source, None
    for offset in range(0, size, _PIECE_BYTES):
        part = piece[: size - offset]
        if source is not None:
            try:
                source.read_into(wire.bytes_of(part), offset)
            except StoreError as error:
                fault = error
        ranks.broadcast(part, ranks.first)
        if source is None and fault is None:
            try:
                blob = blob or scratch(size)
                blob.write(wire.bytes_of(part), offset)
            except StoreError as error:
                fault = error
    ranks.agree("copy a model", fault)
    assert blob is not None
    return blob

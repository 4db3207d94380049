"""A model that is spread over ranks, read by all of them in step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from falkor_torch.errors import EncodingError
from falkor_torch.tensors.dtensors import Placing, dtensors_in, is_dtensor, local_of, members_of
from falkor_torch.tensors.lazy import LazyTensor, Source, check_are_held, elements_of
from falkor_torch.tensors.ranks import Ranks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ShardedTensor(LazyTensor):
    """An entry of a sharded model. Every rank reads the same ranges in the same order.

    Of a DTensor that is cut into rows, as by FSDP2, only the range is gathered. Any other DTensor
    is gathered whole. Where ranks have copies, as of a plain tensor, the lowest rank's counts.

    Args:
        name: Its key in the model.
        tensor: A DTensor, or a plain one of the same model.
        ranks: Those that hold the model. By default, those of the DTensor.
        gathered: Shared by a model's entries, so that only one of them is whole at a time.
    """

    def __init__(
        self,
        name: str,
        tensor: Source,
        ranks: Ranks | None = None,
        gathered: dict[str, Tensor] | None = None,
    ) -> None:
        super().__init__(tuple(tensor.shape), tensor.dtype)
        self.name = name
        self.tensor = tensor
        self._placing = Placing.of(tensor) if is_dtensor(tensor) else None
        self._given_ranks = ranks
        self._gathered = {} if gathered is None else gathered

    @override
    def read(self, start: int, stop: int) -> Tensor:
        self._ranks.agree(f"read {self.name!r} from {start:,} to {stop:,}")
        return self.gather(start, stop, everywhere=True)

    def gather(self, start: int, stop: int, *, everywhere: bool) -> Tensor:
        """Return a range, on the CPU. Unless `everywhere`, only the first rank's is filled."""
        ranks, own = self._ranks, self._own_part()
        elements = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        for held, holder in self._holders.items():
            low, high = max(start, held.start), min(stop, held.stop)
            if low >= high:
                continue
            part = elements[low - start : high - start]
            if holder == ranks.me:
                part.copy_(elements_of(own, low - held.start, high - held.start))
            if everywhere:
                ranks.broadcast(part, holder)
            else:
                ranks.move(part, holder, ranks.first)
        return elements

    def describe(self) -> str:
        """Say all that the ranks must agree on."""
        form, placing = f"{self.name!r} of shape {list(self.shape)} and {self.dtype}", self._placing
        if placing is None:
            return form
        mesh = placing.mesh.mesh.tolist() if self._rows else list(placing.mesh.shape)
        return f"{form}, placed as {list(placing.placements)} on the mesh {mesh}"

    def check(self) -> None:
        """Refuse a part that this rank could not read."""
        local = local_of(self.tensor) if is_dtensor(self.tensor) else self.tensor
        if isinstance(local, Tensor):
            check_are_held({self.name: local})
        if self._placing is None:
            return
        members, ranks = members_of(self._placing.mesh), self._ranks
        if ranks.me not in members or not set(members) <= set(ranks.members):
            raise EncodingError(
                f"{self.name!r} lies on the ranks {members}, but the model is read by "
                f"{list(ranks.members)}; use one mesh, or parts of it, and a group with all of it"
            )
        if self._rows and local.numel() != len(self._placing.elements_in(self._rows[ranks.me])):
            raise EncodingError(
                f"the shard of {self.name!r} has shape {list(local.shape)}, which its placements "
                "do not give; cut it as torch.chunk does"
            )

    @cached_property
    def _ranks(self) -> Ranks:
        ranks = self._given_ranks or ranks_of([self.tensor])
        assert ranks is not None
        return ranks

    @cached_property
    def _rows(self) -> dict[int, range] | None:
        """None also on a part of the mesh, since ranks outside that do not know who has what."""
        rows = self._placing and self._placing.rows
        return rows if rows and len(rows) == len(self._ranks.members) else None

    @cached_property
    def _holders(self) -> dict[range, int]:
        if self._placing is None or self._rows is None:
            return {range(self.numel()): self._ranks.first}
        holders: dict[range, int] = {}
        for rank, rows in sorted(self._rows.items()):
            holders.setdefault(self._placing.elements_in(rows), rank)
        return holders

    def _own_part(self) -> Source:
        if not is_dtensor(self.tensor):
            return self.tensor
        if self._rows:
            return local_of(self.tensor)
        if self.name not in self._gathered:
            self._gathered.clear()
            with torch.no_grad():
                self._gathered[self.name] = self.tensor.full_tensor()
        return self._gathered[self.name]


def ranks_of(tensors: Iterable[object]) -> Ranks | None:
    """Return the ranks that hold the DTensors among some tensors, if there are any."""
    dtensors = dtensors_in(tensors)
    return ranks_on(each.device_mesh for each in dtensors) if dtensors else None


def ranks_on(meshes: Iterable[DeviceMesh]) -> Ranks:
    """Return the ranks of the largest mesh. Under tensor parallelism, others are parts of it."""
    if not dist.is_initialized():
        raise EncodingError("a DTensor cannot be read once its process group has been destroyed")
    ranks = Ranks.of(members_of(max(meshes, key=lambda mesh: mesh.size())))
    if ranks.me not in ranks.members:
        raise EncodingError(
            f"rank {ranks.me} holds no part of the model; use it on the ranks {list(ranks.members)}"
        )
    return ranks


def agree_on(
    ranks: Ranks, entries: Mapping[str, object], readable: Callable[[str, object], Source]
) -> dict[str, ShardedTensor]:
    """Return a model's entries, ready to be read. What one rank refuses, all do.

    Args:
        ranks: Those that make this call.
        entries: This rank's.
        readable: Gives the form in which an entry is read, or refuses it.
    """
    tensors: dict[str, ShardedTensor] = {}
    gathered: dict[str, Tensor] = {}
    fault = None
    try:
        for name in sorted(entries, key=str):
            source = readable(name, entries[name])
            tensor = source.tensor if isinstance(source, ShardedTensor) else source
            tensors[name] = ShardedTensor(name, tensor, ranks, gathered)
            tensors[name].check()
    except EncodingError as error:
        fault = error
    ranks.agree("hand in a model", fault)
    forms = ranks.exchange([tensor.describe() for tensor in tensors.values()])
    for rank, theirs in forms.items():
        if odd := set(theirs).symmetric_difference(forms[ranks.first]):
            raise EncodingError(
                f"the models of ranks {ranks.first} and {rank} differ, as only one has {min(odd)}; "
                "pass the same state_dict on every rank"
            )
    return tensors


def scatter(ranks: Ranks, whole: Tensor, placing: Placing | None) -> Tensor:
    """Return the first rank's tensor as a DTensor or, with no `placing`, as it is.

    On the other ranks, `whole` gives only the shape and the dtype.
    """
    if placing is None or not placing.rows or len(placing.rows) < len(ranks.members):
        copy = whole.cpu().contiguous() if ranks.is_first else torch.empty_like(whole, device="cpu")
        if copy.numel():
            ranks.broadcast(copy.view(-1), ranks.first)
        return copy if placing is None else placing.from_whole(copy)
    rows = placing.own_rows(whole)
    assert rows is not None
    own = torch.empty(rows.shape, dtype=whole.dtype, device="cpu")
    if ranks.is_first:
        own.copy_(rows)  # a view would keep the whole alive
        for rank, each in placing.rows.items():
            if held := placing.elements_in(each):
                ranks.move(elements_of(whole, held.start, held.stop).cpu(), ranks.first, rank)
    elif own.numel():
        ranks.move(own.view(-1), ranks.first, ranks.me)
    return placing.from_rows(own)

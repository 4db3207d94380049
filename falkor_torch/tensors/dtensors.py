"""Which part of a DTensor lies on which rank. Nothing here talks to another rank.

DTensor's module takes long to import, and nobody has a DTensor before it has been.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self, TypeGuard

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

_MODULE = "torch.distributed.tensor"


def may_exist() -> bool:
    """Tell whether this process could have a DTensor."""
    return _MODULE in sys.modules and torch.distributed.is_initialized()


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    """Tell whether something is a DTensor."""
    return isinstance(value, getattr(sys.modules.get(_MODULE), "DTensor", ()))


def dtensors_in(values: Iterable[object]) -> list[DTensor]:
    """Return those that are."""
    if _MODULE not in sys.modules:
        return []
    return [value for value in values if type(value) is not Tensor and is_dtensor(value)]


def local_of(tensor: DTensor) -> Tensor:
    """Return this rank's part, where it lies."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    with torch.no_grad():
        local = tensor.to_local()
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def members_of(mesh: DeviceMesh) -> list[int]:
    """Return the global numbers of a mesh's ranks."""
    return mesh.mesh.flatten().tolist()


@dataclass(frozen=True)
class Placing:
    """How a tensor of some shape is spread over a mesh."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: DTensor) -> Self:
        """Describe a DTensor, and keep none of its values."""
        return cls(tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape))

    @cached_property
    def rows(self) -> dict[int, range] | None:
        """The rows of each rank, of which a scalar has one. None unless ranks hold whole rows."""
        from torch.distributed.tensor import Shard

        cuts = [axis for axis, each in enumerate(self.placements) if not each.is_replicate()]
        ranks, everything = self.mesh.mesh.numpy(), range(self.shape[0] if self.shape else 1)
        if not cuts:
            return dict.fromkeys(members_of(self.mesh), everything)
        cut = self.placements[cuts[0]]
        if len(cuts) > 1 or type(cut) is not Shard or cut.dim != 0:
            return None
        most = -(-len(everything) // ranks.shape[cuts[0]])  # as torch.chunk cuts
        return {
            int(rank): everything[place[cuts[0]] * most :][:most]
            for place, rank in np.ndenumerate(ranks)
        }

    def elements_in(self, rows: range) -> range:
        """Return the places of some rows' elements, in row-major order."""
        width = math.prod(self.shape[1:])
        return range(rows.start * width, rows.stop * width)

    def own_rows(self, whole: Tensor) -> Tensor | None:
        """Return a view of this rank's part of a whole tensor, if that is a run of rows."""
        if self.rows is None or (own := self.rows.get(self.mesh.get_rank())) is None:
            return None
        return whole[own.start : own.stop] if self.shape else whole

    def from_rows(self, own: Tensor) -> DTensor:
        """Return a DTensor of which this rank's rows are given."""
        from torch.distributed.tensor import DTensor

        like = torch.empty(self.shape, device="meta")
        return DTensor.from_local(
            own, self.mesh, self.placements, shape=like.shape, stride=like.stride()
        )

    def from_whole(self, whole: Tensor) -> DTensor:
        """Return a DTensor, given a tensor that every rank has."""
        from torch.distributed.tensor import distribute_tensor

        if (own := self.own_rows(whole)) is not None:
            return self.from_rows(own)
        return distribute_tensor(whole, self.mesh, self.placements, src_data_rank=None)

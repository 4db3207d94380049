"""The model that a round starts from: its hash, and what is taken off each update."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch import labels, wire
from falkor_torch.encoding import Layout
from falkor_torch.encoding.encoder import Starts
from falkor_torch.encoding.layout import in_step, readable
from falkor_torch.errors import ArgumentError, ProtocolError, StoreError
from falkor_torch.storage import blobs
from falkor_torch.tensors import (
    LazyTensor,
    Snapshot,
    Source,
    elements_of,
    extreme,
    pieces_of,
    real_view,
    snapshot,
    whole,
)
from falkor_torch.tensors.ranks import Ranks
from falkor_torch.tensors.sharded import ranks_of

if TYPE_CHECKING:
    from falkor_torch.aggregation.job import Job

_PLAIN_FLOATS = {torch.float64, torch.float32, torch.float16, torch.bfloat16}


def hash_of(model: Mapping[str, Source]) -> bytes:
    """Hash each tensor's name, dtype, shape and bytes, in the order of the names."""
    model = in_step(model)
    layout = Layout(tuple(sorted(Layout.of(model).entries)))
    writer = wire.Writer()
    layout.write(writer)
    digest = hashlib.sha256(b"".join([labels.MODEL, *writer.buffers]))
    for tensor in layout.arrange(model):
        for piece in pieces_of(tensor):
            digest.update(wire.bytes_of(piece))
    return digest.digest()


def starts_of(job: Job, model: Mapping[str, Source]) -> Starts:
    """Copy what a job takes off each of its entries, to a file if that is much.

    A `state_dict()` shares its storage with a model that may go on to be trained in place.
    """
    if job.updates == "changes":
        return ()
    taken: Mapping[str, Source] = _taken_from(job, in_step(model))
    is_small = job.layout.nbytes <= blobs.IN_MEMORY_BYTES
    if not (is_small or isinstance(model, Snapshot)):
        taken = _snapshot(taken, ranks_of(model.values()))
    starts: dict[str, Source] = {}
    needs_model = job.needs_model
    for name, _, dtype in job.layout.entries:
        if name not in taken:
            continue
        start = _Start(taken[name], dtype, needs_model)
        starts[name] = start.copy() if is_small else start
        if needs_model and not math.isfinite(extreme(starts[name])):
            raise ArgumentError(
                f"the round's model has a NaN or an infinity in {name!r}, as {dtype}, so no "
                "update has a change there; mend the model, or leave that out of the template"
            )
    return tuple(starts.get(entry.name) for entry in job.layout.entries)


def _snapshot(tensors: Mapping[str, Source], ranks: Ranks | None) -> Snapshot:
    try:
        copy = snapshot(tensors)
    except StoreError as error:
        if ranks is not None:  # the others raise that this one is out of step, and do not wait
            with contextlib.suppress(ProtocolError):
                ranks.agree(f"stop ({error})")
        raise
    if ranks is not None:
        ranks.agree("finish a copy of the model")
    return copy


def _taken_from(job: Job, model: Mapping[str, Source]) -> dict[str, Source]:
    taken = {}
    for entry in job.layout.entries:
        name, shape, dtype = entry
        start = readable(name, model[name]) if name in model else None
        if start is None or start.shape != shape or not torch.can_cast(start.dtype, dtype):
            if job.needs_model:
                raise ArgumentError(
                    f"the round's model has no {name!r} of shape {list(shape)} and dtype {dtype} "
                    "to take off the updates; pass the whole state_dict that the clients start from"
                )
        elif entry.has_fractions or job.works_on_shares:  # a mean of integers is exact as it is
            taken[name] = start
    return taken


class _Start(LazyTensor):
    """A model's tensor in the job's dtype.

    An infinity, as in a fresh observer, would spoil any update. Unless it `is_finite`, that is 0.
    """

    def __init__(self, tensor: Source, dtype: torch.dtype, is_finite: bool) -> None:
        super().__init__(tuple(tensor.shape), dtype)
        self._tensor = tensor
        self._is_finite = is_finite

    @override
    def read(self, start: int, stop: int) -> Tensor:
        return self._settled(elements_of(self._tensor, start, stop))

    def copy(self) -> Tensor:
        return self._settled(whole(self._tensor).detach())

    def _settled(self, values: Tensor) -> Tensor:
        is_own = not isinstance(self._tensor, Tensor)  # so nothing else refers to the values
        if not self._is_finite and values.dtype is self.dtype and self.dtype in _PLAIN_FLOATS:
            values = values.contiguous()  # the usual case takes one pass
            return values.nan_to_num_(0, 0, 0) if is_own else values.nan_to_num(0, 0, 0)
        start = values.to(self.dtype, copy=not is_own, memory_format=torch.contiguous_format)
        if not self._is_finite:
            numbers = real_view(start)
            if numbers.itemsize > 1:
                numbers.nan_to_num_(0, 0, 0)
            else:
                numbers.copy_(numbers.float().nan_to_num_(0, 0, 0))
        return start

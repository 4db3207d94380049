"""What server optimisers have in common, on shares and in the clear."""

import itertools
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch.encoding import Layout
from falkor_torch.encoding.layout import Entry
from falkor_torch.errors import ArgumentError, EncodingError, ProtocolError, settle_number
from falkor_torch.mpc.comparison import round_exactly
from falkor_torch.mpc.inputs import OUTPUT, Inputs, Memory
from falkor_torch.mpc.means import Reciprocal, blocks
from falkor_torch.mpc.release import Release
from falkor_torch.mpc.session import Session
from falkor_torch.mpc.shared import Shared
from falkor_torch.ops import wide
from falkor_torch.parties import Program
from falkor_torch.tensors import Source, extreme, real_view

_OUTPUT_SCALE = 32
_MAX_INTEGER = 2**44  # beyond it, a division to 48 bits could miss the mean
_RUNNING_STATISTICS = {"running_mean", "running_var"}  # of torch's normalisation layers


@dataclass(frozen=True, kw_only=True)
class Optimizer(Release):
    """Turns the mean g of the updates, each the old model minus the new, into a step to subtract.

    Attributes:
        lr: The server's learning rate.
        buffers: Names whose step is just their mean update. That also goes, unasked, for integer
            tensors and for the `running_mean` and `running_var` of normalisation layers.
    """

    lr: float = 1.0
    buffers: Collection[str] = ()

    def __post_init__(self) -> None:
        settle_number(self, "lr", 0, 1e18)
        listed = isinstance(self.buffers, Iterable) and not isinstance(self.buffers, str)
        names = list(self.buffers) if listed else None
        if names is None or not all(isinstance(name, str) for name in names):
            raise ArgumentError("buffers must be names, such as dict(model.named_buffers())")
        object.__setattr__(self, "buffers", tuple(sorted(set(names))))

    def optimized(self, layout: Layout) -> set[str]:
        """Return the names that are not merely averaged."""
        if unknown := sorted(set(self.buffers) - {entry.name for entry in layout.entries}):
            raise ArgumentError(
                f"buffers names {unknown[0]!r}, which the model's state_dict does not have; "
                "correct it, or leave it out"
            )
        return {
            entry.name
            for entry in layout.entries
            if entry.has_fractions and entry.name.rpartition(".")[2] not in _RUNNING_STATISTICS
        } - set(self.buffers)

    @abstractmethod
    def direction(self, g: Tensor, moments: dict[str, Tensor]) -> Tensor:
        """In the clear, advance the moments and return the step before the learning rate."""

    @abstractmethod
    def _shared_direction(
        self, session: Session, inputs: Inputs, g: Shared, memory: Memory, block: int
    ) -> Program[Shared]:
        """Do the same on shares, for one block."""

    @override
    def check_job(self, inputs: Inputs) -> None:
        self.optimized(inputs.layout)

    @override
    def check_update(self, inputs: Inputs, update: Mapping[str, Source]) -> None:
        for name, _, dtype in inputs.layout.entries:
            if dtype in {torch.int64, torch.uint64} and abs(extreme(update[name])) > _MAX_INTEGER:
                raise EncodingError(
                    f"{name!r} holds an integer beyond ±2^44, which cannot be averaged exactly on "
                    "shares; send the old model minus the new, or leave it out of the template"
                )

    @override
    def outputs(self, layout: Layout) -> int:
        return layout.numbers

    @override
    def compute(
        self, session: Session, inputs: Inputs, words: Tensor, clients: int, memory: Memory
    ) -> Program[None]:
        layout = inputs.layout
        reciprocal = yield from Reciprocal.of(session, words[layout.numbers])
        parts = words[: layout.numbers].split([entry.numbers for entry in layout.entries])
        sums = dict(zip(layout.entries, parts, strict=True))
        numbers = itertools.count()
        for kind, group in enumerate(self._groups(layout)):
            for block, number in zip(blocks(sums[entry] for entry in group), numbers, strict=False):
                scale = inputs.fraction_bits if group[0].has_fractions else 0
                step = yield from reciprocal.mean(session, block, scale)
                if kind == 0:
                    step = yield from self._shared_direction(session, inputs, step, memory, number)
                step = yield from round_exactly(session, step, _OUTPUT_SCALE)
                memory.write(OUTPUT, number, step.words)

    @override
    def decode(self, layout: Layout, output: Tensor) -> dict[str, Tensor]:
        step, groups = layout.empty(), self._groups(layout)
        entries = [entry for group in groups for entry in group]
        parts = output.split([entry.numbers for entry in entries])
        for index, (entry, part) in enumerate(zip(entries, parts, strict=True)):
            lr = self.lr if index < len(groups[0]) else 1
            values = wide.to_float(part).mul_(lr * 2.0**-_OUTPUT_SCALE)
            target = real_view(step[entry.name])
            if entry.has_fractions:
                store_step(entry.name, target, values.view(target.shape))
            else:
                target.copy_(values.round_().view(target.shape))
        return step

    def _groups(self, layout: Layout) -> list[list[Entry]]:
        """Return what is optimised, the other floats, and the integers: the order of the output."""
        optimized = self.optimized(layout)
        groups: list[list[Entry]] = [[], [], []]
        for entry in layout.entries:
            kind = 0 if entry.name in optimized else 1 if entry.has_fractions else 2
            groups[kind].append(entry)
        return groups


@dataclass(frozen=True, kw_only=True)
class FedAvg(Optimizer):
    """The step is lr·g."""

    @override
    def direction(self, g: Tensor, moments: dict[str, Tensor]) -> Tensor:
        return g

    @override
    def _shared_direction(
        self, session: Session, inputs: Inputs, g: Shared, memory: Memory, block: int
    ) -> Program[Shared]:
        yield from ()
        return g


def store_step(name: str, target: Tensor, step: Tensor) -> None:
    """Round a step to its tensor's dtype, or refuse one that would overflow."""
    if abs(value := extreme(step)) > torch.finfo(target.dtype).max:
        raise ProtocolError(
            f"the step of {name!r} holds {value:.6g}, which {target.dtype} cannot; "
            "lower lr, or use a wider dtype"
        )
    target.copy_(step)

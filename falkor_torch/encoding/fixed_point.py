"""Numbers as fixed-point words: one for each, or one for two floats."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from falkor_torch import ops, wire
from falkor_torch.encoding.lanes import LANE_BITS, Lanes
from falkor_torch.encoding.layout import Layout, StateDict
from falkor_torch.errors import EncodingError, IntegrityError, ProtocolError, checked_integer

_SUM_BITS = 62
_WORD_BITS = 64


@dataclass(frozen=True, repr=False)
class Encoding:
    """Fixed point: a float x of weight w is sent as round(w * x * 2^fraction_bits).

    The mean is then off by at most 2^-(fraction_bits + 1), before it is rounded to its dtype.
    Integers are sent exactly. Nothing is clipped: `max_clients * w * |x|` must stay below
    2^(62 - fraction_bits), or the client raises.

    Attributes:
        lanes: Set by `compact`, whose scale comes from `scale_bits` and not from `fraction_bits`.
    """

    fraction_bits: int = 24
    lanes: Lanes | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        bits = checked_integer("fraction_bits", self.fraction_bits, 0, _SUM_BITS - 2)
        object.__setattr__(self, "fraction_bits", bits)

    @classmethod
    def compact(cls, *, bound: float, max_weight: int) -> Self:
        """Send 32 bits for each float, so that an upload is the size of a float32 model.

        Floats are rounded up or down at random, without bias, in steps of at most about
        `max_clients * max_weight * bound / 2^30` divided by the client's weight. So keep all three
        close to the truth. Integers are still sent exactly, and nothing is clipped.

        Args:
            bound: The largest magnitude of any float in an update. A client raises beyond it.
            max_weight: The largest weight of one client.
        """
        encoding = cls()
        object.__setattr__(encoding, "lanes", Lanes(bound, max_weight))
        return encoding

    def scale_bits(self, max_clients: int) -> int:
        """Return the f for which a job's floats are scaled by 2^f, or refuse a useless scale."""
        return self.lanes.fraction_bits(max_clients) if self.lanes else self.fraction_bits

    def words(self, layout: Layout) -> int:
        """Return the length of a masked vector."""
        return (layout.paired_words if self.lanes else layout.words) + ops.TRAILER_WORDS

    def mask(
        self,
        layout: Layout,
        update: StateDict,
        masks: tuple[Tensor, Tensor],
        *,
        weight: int,
        max_clients: int,
        factor: float = 1.0,
        starts: Sequence[Tensor] = (),
    ) -> Tensor:
        """Encode an update and add the streams of some keys and IVs, on its GPU if it has one.

        Floats that take a whole word are first multiplied by `factor`, in float64. A tensor whose
        entry of `starts` is not empty is sent as that start minus the tensor.
        """
        tensors = layout.arrange(update)
        limit = (2**_SUM_BITS - 1) // max_clients
        weight = checked_integer("weight", weight, 0, limit, EncodingError)
        if self.lanes and weight > self.lanes.max_weight:
            raise EncodingError(
                f"the weight {weight:,} is above the job's max_weight of "
                f"{self.lanes.max_weight:,}; lower it, or make a job with a larger max_weight"
            )
        bits = self.scale_bits(max_clients)
        on_gpus = [tensor for tensor in tensors if tensor.is_cuda]
        device = max(on_gpus, key=Tensor.numel).device if on_gpus else "cpu"
        words, refused = ops.mask_update(
            tensors,
            (masks[0].to(device), masks[1].to(device)),
            weight=weight,
            fraction_bits=bits,
            limit=limit,
            lane_limit=self.lanes.limit(weight, bits) if self.lanes else None,
            factor=factor,
            starts=starts,
        )
        if any(refused):
            index = refused.index(1)
            name, tensor = repr(layout.entries[index].name), tensors[index]
            if starts and starts[index].numel() and change_of(tensor).isfinite().all():
                name, tensor = f"the round's model minus {name}", change_of(tensor, starts[index])
            raise EncodingError(self._describe_misfit(name, tensor, weight, max_clients))
        return words

    def open(
        self,
        layout: Layout,
        parts: Sequence[Tensor],
        clients: int,
        *,
        max_clients: int,
        starts: Sequence[Tensor] = (),
    ) -> tuple[dict[str, Tensor], int]:
        """Add up vectors whose masks cancel, and return the mean, on the CPU, and its weight.

        With the `starts` that the vectors were masked with, it is the mean of the tensors again.
        """
        if parts[0].is_cuda:  # so that one vector crosses the bus
            parts = [sum((part.to(parts[0].device) for part in parts[1:]), parts[0])]
        mean = layout.empty()
        opened = ops.open_mean(
            [p.cpu() for p in parts],
            list(mean.values()),
            self.scale_bits(max_clients),
            compact=self.lanes is not None,
            starts=[start.cpu() for start in starts],
        )
        if not opened.intact or opened.clients != clients or opened.weight < 0:
            raise IntegrityError(
                "the unmasked sum failed its check: an upload, the sum or a share was damaged, or "
                "a mask was made with another key. Run a new round."
            )
        if opened.weight == 0:
            raise ProtocolError(
                "every client gave a weight of 0, so there is no mean; run a new round in which "
                "at least one has a positive weight"
            )
        if self.lanes and any(t.is_floating_point() or t.is_complex() for t in mean.values()):
            self.lanes.check_precision(self.scale_bits(max_clients), clients, opened.weight)
        return mean, opened.weight

    def write(self, writer: wire.Writer) -> None:
        """Write this as a field of a message."""
        if self.lanes:
            writer.integer(LANE_BITS)
            self.lanes.write(writer)
        else:
            writer.integer(_WORD_BITS)
            writer.integer(self.fraction_bits)

    @classmethod
    def read(cls, reader: wire.Reader) -> Self:
        """Read what `write` wrote."""
        bits = reader.integer()
        if bits == LANE_BITS:
            lanes = Lanes.read(reader)
            return cls.compact(bound=lanes.bound, max_weight=lanes.max_weight)
        if bits != _WORD_BITS:
            raise EncodingError(f"no encoding has {bits} bits a value")
        return cls(reader.integer())

    def __repr__(self) -> str:
        if self.lanes:
            return f"Encoding.compact(bound={self.lanes.bound}, max_weight={self.lanes.max_weight})"
        return f"Encoding(fraction_bits={self.fraction_bits})"

    def _describe_misfit(self, name: str, tensor: Tensor, weight: int, max_clients: int) -> str:
        tensor = tensor.detach().cpu()
        numbers = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        numbers = numbers.flatten()
        value = numbers[int(numbers.double().abs().argmax())].item()  # argmax puts NaN first
        if value != value or abs(value) == torch.inf:
            return (
                f"{name} holds {value}, which cannot be averaged; "
                "find out why training diverged, and do not send this update"
            )
        is_float = numbers.is_floating_point()
        if is_float and self.lanes:
            return (
                f"{name} holds {value}, beyond the job's bound of ±{self.lanes.bound:g}; "
                "send smaller values, as by giving each round its model=, or make a job with a "
                'larger bound. If these are no trained models, make it with updates="changes"'
            )
        bound = 2 ** (_SUM_BITS - self.fraction_bits * is_float) / max_clients / max(weight, 1)
        cure = "the weights, the job's max_clients"
        cure += " or Encoding(fraction_bits=)" if is_float else " or the value"
        return (
            f"{name} holds {value}, but with weight {weight:,} and max_clients {max_clients:,} "
            f"a value must stay within ±{bound:.6g}, or the sum could overflow; lower {cure}"
        )


def change_of(tensor: Tensor, start: Tensor | None = None) -> Tensor:
    """Return the real numbers that are encoded for a tensor, in float64 or int64."""
    numbers = tensor.detach().resolve_conj()
    numbers = torch.view_as_real(numbers) if numbers.is_complex() else numbers
    numbers = numbers.double() if numbers.is_floating_point() else numbers.long()
    return numbers if start is None else change_of(start).to(numbers.device) - numbers

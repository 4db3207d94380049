"""One update as masked words, a section at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from falkor_torch import ops
from falkor_torch.encoding.codec import Codec, Piece, read_pieces
from falkor_torch.encoding.sections import Section, Trailer
from falkor_torch.errors import EncodingError
from falkor_torch.ops.masks import no_streams
from falkor_torch.tensors import Source, change_of, real_view

Masks: TypeAlias = tuple[Tensor, Tensor]  # a key and an IV for each stream
Starts: TypeAlias = tuple[Source | None, ...]  # what is taken off each entry, if off any


class Reading(NamedTuple):
    """What a section is made from."""

    section: Section
    pieces: Sequence[Piece]
    numbers: Sequence[Tensor]
    starts: Sequence[Tensor]


class Encoder:
    """Gives the same words each time, for as long as the tensors stay the same.

    It works on the update's GPU, if that is on one.

    Args:
        codec: Where the numbers go.
        tensors: In the layout's order. With none, the payload is zeros.
        masks: The streams to add.
        scaling: From the codec's encoding.
        starts: A tensor that has one is sent as that start minus the tensor.
    """

    def __init__(
        self,
        codec: Codec,
        tensors: Sequence[Source],
        masks: Masks,
        scaling: ops.Scaling,
        starts: Starts = (),
    ) -> None:
        self.codec = codec
        self.scaling = scaling
        self._tensors = tensors
        self._starts = starts
        if on_gpus := [tensor for tensor in tensors if tensor.is_cuda]:
            device = max(on_gpus, key=lambda tensor: tensor.numel()).device
            masks = masks[0].to(device), masks[1].to(device)
        self._masks = masks

    def whole(self) -> Tensor:
        """Return all words at once."""
        words, checksums = self.mask(self.read(self.codec.whole))
        self.trailer([checksums]).add_to(words)
        return words

    def chunks(self, sections: Sequence[Section]) -> Iterator[tuple[Section, Tensor]]:
        """Yield the words of sections that make up the whole vector."""
        checksums = []
        for section in sections:
            words, found = self.mask(self.read(section))
            checksums.append(found)
            if section.stop == self.codec.whole.stop:
                self.trailer(checksums).add_to(words)
            yield section, words

    def read(self, section: Section) -> Reading:
        """Take hold of a section's numbers, which may be views of the tensors."""
        pieces = self.codec.pieces(section)
        numbers, starts = read_pieces(pieces, self._tensors), read_pieces(pieces, self._starts)
        return Reading(section, pieces, numbers, starts)

    def check(self, section: Section) -> ops.Checksums:
        """Refuse a section that does not fit, at no cost in masks, or return its checksums."""
        return self._encode(self.read(section), no_streams(self._masks[0].device))[1]

    def mask(self, reading: Reading) -> tuple[Tensor, ops.Checksums]:
        """Return masked words, with zeros for any trailer, and the checksums that they hide."""
        return self._encode(reading, self._masks)

    def trailer(self, checksums: Sequence[ops.Checksums]) -> Trailer:
        """Return what is to be added to the last section, given the checksums of all."""
        payload = ops.Checksums.plus(*checksums)
        return Trailer.after(self.codec.payload.stop, payload, self.scaling.weight, 1)

    def _encode(self, reading: Reading, masks: Masks) -> tuple[Tensor, ops.Checksums]:
        section = reading.section
        words, checksums, refused = ops.mask_update(
            reading.numbers, reading.starts, masks, section.start, section.length, self.scaling
        )
        if refused is not None:
            raise EncodingError(self._describe_misfit(reading, refused))
        return words, checksums

    def _describe_misfit(self, reading: Reading, index: int) -> str:
        codec, tensor = self.codec, reading.numbers[index]
        name = repr(codec.layout.entries[reading.pieces[index].entry].name)
        start = reading.starts[index] if reading.starts else torch.empty(0)
        if start.numel() and change_of(tensor).isfinite().all():
            name, tensor = f"the round's model minus {name}", change_of(tensor, start)
        numbers = real_view(tensor.detach().cpu().resolve_conj()).flatten()
        value = numbers[int(numbers.double().abs().argmax())].item()  # argmax puts NaN first
        if not math.isfinite(value):
            return (
                f"{name} holds {value}, which cannot be averaged; "
                "find out why training diverged, and do not send this update"
            )
        cause = codec.encoding.describe_misfit(value, self.scaling.weight, codec.max_clients)
        return f"{name} holds {value}, {cause}"

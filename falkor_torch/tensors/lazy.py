"""Reads a range of any tensor, in memory that does not grow with the tensor.

An element is one value of a tensor, in row-major order. A number is a real one, so a complex
element has two.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch import ops
from falkor_torch.errors import EncodingError

_PIECE_ELEMENTS = 2**20


class LazyTensor(ABC):
    """Stands for a tensor that is read only by range."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None = None
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.device = device or torch.device("cpu")
        self.is_cuda = self.device.type == "cuda"

    def numel(self) -> int:
        """Count the elements."""
        return math.prod(self.shape)

    @abstractmethod
    def read(self, start: int, stop: int) -> Tensor:
        """Return a range of the elements, as a vector that nothing else refers to."""

    def __reduce__(self) -> tuple[Callable[[Tensor], Tensor], tuple[Tensor]]:
        return torch.as_tensor, (whole(self),)  # its file or its ranks cannot go along


Source: TypeAlias = Tensor | LazyTensor


class Change(LazyTensor):
    """The numbers of a start minus those of a tensor."""

    def __init__(self, tensor: Source, start: Source) -> None:
        dtype, is_complex = tensor.dtype, tensor.dtype.is_complex
        wide = torch.float64 if dtype.is_floating_point or is_complex else torch.int64
        super().__init__((tensor.numel() * (1 + is_complex),), wide, tensor.device)
        self._tensor, self._start = tensor, start

    @override
    def read(self, start: int, stop: int) -> Tensor:
        numbers = numbers_of(self._tensor, start, stop)
        return change_of(numbers, numbers_of(self._start, start, stop))


def check_are_held(tensors: Mapping[str, Tensor]) -> None:
    """Refuse tensors whose values are not in the memory of the CPU or of a GPU."""
    for name, tensor in tensors.items():
        if not (tensor.is_cpu or tensor.is_cuda):
            raise EncodingError(
                f"{name!r} is on the device '{tensor.device}'; put it on the CPU or on CUDA"
            )
    if (freed := ops.first_freed(list(tensors.values()))) is not None:
        raise EncodingError(
            f"the storage of {list(tensors)[freed]!r} has been freed or shrunk, as by "
            "FSDP; gather the model first"
        )


def elements_of(tensor: Source, start: int, stop: int) -> Tensor:
    """Return a range as a vector, which is a view if the tensor lies so in memory."""
    if isinstance(tensor, LazyTensor):
        return tensor.read(start, stop)
    if tensor.is_contiguous() or tensor.dim() == 1:
        return tensor.detach().reshape(-1)[start:stop]
    width = math.prod(tensor.shape[1:])
    first, end = start // width, -(-stop // width)
    start, stop = start - first * width, stop - first * width
    if width <= stop - start:
        return tensor.detach()[first:end].reshape(-1)[start:stop]
    ends = [elements_of(tensor[first], start, min(stop, width))]
    return torch.cat(ends + [elements_of(row, 0, stop - width) for row in tensor[first + 1 : end]])


def numbers_of(tensor: Source, start: int, stop: int) -> Tensor:
    """Do the same for a range of the numbers."""
    if not tensor.dtype.is_complex:
        return elements_of(tensor, start, stop)
    pairs = real_view(elements_of(tensor, start // 2, -(-stop // 2)).resolve_conj())
    return pairs.reshape(-1)[start % 2 :][: stop - start]


def pieces_of(tensor: Source, length: int = _PIECE_ELEMENTS) -> Iterator[Tensor]:
    """Yield all elements in order. A short tensor in memory comes as it is."""
    count = tensor.numel()
    if isinstance(tensor, Tensor) and 0 < count <= length:
        yield tensor
        return
    for start in range(0, count, length):
        yield elements_of(tensor, start, min(start + length, count))


def whole(tensor: Source) -> Tensor:
    """Return a tensor in memory."""
    if isinstance(tensor, Tensor):
        return tensor
    return tensor.read(0, tensor.numel()).view(tensor.shape)


def real_view(tensor: Tensor) -> Tensor:
    """Return a complex tensor as pairs of reals, and any other as it is."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def change_of(tensor: Tensor, start: Tensor | None = None) -> Tensor:
    """Return the real numbers that are encoded for a tensor, in float64 or int64."""
    numbers = real_view(tensor.detach().resolve_conj())
    numbers = numbers.double() if numbers.is_floating_point() else numbers.long()
    if start is None:
        return numbers
    return change_of(start).to(numbers.device).reshape(numbers.shape) - numbers


def extreme(tensor: Source) -> float:
    """Return the number that is furthest from 0, or NaN if there is one."""
    found = 0.0
    for piece in pieces_of(tensor):
        values = real_view(piece.resolve_conj())
        if values.itemsize == 1 or not values.is_floating_point():  # some have no aminmax
            values = values.double()
        low, high = map(float, values.aminmax())
        if math.isnan(low):
            return low
        found = max(found, low, high, key=abs)
    return found

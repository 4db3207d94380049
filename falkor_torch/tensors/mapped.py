"""Real tensors, which a model can load even if it is sharded, and from a file with no second copy.

`load_state_dict` takes hold of all tensors before it copies any, so reading each on demand would
not do.
"""

import mmap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch.storage.blobs import FileBlob
from falkor_torch.tensors.dtensors import Placing, dtensors_in, is_dtensor, local_of
from falkor_torch.tensors.lazy import LazyTensor, Source, elements_of
from falkor_torch.tensors.stored import StoredTensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_BLOCK_BYTES = 2**23
_SPAN_BYTES = 2**21  # the most that the system maps at a touch
_SPANS_KEPT = 4
_COMPARED_BYTES = 2**18  # which stay in the cache


class FileMapping:
    """A file as private memory: what is written to that never reaches the file."""

    def __init__(self, file: FileBlob) -> None:
        self._file = file
        self._map = file.map(mmap.ACCESS_COPY)
        self._bytes = np.frombuffer(self._map, np.uint8)
        self._used: set[int] = set()

    def tensor(self, stored: StoredTensor) -> "MappedTensor":
        """Return one of the file's tensors, which must be aligned and not empty."""
        data = self._bytes[stored.offset :][: stored.numel() * stored.dtype.itemsize]
        plain = torch.from_numpy(data).view(stored.dtype).view(stored.shape)
        mapped = plain.as_subclass(MappedTensor)
        mapped.mapping = self
        return mapped

    def release(self, used: Tensor) -> None:
        """Soon give back the pages around a tensor, unless they hold what the file does not."""
        first = used.data_ptr() - self._bytes.ctypes.data
        if used.is_cpu and 0 <= first < len(self._bytes):
            end = min(first + used.nbytes, len(self._bytes))
            self._used.update(range(first - first % _SPAN_BYTES, end, _SPAN_BYTES))
        if len(self._used) > _SPANS_KEPT:
            spans, self._used = self._used, set()
            for start in filter(self._is_unchanged, spans):
                self._map.madvise(mmap.MADV_DONTNEED, start, _SPAN_BYTES)

    def _is_unchanged(self, start: int) -> bool:
        span = self._bytes[start:][:_SPAN_BYTES]
        for offset in range(0, len(span), _COMPARED_BYTES):
            mine = span[offset:][:_COMPARED_BYTES]
            if not np.array_equal(mine, self._file.read(start + offset, len(mine))):
                return False
        return True


class LoadableTensor(Tensor):
    """Acts as any tensor, and all that is computed from it is a plain one.

    Every rank has all of it. So beside a DTensor of its shape, which would refuse a plain tensor,
    it acts as one that is placed alike.
    """

    @property
    def plain(self) -> Tensor:
        """The same memory, as a plain tensor."""
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()

    @classmethod
    @override
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.copy_ and len(args) > 1 and _try_to_load(args[0], args[1]):
                return args[0]
            if func is Tensor.detach:  # nn.Parameter wants the type kept, so both become plain
                vars(args[0]).pop("mapping", None)
                args[0].__class__ = Tensor
            for dtensor in dtensors_in(args)[:1]:
                args = [_placed_like(dtensor, each) for each in args]
            return func(*args, **(kwargs or {}))

    def reader(self) -> Source:
        """Return the form in which it is read by range."""
        return self.plain

    def copy_part(self, target: Tensor, part: Tensor) -> None:
        """Copy a view of this tensor."""
        target.copy_(part)

    @override
    def __deepcopy__(self, memo: object) -> Tensor:
        return self.plain.clone()

    @override
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.plain.__reduce_ex__(protocol)


class MappedTensor(LoadableTensor):
    """Lies in a file. As the source of a `copy_`, it gives its pages back block by block."""

    mapping: FileMapping

    @override
    def reader(self) -> Source:
        return MappedReader(self)

    @override
    def copy_part(self, target: Tensor, part: Tensor) -> None:
        if target.is_contiguous() and part.is_contiguous():
            target, part = target.view(-1), part.view(-1)
        rows = max(1, _BLOCK_BYTES * len(part) // max(part.nbytes, 1))
        for to, block in zip(target.split(rows), part.split(rows), strict=True):
            to.copy_(block)
            self.mapping.release(block)


class MappedReader(LazyTensor):
    """Reads a `MappedTensor` as it is now, and gives its pages back."""

    def __init__(self, tensor: MappedTensor) -> None:
        super().__init__(tuple(tensor.shape), tensor.dtype)
        self._plain, self._mapping = tensor.plain, tensor.mapping

    @override
    def read(self, start: int, stop: int) -> Tensor:
        view = elements_of(self._plain, start, stop)
        copy = view.clone()
        self._mapping.release(view)
        return copy


def _try_to_load(target: object, source: object) -> bool:
    """Copy only what this rank holds of the target, or leave the copy to torch and return False."""
    if not (
        isinstance(source, LoadableTensor)
        and isinstance(target, Tensor)
        and (target.shape, target.layout) == (source.shape, torch.strided)
        and not (torch.is_grad_enabled() and (target.requires_grad or source.requires_grad))
    ):
        return False
    own, part = target, source.plain
    if is_dtensor(target):
        own, rows = local_of(target), Placing.of(target).own_rows(part)
        if rows is None or rows.shape != own.shape:
            return False
        part = rows
    if type(own) not in {Tensor, torch.nn.Parameter} or own.is_quantized:
        return False
    source.copy_part(own, part)
    return True


def _placed_like(dtensor: "DTensor", value: object) -> object:
    if isinstance(value, LoadableTensor) and value.shape == dtensor.shape:
        return Placing.of(dtensor).from_whole(value.plain)
    return value

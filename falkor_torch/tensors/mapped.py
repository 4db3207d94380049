"""Real tensors over a file, which a model can load without a second copy of it in memory.

`load_state_dict` takes hold of all tensors before it copies any, so reading each on demand would
not do.
"""

import mmap
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from falkor_torch.storage.blobs import FileBlob
from falkor_torch.tensors.lazy import LazyTensor, elements_of
from falkor_torch.tensors.stored import StoredTensor

_BLOCK_BYTES = 2**23


class FileMapping:
    """A file as private memory: what is written to that never reaches the file."""

    def __init__(self, file: FileBlob) -> None:
        self._file = file
        self._map = file.map(mmap.ACCESS_COPY)
        self._bytes = np.frombuffer(self._map, np.uint8)

    def tensor(self, stored: StoredTensor) -> "MappedTensor":
        """Return one of the file's tensors, which must be aligned and not empty."""
        data = self._bytes[stored.offset :][: stored.numel() * stored.dtype.itemsize]
        plain = torch.from_numpy(data).view(stored.dtype).view(stored.shape)
        mapped = plain.as_subclass(MappedTensor)
        mapped.mapping = self
        return mapped

    def release(self, used: Tensor) -> None:
        """Give back the pages under a tensor, unless they hold something that the file does not."""
        first = used.data_ptr() - self._bytes.ctypes.data
        if not (used.is_cpu and 0 <= first < len(self._bytes)):
            return
        start, stop = first - first % mmap.PAGESIZE, first + used.nbytes
        pages = self._bytes[start : stop + -stop % mmap.PAGESIZE]
        if np.array_equal(pages, self._file.read(start, len(pages))):
            self._map.madvise(mmap.MADV_DONTNEED, start, len(pages))


class MappedTensor(Tensor):
    """Acts as any tensor, and all that is computed from it is a plain one.

    As the source of a `copy_`, it gives its pages back block by block.
    """

    mapping: FileMapping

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
            if func is Tensor.copy_ and len(args) > 1 and _is_plain_copy(args[0], args[1]):
                args[1].copy_to(args[0])
                return args[0]
            if func is Tensor.detach:  # nn.Parameter wants the type kept, so both become plain
                del args[0].mapping
                args[0].__class__ = Tensor
            return func(*args, **(kwargs or {}))

    def copy_to(self, target: Tensor) -> None:
        """Fill a tensor of this shape."""
        copy_in_blocks(target, self.plain, self.mapping)

    @override
    def __deepcopy__(self, memo: object) -> Tensor:
        return self.plain.clone()

    @override
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.plain.__reduce_ex__(protocol)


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


def copy_in_blocks(target: Tensor, source: Tensor, mapping: FileMapping) -> None:
    """Copy a view of a mapping to a tensor of its shape."""
    if target.is_contiguous() and source.is_contiguous():
        target, source = target.view(-1), source.view(-1)
    rows = max(1, _BLOCK_BYTES * len(source) // max(source.nbytes, 1))
    for to, block in zip(target.split(rows), source.split(rows), strict=True):
        to.copy_(block)
        mapping.release(block)


def _is_plain_copy(target: object, source: object) -> bool:
    return (
        isinstance(source, MappedTensor)
        and isinstance(target, Tensor)
        and type(target) in {Tensor, torch.nn.Parameter}
        and (target.shape, target.layout) == (source.shape, torch.strided)
        and not (torch.is_grad_enabled() and (target.requires_grad or source.requires_grad))
        and not target.is_quantized
    )

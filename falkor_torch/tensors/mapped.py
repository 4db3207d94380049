"""Real tensors, which a model can load even if it is sharded, and from a file with no second copy.

`load_state_dict` takes hold of all tensors before it copies any, so reading each on demand would
not do.
"""

import contextlib
import mmap
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from typing_extensions import override

from falkor_torch.storage.blobs import FileBlob
from falkor_torch.tensors.dtensors import Placing, dtensors_in, is_dtensor, local_of, may_exist
from falkor_torch.tensors.lazy import LazyTensor, Source, elements_of
from falkor_torch.tensors.stored import StoredTensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_BLOCK_BYTES = 2**23
_SPAN_BYTES = 2**21  # the most that the system maps at a touch
_SPANS_KEPT = 4
_MADV_PAGEOUT = 21  # of Linux, which Python has no name for


class FileMapping:
    """A file as private memory: what is written to that never reaches the file."""

    def __init__(self, file: FileBlob) -> None:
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
        """Soon give back the pages around a tensor. Any that were written keep what they hold."""
        first = used.data_ptr() - self._bytes.ctypes.data
        if used.is_cpu and 0 <= first < len(self._bytes):
            self._used.update(range(first - first % _SPAN_BYTES, first + used.nbytes, _SPAN_BYTES))
        if len(self._used) > _SPANS_KEPT:  # as the next small tensor is often in the same
            spans, self._used = self._used, set()
            with contextlib.suppress(OSError):  # they then stay until the system wants them
                for start in spans:
                    self._map.madvise(_MADV_PAGEOUT, start, _SPAN_BYTES)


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
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.copy_ and len(args) > 1 and _try_to_load(args[0], args[1]):
                return args[0]
            if func is Tensor.detach:
                return _detached(args[0])
            for dtensor in dtensors_in(args)[:1]:
                args = [_placed_like(dtensor, each) for each in args]
            if all(issubclass(kind, LoadableTensor) or kind is Tensor for kind in types):
                return func(*args, **(kwargs or {}))
            args, kwargs = tree_map_only(LoadableTensor, _as_plain, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))  # for the other subclass to handle

    def reader(self) -> Source:
        """Return the form in which it is read by range."""
        return self.plain

    def copy_part(self, target: Tensor, part: Tensor) -> None:
        """Copy a view of this tensor."""
        target.copy_(part)

    @override
    def __deepcopy__(self, memo: object) -> Tensor:
        return loadable(self.plain.clone()).requires_grad_(self.requires_grad)

    @override
    def __format__(self, format_spec: str) -> str:
        return format(self.plain, format_spec)

    @override
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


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


def loadable(tensor: Tensor) -> Tensor:
    """Return a plain tensor as it is, unless this process may have a sharded model to load it."""
    return tensor.as_subclass(LoadableTensor) if may_exist() else tensor


def _detached(tensor: LoadableTensor) -> Tensor:
    """nn.Parameter wants the type kept. So both become plain, if no DTensor can need more."""
    if may_exist():
        copy = tensor.plain.as_subclass(type(tensor))
        if isinstance(tensor, MappedTensor):
            vars(copy)["mapping"] = tensor.mapping
        return copy
    vars(tensor).pop("mapping", None)
    tensor.__class__ = Tensor  # type: ignore[assignment]
    return tensor.detach()


def _as_plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor)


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

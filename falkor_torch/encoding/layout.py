"""The names, shapes and dtypes that every update of a job has."""

import json
import math
import os
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from falkor_torch import wire
from falkor_torch.errors import EncodingError
from falkor_torch.tensors import LazyTensor, Source
from falkor_torch.tensors.dtensors import is_dtensor, local_of
from falkor_torch.tensors.folders import read_shards
from falkor_torch.tensors.lazy import check_are_held
from falkor_torch.tensors.mapped import LoadableTensor
from falkor_torch.tensors.sharded import ShardedTensor, agree_on, ranks_of

StateDict: TypeAlias = Mapping[str, Tensor]
Model: TypeAlias = Mapping[str, Source] | str | os.PathLike[str]  # a path is of safetensors

MAX_TENSORS = 2**20
MAX_DIMENSIONS = 64
MAX_WORDS = 2**40

_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for family in (
        "float64 float32 float16 bfloat16 complex128 complex64 complex32",
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu",
        "int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool",
    )
    for name in family.split()
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_STRIDED = torch.strided
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # the only characters that UTF-8 cannot encode
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # of DistributedDataParallel and torch.compile


class Entry(NamedTuple):
    """One tensor of a layout."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numbers(self) -> int:
        """How many real numbers it has."""
        return math.prod(self.shape) * (2 if self.dtype.is_complex else 1)

    @property
    def has_fractions(self) -> bool:
        """Whether those are floats."""
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def nbytes(self) -> int:
        """How many bytes it has."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, repr=False)
class Layout:
    """Tensors in the order in which they are sent, each in row-major order.

    Attributes:
        metadata: The `_metadata` of a `state_dict`, as JSON. Without the module versions in it,
            `load_state_dict` takes some models for old checkpoints.
    """

    entries: tuple[Entry, ...]
    metadata: str = "{}"

    def __post_init__(self) -> None:
        if not 0 < len(self.entries) <= MAX_TENSORS:
            raise EncodingError(
                f"a model must have from 1 to {MAX_TENSORS:,} tensors, not {len(self.entries):,}"
            )
        try:
            modules = json.loads(self.metadata)
        except (ValueError, RecursionError):
            modules = None
        if not isinstance(modules, dict) or not all(isinstance(m, dict) for m in modules.values()):
            raise EncodingError("a state_dict's _metadata must have a dict for each module")
        if len(self._names) != len(self.entries):
            raise EncodingError("two tensors have the same name")
        if self.numbers > MAX_WORDS:
            raise EncodingError(f"a model may have up to 2^40 values, not {self.numbers:,}")
        if _SURROGATE.search(self.metadata):
            raise EncodingError("a state_dict's _metadata is not valid Unicode; escape it as JSON")
        for name, shape, _ in self.entries:
            if _SURROGATE.search(name):
                raise EncodingError(f"the name {name!r} is not valid Unicode; rename the tensor")
            if len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) > MAX_WORDS:
                raise EncodingError(f"{name!r} has over {MAX_DIMENSIONS} dimensions, or huge ones")

    @classmethod
    def of(cls, template: Model) -> Self:
        """Describe a `state_dict`. Its values are not read, so they may be on the meta device."""
        template = tensors_of(template)
        for name, tensor in template.items():
            if not isinstance(name, str):
                raise EncodingError(f"the key {name!r} is not a string")
            readable(name, tensor)
        entries = tuple(Entry(name, tuple(t.shape), t.dtype) for name, t in template.items())
        modules = {  # less the flag that load_state_dict(assign=True) leaves behind
            module: {key: fact for key, fact in facts.items() if key != "assign_to_params_buffers"}
            for module, facts in getattr(template, "_metadata", {}).items()
        }
        return cls(entries, json.dumps(modules, skipkeys=True, default=lambda _: None))

    @cached_property
    def numbers(self) -> int:
        """How many real numbers an update has."""
        return sum(entry.numbers for entry in self.entries)

    @cached_property
    def nbytes(self) -> int:
        """How many bytes its tensors have."""
        return sum(entry.nbytes for entry in self.entries)

    def arrange(self, update: Model) -> list[Source]:
        """Return an update's tensors in order, if it has exactly this layout."""
        update = in_step(tensors_of(update))
        if update.keys() != self._names:
            raise EncodingError(self._describe_wrong_keys(update))
        tensors: list[Source] = []
        in_memory: dict[str, Tensor] = {}
        for name, shape, dtype in self.entries:
            tensor = update[name]
            is_plain = type(tensor) is Tensor and tensor.layout is _STRIDED and not tensor.is_nested
            if not is_plain or tensor.dtype is not dtype:  # which spares most tensors a call
                tensor = _checked_entry(name, tensor, dtype)
            if tensor.shape != shape:
                raise EncodingError(
                    f"{name!r} has shape {list(tensor.shape)}, but the job has {list(shape)}; "
                    "use the model that the job was made from"
                )
            if isinstance(tensor, Tensor):
                in_memory[name] = tensor
            tensors.append(tensor)
        check_are_held(in_memory)
        return tensors

    def empty(self, device: str = "cpu") -> dict[str, Tensor]:
        """Return unfilled tensors in this layout."""
        state = OrderedDict(
            (e.name, torch.empty(e.shape, dtype=e.dtype, device=device)) for e in self.entries
        )
        state._metadata = json.loads(self.metadata)  # type: ignore[attr-defined]
        return state

    def write(self, writer: wire.Writer) -> None:
        """Write this as a field of a message."""
        writer.integer(len(self.entries))
        for name, shape, dtype in self.entries:
            writer.text(name)
            writer.text(_DTYPE_NAMES[dtype])
            writer.integers(shape)
        writer.text(self.metadata)

    @classmethod
    def read(cls, reader: wire.Reader) -> Self:
        """Read what `write` wrote."""
        entries = []
        for _ in range(reader.integer(MAX_TENSORS)):
            name, dtype = reader.text(), reader.text()
            if dtype not in _DTYPES:
                raise EncodingError(f"the dtype {dtype[:40]!r} is unknown")
            shape = tuple(reader.integer() for _ in range(reader.integer(MAX_DIMENSIONS)))
            entries.append(Entry(name, shape, _DTYPES[dtype]))
        return cls(tuple(entries), reader.text())

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(entry.name for entry in self.entries)

    def _describe_wrong_keys(self, update: Mapping[str, Source]) -> str:
        missing = [entry.name for entry in self.entries if entry.name not in update]
        extra = [name for name in update if name not in self._names]
        faults = [
            f"{label} {_first_few(names)}"
            for label, names in (("missing", missing), ("unexpected", extra))
            if names
        ]
        cure = "use the model that the job was made from"
        for prefix in _WRAPPER_PREFIXES:
            if any(str(name).startswith(prefix) for name in missing + extra):
                cure = (
                    f"{prefix!r} comes from a wrapper, so use model.{prefix}state_dict() for both"
                )
        return f"the update's keys are not the job's ({'; '.join(faults)}); {cure}"

    def __repr__(self) -> str:
        return f"Layout({len(self.entries):,} tensors, {self.numbers:,} values)"


def _first_few(names: Iterable[object], shown: int = 5) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - shown:,} more" if len(quoted) > shown else ""
    return ", ".join(quoted[:shown]) + more


def tensors_of(model: Model) -> Mapping[str, Source]:
    """Return a `state_dict` as it is, or open a safetensors file or a folder of them."""
    if isinstance(model, Mapping):
        return model
    if isinstance(model, str | os.PathLike):
        return read_shards(model)
    raise EncodingError(
        f"expected a dict of tensors, like model.state_dict(), not {type(model).__name__}"
    )


def in_step(model: Mapping[str, Source]) -> Mapping[str, Source]:
    """Return a model as it is or, if it has DTensors, as all their ranks will read it together."""
    ranks = ranks_of(model.values())
    return model if ranks is None else agree_on(ranks, model, readable)


def _checked_entry(name: str, tensor: object, dtype: torch.dtype) -> Source:
    source = readable(name, tensor)
    if source.dtype != dtype:
        raise EncodingError(
            f"{name!r} has dtype {source.dtype}, but the job has {dtype}; "
            f"convert it with .to({dtype})"
        )
    return source


def readable(name: str, tensor: object) -> Source:
    """Return a tensor in the form in which it is read, or refuse one that holds no plain values."""
    if type(tensor) is not Tensor:
        if isinstance(tensor, LazyTensor):
            return tensor
        if isinstance(tensor, LoadableTensor):
            return tensor.reader()
        if is_dtensor(tensor):
            readable(name, local_of(tensor))
            return ShardedTensor(name, tensor)
        if not isinstance(tensor, Tensor):
            raise EncodingError(
                f"{name!r} is of type {type(tensor).__name__}, not a tensor; "
                "convert it with torch.as_tensor, or leave it out"
            )
        if torch.nn.parameter.is_lazy(tensor) or hasattr(tensor, "__tensor_flatten__"):
            raise EncodingError(
                f"{name!r} is a {type(tensor).__name__}, which holds no plain values; "
                "run a lazy model once, or convert the tensor to a plain one, first"
            )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise EncodingError(f"{name!r} is sparse or nested; convert it, as with .to_dense()")
    if tensor.dtype not in _DTYPE_NAMES:
        raise EncodingError(
            f"{name!r} has dtype {tensor.dtype}, which cannot be averaged; dequantize it first"
        )
    return tensor
